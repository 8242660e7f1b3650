"""Tells a job's `webhook_url` that the job has ended."""
