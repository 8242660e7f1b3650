"""The environment that keeps a Ray cluster on this machine."""

import os
from pathlib import Path

from reelserve.packages import PRELOAD


def loopback_env(home: Path) -> dict[str, str]:
    """This process's environment, changed so that Ray binds 127.0.0.1 and contacts nobody.

    Ray's dashboard asks the cloud metadata addresses where it runs unless ~/ray_bootstrap_config.yaml
    names a provider. That file must not appear in the user's real home, so `home` stands in for it.
    """
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env = dict(os.environ)
    env.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))  # downloads and the hub token stay put
    env.setdefault("REELSERVE_HOME", str(Path.home()))
    # Or Serve would give a frozen replica its whole drain time, during which it keeps its GPU.
    env.setdefault("RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS", "1")
    env.pop("RAY_ADDRESS", None)
    return env | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off:",  # a last report is posted even when reports are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: bind 127.0.0.1, on Linux too
        PRELOAD: "reelserve.replica_port",
        "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
