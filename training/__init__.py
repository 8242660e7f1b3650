"""Trains the demo checkpoint from scratch and measures it. See docs/demo.md."""
