"""The request bodies as pydantic models, with their limits, and the builders of chat answers."""
