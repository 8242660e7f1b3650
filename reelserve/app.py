"""The import path of the Serve application: `reelserve.app:build`."""

from typing import Any

from ray.serve import Application

from deployments.graph import build_application
from deployments.settings.service import read_settings


def build(args: dict[str, Any]) -> Application:
    """`args` is described in docs/configuration.md."""
    return build_application(read_settings(args))
