"""Starts a private service on this machine, and leaves no process behind."""

import contextlib
import copy
import json
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import httpx
import psutil
import yaml

from reelserve.loopback import loopback_env

STOP_TIMEOUT_S = 15


class StartupError(RuntimeError):
    """The service did not come up. The message has the cause."""


def serve_config(args: Mapping[str, Any], deployments: list[dict[str, Any]] | None = None) -> dict[str, Any]:
    """A Serve config for the given `args`."""
    application = {"name": "reelserve", "route_prefix": "/", "import_path": "reelserve.app:build"}
    return {"applications": [application | {"args": dict(args), "deployments": deployments or []}]}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Service:
    """A Serve config running on loopback, on a free port. As a context manager it waits until healthy.

    `ray_options` go to `ray.init`; the dashboard is off unless they have `include_dashboard`.
    """

    def __init__(
        self, config: Mapping[str, Any], env: Mapping[str, str] | None = None, **ray_options: Any
    ) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._config = copy.deepcopy(dict(config))
        self._config["http_options"] = {**config.get("http_options", {}), "host": "127.0.0.1", "port": port}
        self._env = dict(env or {})
        self._ray_options = ray_options

    def start(self) -> None:
        # Short, because Ray puts sockets here and their paths have a length limit.
        self.folder = Path(tempfile.mkdtemp(prefix="reel", dir="/tmp"))
        (self.folder / "config.yaml").write_text(yaml.safe_dump(self._config))
        own_cluster = {"address": "local", "include_dashboard": False, "_temp_dir": str(self.folder)}
        options = ({} if "address" in self._ray_options else own_cluster) | self._ray_options
        arguments = [str(self.folder / "config.yaml"), str(self.folder / "failure"), json.dumps(options)]
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "reelserve.host", *arguments],
                env=loopback_env(self.folder / "home") | self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that Ctrl-C reaches us alone, and we stop it in order
            )

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def wait_until_healthy(self, timeout_s: float = 3600) -> dict[str, Any]:
        """Returns the answer of /health. The default allows for downloading a model."""
        deadline, failure = time.monotonic() + timeout_s, self.folder / "failure"
        with httpx.Client(base_url=self.url, trust_env=False) as client:
            while time.monotonic() < deadline:
                if failure.exists() and (cause := failure.read_text()):
                    raise StartupError(cause)
                if self.process.poll() is not None:
                    raise StartupError(f"the service ended:\n{self.log()[-3000:]}")
                with contextlib.suppress(httpx.TransportError):
                    if (answer := client.get("/health")).status_code == 200:
                        return answer.json()
                time.sleep(0.5)
        raise StartupError(f"the service was not healthy after {timeout_s:g} s:\n{self.log()[-3000:]}")

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def stop(self) -> None:
        children = self.processes()
        self.process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_TIMEOUT_S)
        self.process.kill()
        self.process.wait()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=2)
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        self.start()
        try:
            self.wait_until_healthy()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
