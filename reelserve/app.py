"""The import path of the Serve application: `reelserve.app:build`."""

from typing import Any

from ray.serve import Application

from reelserve.packages import check_not_shadowed


def build(args: dict[str, Any]) -> Application:
    """`args` is described in docs/configuration.md."""
    check_not_shadowed()  # before the imports that it explains
    from deployments.graph import build_application
    from deployments.settings.service import read_settings

    return build_application(read_settings(args))
