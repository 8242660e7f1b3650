"""The tensor work. Nothing here needs Ray or HTTP: it runs in a plain script."""
