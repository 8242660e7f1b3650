import json
import re
import shutil
import tomllib
from importlib import metadata, resources
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement

from deployments import metrics
from deployments.hardware import Node
from models import demo
from reelserve.config import application, read_config
from reelserve.plan import lay_out
from tests.cluster.dashboard import series_and_labels

ROOT = Path(__file__).parents[2]
CLUSTER = ROOT / "cluster"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# The released models' attention heads, which decide their valid layouts.
HEADS = {
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": 12,
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": 24,
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": 40,
}


def load(path):
    return yaml.safe_load(path.read_text())


def planned(profile, folder):
    """On the hardware that the profile's heading names, with stand-ins for what the hub would give."""
    config = read_config(profile)  # which checks it against Serve's schema and ours
    args = application(config)["args"]
    args["vlm"]["source"] = str(folder)
    [model] = args["models"]
    if heads := HEADS.get(model["source"]):
        model["source"] = str(shutil.copytree(demo.FOLDER, folder / "wan"))
        dit = folder / "wan/transformer/config.json"
        dit.write_text(json.dumps(json.loads(dit.read_text()) | {"num_attention_heads": heads}))
    gpus, gib = re.search(r"--gpus (\S+) --gpu-memory (\d+)", profile.read_text()).groups()
    return lay_out(config, [Node(str(k), int(count), int(gib)) for k, count in enumerate(gpus.split(","))])


@pytest.mark.parametrize("profile", sorted(CLUSTER.glob("profiles/*")), ids=lambda path: path.stem)
def test_a_profile_fits_its_hardware_and_uses_all_of_it(profile, tmp_path):
    layout = planned(profile, tmp_path)
    assert not layout.problems
    assert {process.device for process in layout.processes} == {gpu.name for gpu in layout.gpus}
    ranks = [process.device for process in layout.processes if process.deployment == "Denoiser"]
    assert len(set(ranks)) == len(ranks)


def test_magi2s_text_encoder_has_a_gpu_of_its_own(tmp_path):
    text, *others = planned(CLUSTER / "profiles/magi2.yaml", tmp_path).processes
    assert text.name == "TextEncoder" and text.device not in {process.device for process in others}
    ranks = [process.weights.bytes / 2**30 for process in others if process.deployment == "Denoiser"]
    assert ranks == pytest.approx([43.6] * 6, abs=0.05)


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
