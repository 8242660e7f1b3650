"""Trains the demo checkpoint from scratch, and evaluates it. See docs/demo.md."""
