"""Starts a service on this machine in a subprocess, and stops it without leaving a process behind."""

import contextlib
import copy
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import httpx
import psutil
import yaml

from deployments.runtime.ray_private import VITAL_PROCESSES, temp_dir_option
from reelserve.loopback import loopback_env
from reelserve.packages import own_packages_env
from reelserve.ports import free_port

STOP_TIMEOUT_S = 15


class StartupError(RuntimeError):
    """The service did not come up. The message has the cause."""

    def __init__(self, cause: str, log: str = "") -> None:
        super().__init__(f"{cause}\n{log[-3000:]}".strip())
        self.cause, self.log = cause, log


def serve_config(args: Mapping[str, Any], deployments: list[dict[str, Any]] | None = None) -> dict[str, Any]:
    """A Serve config for the given `args`."""
    application = {"name": "reelserve", "route_prefix": "/", "import_path": "reelserve.app:build"}
    return {"applications": [application | {"args": dict(args), "deployments": deployments or []}]}


class Service:
    """A Serve config running on loopback, on a free port. As a context manager it waits until healthy.

    `ray_options` go to `ray.init`; the dashboard is off unless they have `include_dashboard`.
    `listen` is the HTTP server's address; Ray itself stays on loopback. Ray gets a temporary home folder,
    and `from_home` names the entries of the user's home to link into it.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        env: Mapping[str, str] | None = None,
        *,
        listen: tuple[str, int] | None = None,
        from_home: Sequence[str] = (),
        **ray_options: Any,
    ) -> None:
        host, port = listen or ("127.0.0.1", free_port())
        self._config = copy.deepcopy(dict(config))
        self._config["http_options"] = {**config.get("http_options", {}), "host": host, "port": port}
        self.url = _url(self._config)
        self._from_home = from_home
        self._env = dict(env or {})
        self._ray_options = ray_options
        self._vital: dict[str, psutil.Process] = {}

    def start(self) -> None:
        # Short, because Ray puts sockets here and their paths have a length limit.
        self.folder = Path(tempfile.mkdtemp(prefix="reel", dir="/tmp"))
        (self.folder / "config.yaml").write_text(yaml.safe_dump(self._config))
        own_cluster = {"address": "local", "include_dashboard": False, **temp_dir_option(self.folder)}
        options = ({} if "address" in self._ray_options else own_cluster) | self._ray_options
        self._vital = {}
        arguments = [str(self.folder / "config.yaml"), str(self.folder / "failure"), json.dumps(options)]
        env = loopback_env(self.folder / "home") | self._env
        for name in self._from_home:
            (self.folder / "home" / name).symlink_to(Path.home() / name)
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "reelserve.ray_driver", *arguments],
                env=own_packages_env(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that Ctrl-C reaches only us, and `stop` shuts it down
            )

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def wait_until_healthy(
        self, timeout_s: float = 3600, waiting: Callable[[dict[str, Any]], None] = lambda health: None
    ) -> dict[str, Any]:
        """Returns the answer of /health. `waiting` gets the earlier answers, or {} while there is none."""
        deadline, failure = time.monotonic() + timeout_s, self.folder / "failure"
        # TLS is not verified, because the certificate names the public address and this asks on loopback.
        with httpx.Client(base_url=self.url, trust_env=False, verify=False) as client:
            while time.monotonic() < deadline:
                if failure.exists() and (cause := failure.read_text()):
                    raise StartupError(cause)
                self.check_running()
                health = {}
                with contextlib.suppress(httpx.TransportError, json.JSONDecodeError):
                    answer = client.get("/health")
                    health = answer.json()
                    if answer.status_code == 200:
                        return health
                waiting(health)
                time.sleep(0.5)
        raise StartupError(f"the service was not healthy after {timeout_s:g} s", self.log())

    def check_running(self) -> None:
        if (code := self.process.poll()) is not None:
            log = self.log()
            last = log.strip().rpartition("\n")[2] if code > 0 else f"signal {-code}"
            raise StartupError(f"the service ended: {last}", log)
        if len(self._vital) < len(VITAL_PROCESSES) and "address" not in self._ray_options:
            self._vital |= _children_named(self.process.pid, VITAL_PROCESSES)
        for name, process in self._vital.items():
            if not _is_alive(process):
                raise StartupError(f"the service ended: Ray's {name} died", self.log())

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
        children = list({*children, *_in_session(self.process.pid)})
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


def _url(config: Mapping[str, Any]) -> str:
    http = config["http_options"]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(http["host"], http["host"])
    scheme = "https" if http.get("ssl_certfile") else "http"
    ours = [app for app in config["applications"] if app["import_path"].startswith("reelserve.")]
    prefix = (ours or config["applications"])[0].get("route_prefix") or "/"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{http['port']}{prefix.rstrip('/')}"


def _children_named(parent: int, names: Sequence[str]) -> dict[str, psutil.Process]:
    with contextlib.suppress(psutil.Error):  # a child has just ended; the next look finds the others
        return {child.name(): child for child in psutil.Process(parent).children() if child.name() in names}
    return {}


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _in_session(leader: int) -> list[psutil.Process]:
    """The processes in the driver's session, including orphans and those that started during the stop."""
    if psutil.pid_exists(leader):  # the driver has ended, so this is another process with its id
        return []
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == leader:
                members.append(psutil.Process(pid))
    return members
