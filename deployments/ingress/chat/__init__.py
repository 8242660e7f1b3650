"""The routes that talk to a vision-language model."""
