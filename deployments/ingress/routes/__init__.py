"""The HTTP routes, one module for each path prefix."""
