"""Every use of a private or undocumented part of Ray.

tests/deployments/runtime/test_ray_private.py fails when one of them changes, so run it when you upgrade Ray.
One more is in reelserve/packages.py, which cannot import this package: `RAY_preload_python_modules`.

Each function imports what it needs, because Serve takes seconds to import and some callers do not need it.
"""

import contextvars
import uuid
from pathlib import Path
from typing import Any

VITAL_PROCESSES = ("raylet", "gcs_server")  # of a local cluster; Ray does not restart them
HEAD_NODE_RESOURCE = "node:__internal_head__"  # only the head node has it
REPLICA_FAILED_MESSAGE = "failed to start"  # in a deployment's status while its constructor keeps raising


# Without it, Serve gives a frozen replica its whole drain time, and the replica keeps its GPU meanwhile.
FORCE_STOP_UNHEALTHY_REPLICAS = "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS"
LOOPBACK_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this binds 127.0.0.1 on Linux too
    "RAY_USAGE_STATS_REPORT_URL": "off:",  # Ray posts a last report even when reports are disabled
}


class BuildsItsOwnAsgiApp:
    """A base for an ingress that creates its app in `__init__`, once it has its handles."""

    asgi_app: Any

    def __serve_build_asgi_app__(self) -> Any:
        return self.asgi_app


def is_behind_serve_proxy(receive: object) -> bool:
    """Whether this ASGI request came through Serve's proxy, for which the replica pickles each message."""
    from ray.serve._private.http_util import ASGIReceiveProxy

    return isinstance(receive, ASGIReceiveProxy)


def applications() -> dict[str, dict[str, Any]]:
    """The controller's state of each application.

    `serve.status()` makes the same call, and then spends tens of milliseconds validating the answer.
    """
    from ray.serve.context import _get_global_client

    return _get_global_client().get_serve_details()["applications"]


def http_host() -> str | None:
    """The address that Serve's HTTP proxies listen on."""
    from ray.serve.context import _get_global_client

    return _get_global_client().http_config.host


def dashboard_url() -> str | None:
    from ray._private.services import get_webui_url_from_internal_kv

    address = get_webui_url_from_internal_kv()
    return f"http://{address}" if address else None


def detached_context(route: str = "", request_id: str = "") -> contextvars.Context:
    """A context for a task that must keep running when the current request is cancelled.

    When a call is cancelled, Ray and Serve also cancel every call that was made in its context. Logs from
    the new context carry the given route and request id, or else the current ones.
    """
    from ray.serve.context import _get_serve_request_context, _set_request_context

    current, context = _get_serve_request_context(), contextvars.Context()
    route, request_id = route or current.route, request_id or current.request_id
    context.run(_set_request_context, route, request_id, _internal_request_id=uuid.uuid4().hex)
    return context


def ensure_auth_token() -> None:
    """Creates ~/.ray/auth_token if token authentication is on and there is no token yet."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    ensure_token_if_auth_enabled(create_token_if_missing=True)


def bind_replica_ports_to_loopback() -> None:
    """Every Serve replica opens a gRPC port on all interfaces, and Ray has no setting for that address.

    Call this before Serve is imported.
    """
    from ray._common import tls_utils

    add_port = tls_utils.add_port_to_grpc_server

    def add_loopback_port(server: Any, address: str) -> int:
        return add_port(server, "127.0.0.1:0" if address == "[::]:0" else address)

    tls_utils.add_port_to_grpc_server = add_loopback_port


def raylet_environ() -> dict[str, str]:
    """The environment of the raylet, the node's process that started this worker."""
    import psutil

    return next(parent for parent in psutil.Process().parents() if parent.name() == "raylet").environ()


def skip_cloud_detection(home: Path) -> None:
    """Ray's dashboard asks cloud metadata addresses where it runs, unless this file is in its home folder."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")


def serve_run(config: str) -> None:
    """Deploys a config file on the connected cluster and returns. Only Serve's command line can do that."""
    from ray.serve.scripts import cli

    cli.main(["run", config, "--non-blocking"], standalone_mode=False)


def metrics_port_option(port: int) -> dict[str, int]:
    """The `ray.init` argument that sets the port of the Prometheus metrics."""
    return {"_metrics_export_port": port}


def temp_dir_option(folder: Path) -> dict[str, str]:
    """The `ray.init` argument that puts a cluster's logs and sockets in `folder`."""
    return {"_temp_dir": str(folder)}
