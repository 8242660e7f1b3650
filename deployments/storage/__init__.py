"""Keeps finished files in a local folder or a bucket."""
