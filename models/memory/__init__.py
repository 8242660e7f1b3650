"""Estimates each stage's memory from config files, and fits stages onto GPUs. Torch-free."""
