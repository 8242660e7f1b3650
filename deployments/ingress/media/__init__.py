"""Media in and out."""
