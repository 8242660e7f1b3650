"""What Serve's controller knows of the applications."""

from typing import Any

from ray.serve.context import _get_global_client


def applications() -> dict[str, dict[str, Any]]:
    """As plain data. `serve.status()` makes the same call, then spends tens of milliseconds validating it."""
    return _get_global_client().get_serve_details()["applications"]
