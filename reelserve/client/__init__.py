"""A Python client for a reelserve service. docs/cli.md has examples."""

from reelserve.client.answers import Job, Output, Report
from reelserve.client.calls import Client
from reelserve.client.fields import Fields
from reelserve.client.transport import DEFAULT_URL, ServiceError, Unreachable

__all__ = ["DEFAULT_URL", "Client", "Fields", "Job", "Output", "Report", "ServiceError", "Unreachable"]
