"""Times a server by the client's clock alone, and checks that it did the work. See docs/bench.md."""
