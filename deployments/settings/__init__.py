"""The `args` of the Serve config."""
