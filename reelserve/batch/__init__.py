"""Many requests from one command: reads a table of them, sends several at a time, and keeps a manifest."""
