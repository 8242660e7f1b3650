"""The `args` of the Serve config, as validated pydantic models."""
