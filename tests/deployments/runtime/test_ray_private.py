"""Each test fails if Ray changes a private part that we rely on. None starts a cluster."""

import contextvars
import inspect
import json
import subprocess
import sys
from importlib import resources
from unittest import mock

import pytest
import ray
from ray import serve
from ray._common import constants, tls_utils
from ray._common.usage import usage_lib
from ray._private import services
from ray.dashboard.modules.usage_stats import usage_stats_head
from ray.serve import context, schema, scripts
from ray.serve._private import deployment_state, replica
from ray.serve._private.client import ServeControllerClient
from ray.serve.config import HTTPOptions

from deployments.runtime import ray_private
from reelserve.loopback import loopback_env
from reelserve.packages import PRELOAD


@pytest.fixture
def controller(monkeypatch):
    """Serve's client, with only the attributes that the real class has."""
    client = mock.create_autospec(ServeControllerClient, spec_set=True, instance=True)
    monkeypatch.setattr(context, "_get_global_client", mock.create_autospec(context._get_global_client))
    context._get_global_client.return_value = client
    return client


def test_the_head_node_has_its_resource():
    assert ray_private.HEAD_NODE_RESOURCE == constants.HEAD_NODE_RESOURCE_NAME


def test_serve_asks_an_ingress_for_its_app():
    ingress = ray_private.BuildsItsOwnAsgiApp()
    ingress.asgi_app = app = object()
    assert getattr(ingress, replica.SERVE_BUILD_ASGI_APP_METHOD)() is app
    serve.ingress()(type("Ingress", (ray_private.BuildsItsOwnAsgiApp,), {}))


def test_the_controllers_details_have_the_fields_that_we_read(controller):
    controller.get_serve_details.return_value = {"applications": {"ours": {}}}
    assert ray_private.applications() == {"ours": {}}
    for model, fields in (
        (schema.ServeInstanceDetails, {"applications"}),
        (schema.ApplicationDetails, {"status", "message", "deployments"}),
        (schema.DeploymentDetails, {"status", "message", "replicas"}),
        (schema.ReplicaDetails, {"state"}),
    ):
        assert fields <= model.model_fields.keys()
    assert f"deployment {ray_private.REPLICA_FAILED_MESSAGE}" in inspect.getsource(deployment_state)


def test_the_client_knows_the_http_host(controller):
    controller.http_config = HTTPOptions(host="127.0.0.2")
    assert ray_private.http_host() == "127.0.0.2"


@pytest.mark.parametrize(("stored", "url"), [(b"127.0.0.1:8265", "http://127.0.0.1:8265"), (None, None)])
def test_the_dashboards_address_is_read_without_a_scheme(monkeypatch, stored, url):
    monkeypatch.setattr("ray.experimental.internal_kv._internal_kv_initialized", lambda: True)
    monkeypatch.setattr("ray.experimental.internal_kv._internal_kv_get", lambda *_, **__: stored)
    assert ray_private.dashboard_url() == url


def test_a_detached_context_keeps_the_requests_log_fields_but_not_its_cancellation():
    def in_a_request():
        context._set_request_context("/v1/clips", "sent-id", _internal_request_id="cancelled-by-this")
        return ray_private.detached_context().run(context._get_serve_request_context)

    detached = contextvars.Context().run(in_a_request)
    assert (detached.route, detached.request_id) == ("/v1/clips", "sent-id")
    assert detached._internal_request_id not in ("", "cancelled-by-this")


def test_a_replicas_port_is_bound_through_the_function_that_we_replace(monkeypatch):
    assert replica.add_port_to_grpc_server is tls_utils.add_port_to_grpc_server
    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(replica)
    monkeypatch.setattr(tls_utils, "add_port_to_grpc_server", lambda server, address: address)
    ray_private.bind_replica_ports_to_loopback()
    assert tls_utils.add_port_to_grpc_server(None, "[::]:0") == "127.0.0.1:0"


def test_ray_init_takes_our_hidden_options(tmp_path):
    for name in ray_private.temp_dir_option(tmp_path) | ray_private.metrics_port_option(1):
        assert f'kwargs.pop("{name}"' in inspect.getsource(ray.init)


def test_serves_command_line_takes_our_arguments(monkeypatch):
    monkeypatch.setattr(scripts.cli.commands["run"], "callback", run := mock.Mock())
    ray_private.serve_run("config.yaml")
    assert run.call_args.kwargs.items() >= {"config_or_import_path": "config.yaml", "blocking": False}.items()


def test_the_raylet_has_its_name_and_preloads_modules():
    raylet = resources.files("ray") / "core/src/ray/raylet/raylet"
    assert str(raylet) == services.RAYLET_EXECUTABLE
    assert PRELOAD.removeprefix("RAY_").encode() in raylet.read_bytes()


def test_the_bootstrap_file_stops_cloud_detection(tmp_path, monkeypatch):
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", detect := mock.Mock(return_value=""))
    ray_private.skip_cloud_detection(tmp_path)
    (file,) = tmp_path.iterdir()
    assert f'"~/{file.name}"' in inspect.getsource(usage_stats_head)
    assert usage_lib.get_cluster_config_to_report(str(file)).cloud_provider == "local"
    detect.assert_not_called()


def test_the_loopback_environment_has_its_effects_and_the_token_is_created(tmp_path):
    """In a new process, because Ray reads these variables as it is imported."""
    script = """
import json
from ray._common.usage import usage_lib
from ray._private import ray_constants
from deployments.runtime.ray_private import ensure_auth_token
ensure_auth_token()
print(json.dumps([ray_constants.ENABLE_RAY_CLUSTER, usage_lib._usage_stats_report_url()]))
"""
    env = {name: value for name, value in loopback_env(tmp_path).items() if not name.startswith("RAY_AUTH")}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env | {"RAY_AUTH_MODE": "token"})
    assert json.loads(printed.splitlines()[-1]) == [False, "off:"]
    assert (tmp_path / ".ray/auth_token").read_text()
    assert ray_private.FORCE_STOP_UNHEALTHY_REPLICAS in vars(deployment_state)


def test_the_replica_pickles_what_it_sends_to_the_proxy():
    """`DownloadMiddleware` waits for that, so a large answer would hang without it."""
    assert ray_private.is_behind_serve_proxy(replica.ASGIReceiveProxy({"type": "http"}, None, None))
    assert not ray_private.is_behind_serve_proxy(lambda: None)
    assert inspect.getsource(replica).count("yield pickle.dumps(msgs)") == 2
