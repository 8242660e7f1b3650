"""Finds LoRA files and reads their headers, without torch. `models/optimize/lora/` applies them."""
