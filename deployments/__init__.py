"""The Ray Serve side: settings, one thin module per deployment, and the ingress."""
