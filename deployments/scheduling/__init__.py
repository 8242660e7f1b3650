"""Decides whose work a stage does next. Nothing here imports Ray or torch."""
