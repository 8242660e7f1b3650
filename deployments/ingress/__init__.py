"""The HTTP front. It never loads torch."""
