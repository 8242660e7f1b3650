"""Tiny random checkpoints of the real model classes."""
