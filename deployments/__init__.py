"""The service: one module or folder for each Ray Serve deployment, and the folders that support them."""
