"""The environment that keeps a Ray cluster on this machine."""

import os
from pathlib import Path

from deployments.runtime import ray_private
from reelserve.packages import PRELOAD


def loopback_env(home: Path) -> dict[str, str]:
    """This process's environment, changed so that Ray binds 127.0.0.1 and contacts nobody.

    `home` becomes Ray's home folder, because the file that stops Ray's cloud detection must not be written
    to the user's real one.
    """
    home.mkdir(parents=True, exist_ok=True)
    ray_private.skip_cloud_detection(home)
    env = dict(os.environ)
    env.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))  # keeps the hub's cache and token in use
    env.setdefault("REELSERVE_HOME", str(Path.home()))
    env.setdefault(ray_private.FORCE_STOP_UNHEALTHY_REPLICAS, "1")
    env.pop("RAY_ADDRESS", None)
    return env | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        **ray_private.LOOPBACK_ENV,
        PRELOAD: "reelserve.replica_port",
        "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
