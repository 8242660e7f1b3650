"""The request bodies as pydantic models, with their limits, and the chat response shapes."""
