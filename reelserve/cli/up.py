"""`reelserve up`: checks a config, runs it on a local Ray cluster, and prints its addresses."""

import contextlib
import os
import shlex
import shutil
import socket
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from deployments.runtime.ray_private import ensure_auth_token, metrics_port_option
from models.errors import SetupError
from reelserve.cli.console import Exit, Failure, Json, say, show, show_json
from reelserve.cli.services import started
from reelserve.ports import free_port

DASHBOARD_PORT = 8265
# Ray runs with a temporary home folder. It needs the user's logins for the storage and the database.
FROM_HOME = (".aws", ".config", ".netrc", ".pgpass", ".postgresql")


def up(
    config: Annotated[Path | None, typer.Argument(help="A Serve config. Default: the packaged one.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Overrides http_options.port.")] = None,
    dashboard_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help=f"Default: {DASHBOARD_PORT}, or a free one.")
    ] = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="For Prometheus. Default: a free one.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a service on this machine until Ctrl-C."""
    from deployments.ingress.middleware.api_keys import ApiKeys
    from reelserve.config import read_config, settings_of
    from reelserve.launch import Service

    content = read_config(config)
    http = content.get("http_options") or {}
    host, port = http.get("host", "127.0.0.1"), port or int(http.get("port", 8000))
    settings = settings_of(content)
    exposed = ApiKeys(settings.api_keys_env, settings.tenants).warning(host)
    # Check the port first, or another service's /health could be mistaken for ours.
    if reason := _bind_error(host, port):
        raise Failure(f"cannot listen on {host}:{port}: {reason}; choose a --port", Exit.NO_SERVICE)
    for name, wanted in (("dashboard", dashboard_port), ("metrics", metrics_port)):
        if wanted and (reason := _bind_error("127.0.0.1", wanted)):
            raise Failure(f"cannot use --{name}-port {wanted}: {reason}", Exit.NO_SERVICE)
    metrics_port = metrics_port or free_port()
    dashboard_port = dashboard_port or (
        free_port() if _bind_error("127.0.0.1", DASHBOARD_PORT) else DASHBOARD_PORT
    )
    _check_memory(content)
    if exposed:
        say(exposed, "bold red")

    ray_options: dict[str, Any] = {
        "include_dashboard": True,
        "dashboard_port": dashboard_port,
        **metrics_port_option(metrics_port),
    }
    service = Service(content, _token_env(), listen=(host, port), from_home=FROM_HOME, **ray_options)
    with contextlib.suppress(KeyboardInterrupt), started(service):
        addresses = {
            "studio": f"{service.url}/",
            "api": f"{service.url}/v1",
            "dashboard": f"http://127.0.0.1:{dashboard_port}",
            "metrics": f"http://127.0.0.1:{metrics_port}/metrics",
            "token_command": _token_command(),
            "log": str(service.folder / "log"),
        }
        if as_json:
            show_json(addresses)
        else:
            _announce(addresses)
        try:
            while True:
                time.sleep(0.5)
                service.check_running()
        except KeyboardInterrupt:
            say("Stopping.")


def _check_memory(config: dict[str, Any]) -> None:
    """Counts every replica's memory. The builder cannot, because Serve does not tell it their number."""
    from deployments.planning.hardware import this_node
    from reelserve.plan import lay_out

    if (node := this_node()).gpus:
        with contextlib.suppress(SetupError):  # start-up reports the other faults
            if not (layout := lay_out(config, [node])).fits_memory:
                raise Failure(layout.problems[0], Exit.NO_SERVICE)


def _announce(addresses: dict[str, str | None]) -> None:
    token = addresses["token_command"]
    show(f"Studio     {addresses['studio']}", "bold")
    show(f"API        {addresses['api']}")
    show(f"Dashboard  {addresses['dashboard']}" + (f"  (for its token, run: {token})" if token else ""))
    show(f"Metrics    {addresses['metrics']}")
    show(f"Log        {addresses['log']}")
    show("Ready. Ctrl-C stops the service.")


def _wants_token() -> bool:
    return os.environ.get("RAY_AUTH_MODE", "").lower() != "disabled"


def _token_env() -> dict[str, str]:
    """Makes Ray use the token in the user's real home, where `ray get-auth-token` and `serve` look."""
    if not _wants_token() or os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return {}
    try:
        ensure_auth_token()
    except RuntimeError as error:
        raise Failure(f"cannot make the dashboard's token: {error}", Exit.NO_SERVICE) from None
    return {"RAY_AUTH_TOKEN_PATH": str(Path.home() / ".ray/auth_token")}


def _token_command() -> str | None:
    if not _wants_token():
        return None
    ray = Path(sys.executable).with_name("ray")
    on_path = shutil.which("ray") == str(ray) or not ray.exists()
    return shlex.join(["ray" if on_path else str(ray), "get-auth-token"])


def _bind_error(host: str, port: int) -> str | None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OverflowError as error:
        return str(error)
    except OSError as error:
        return str(error.strerror).partition(" (while")[0].lower()
    return None
