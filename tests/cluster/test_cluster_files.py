import json
import re
import tomllib
from importlib import metadata, resources
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jsonschema
import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from ray._private import ray_constants
from ray.autoscaler._private import command_runner
from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH

from deployments.graph import DENOISER_OPTIONS
from deployments.runtime import metrics
from reelserve.config import application
from tests.cluster.dashboard import series_and_labels

ROOT = Path(__file__).parents[2]
CLUSTER = ROOT / "cluster"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def load(path):
    return yaml.safe_load(path.read_text())


def test_the_rayservice_meets_kuberays_and_kubernetes_schemas():
    service = load(CLUSTER / "rayservice.yaml")
    jsonschema.validate(service, load(Path(__file__).with_name("rayservice.schema.yaml")))
    assert yaml.safe_load(service["spec"]["serveConfigV2"]) == load(CLUSTER / "profiles/nodes.yaml")
    cluster = service["spec"]["rayClusterConfig"]
    assert cluster["rayVersion"].split(".")[:2] == metadata.version("ray").split(".")[:2]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.36", strict=True)
        assert pod["spec"]["containers"][0]["image"].endswith(f":{PROJECT['version']}")


def test_the_launcher_file_meets_rays_schema():
    launcher = load(CLUSTER / "ray-up.yaml")
    jsonschema.validate(
        launcher, json.loads((resources.files("ray") / "autoscaler/ray-schema.json").read_text())
    )
    [(remote, local)] = launcher["file_mounts"].items()
    assert (ROOT / local).is_file() and f"serve deploy {remote}" in launcher["head_start_ray_commands"]
    assert launcher["head_node_type"] in launcher["available_node_types"]


class RecordingHost:
    """Stands in for ssh to a machine with Docker. It runs nothing."""

    ssh_user, cluster_name = "ubuntu", "reelserve"

    def __init__(self, image_environment):
        self.commands, self._environment = [], image_environment

    def run(self, command, **_):
        self.commands.append(command)
        if ".Config.Env" in command:
            return json.dumps(self._environment).encode()
        return b"/usr/bin/docker" if command.startswith("command -v") else b""


@pytest.mark.parametrize("as_head", [True, False])
def test_rays_launcher_gives_the_container_its_token_and_a_worker_its_gpus(as_head):
    launcher, dockerfile = load(CLUSTER / "ray-up.yaml"), (CLUSTER / "Dockerfile").read_text()
    host = RecordingHost(" ".join(re.findall(r"^ENV (.*)", dockerfile, re.M)).split())
    with mock.patch.object(command_runner, "SSHCommandRunner", return_value=host):
        runner = command_runner.DockerCommandRunner(launcher["docker"])
    mounts = launcher["file_mounts"] | {AUTH_TOKEN_REMOTE_PATH: "token"}
    runner.run_init(as_head=as_head, file_mounts=mounts, sync_run_yet=True)
    [words] = [command.split() for command in host.commands if command.startswith("docker run")]
    user = re.search(r"^USER (\w+)", dockerfile, re.M)[1]
    assert any(word.endswith(f":/home/{user}/.ray/auth_token") for word in words)
    assert ("--gpus=all" in words) != as_head


def test_kubernetes_waits_as_long_as_a_replica_may_drain():
    drain = DENOISER_OPTIONS["graceful_shutdown_timeout_s"]
    spec = load(CLUSTER / "rayservice.yaml")["spec"]
    assert spec["rayClusterDeletionDelaySeconds"] >= drain
    [workers] = spec["rayClusterConfig"]["workerGroupSpecs"]
    pod = workers["template"]["spec"]
    [variable] = pod["containers"][0]["env"]
    assert variable["name"] == "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"
    assert hasattr(ray_constants, variable["name"])
    assert drain <= float(variable["value"]) < pod["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("minor", range(10, 17))
def test_python_is_bounded_by_the_wheels_of_ray_and_torch(minor):
    classifier = f"Programming Language :: Python :: 3.{minor}"
    has_wheels = all(classifier in metadata.metadata(name).get_all("Classifier") for name in ("ray", "torch"))
    allowed = f"3.{minor}" in SpecifierSet(PROJECT["requires-python"])
    assert allowed == (has_wheels and minor >= 11)
    guard = re.search(r"import sys; (.*) or sys.exit", (ROOT / "Makefile").read_text())[1]
    assert eval(guard, {"sys": SimpleNamespace(version_info=(3, minor, 0))}) == allowed


def test_both_clusters_have_a_node_for_every_denoiser_group():
    ours = application(load(CLUSTER / "profiles/nodes.yaml"))
    [model] = ours["args"]["models"]
    scaling = next(block for block in ours["deployments"] if block["name"] == "Denoiser")[
        "autoscaling_config"
    ]
    needed = (
        model["cfg_parallel"] * model["sequence_parallel"],
        scaling["min_replicas"],
        scaling["max_replicas"],
    )
    vms = load(CLUSTER / "ray-up.yaml")["available_node_types"]["gpu"]
    assert (vms["resources"]["GPU"], vms["min_workers"], vms["max_workers"]) == needed
    [pods] = load(CLUSTER / "rayservice.yaml")["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    gpus = pods["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert (gpus, pods["minReplicas"], pods["maxReplicas"]) == needed


def test_the_dockerfile_copies_and_installs_what_exists():
    text = (CLUSTER / "Dockerfile").read_text()
    copied = {
        word for line in re.findall(r"^COPY (.*) \S+$", text, re.M) for word in line.split() if word[0] != "-"
    }
    needed = {
        "pyproject.toml",
        PROJECT["readme"],
        *PROJECT["license-files"],
        "reelserve",
        "deployments",
        "models",
    }
    assert needed <= copied and all((ROOT / name).exists() for name in copied)
    extras = Requirement(re.search(r'"/(src\[.*\])"', text)[1]).extras
    assert {"postgres", "s3"} <= extras <= set(PROJECT["optional-dependencies"])
    assert re.search(r"sed -i 's/(.*?)/", text)[1] in (ROOT / "serve_config.yaml").read_text()


def test_the_dashboard_shows_each_of_our_metrics_and_only_ones_that_exist():
    """Serve's own are checked against a running service, in tests/service/test_cli.py."""
    known = {series: metric for metric in metrics.ALL for series in metric.series}
    ours = [(series, labels) for series, labels in series_and_labels() if not series.startswith("ray_serve_")]
    assert {known[series] for series, _ in ours} == set(metrics.ALL)
    for series, labels in ours:
        assert labels <= {*known[series].labels, "application", *(["le"] * series.endswith("_bucket"))}
