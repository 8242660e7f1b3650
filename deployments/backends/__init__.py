"""The two places where the stages can run: on Ray Serve, or in the caller's own process."""
