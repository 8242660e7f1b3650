"""Keeps a user's own `models` or `deployments` folder from being imported instead of ours.

Ray and `serve run` search the current folder first.
"""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

PACKAGES = ("reelserve", "deployments", "models")
PRELOAD = "RAY_preload_python_modules"  # undocumented: Ray's workers import these modules as they start
ROOT = Path(__file__).resolve().parents[1]


def own_packages_env(env: Mapping[str, str]) -> dict[str, str]:
    """Makes Ray's workers import our packages before Ray puts the current folder on their path."""
    changed = {**env, PRELOAD: ",".join(filter(None, [*PACKAGES, env.get(PRELOAD)]))}
    if (ROOT / "pyproject.toml").exists():  # a checkout, which need not be installed
        changed["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    return changed


def check_not_shadowed() -> None:
    for name in PACKAGES[1:]:
        spec = importlib.util.find_spec(name)
        places = spec and (spec.submodule_search_locations or [str(spec.origin)])
        if places and (found := Path(next(iter(places))).resolve()) != ROOT / name:
            raise ImportError(
                f"{found} hides reelserve's own package `{name}`, because `serve run` imports from the "
                "current folder first; use `reelserve up CONFIG`, or run it from another folder"
            )
