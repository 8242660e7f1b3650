"""One engine for each stage. It runs any family, takes and returns `wire.py`'s messages, and times itself."""
