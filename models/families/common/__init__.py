"""Helpers that several families use. This package is not a family itself."""
