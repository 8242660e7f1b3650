"""Each profile on the hardware that its heading names, with the released models' config files."""

import itertools
import re
from pathlib import Path

import pytest

from deployments.planning.hardware import Node
from reelserve.config import application, read_config
from reelserve.plan import lay_out
from tests.released import CONFIGS, released

PROFILES = Path(__file__).parents[2] / "cluster/profiles"
each_profile = pytest.mark.parametrize("profile", sorted(path.stem for path in PROFILES.glob("*.yaml")))


def planned(profile, folder, **changes):
    path = PROFILES / f"{profile}.yaml"
    config = read_config(path)  # which checks it against Serve's schema and ours
    [model] = application(config)["args"]["models"]
    if (name := Path(model["source"]).name) in CONFIGS:
        model["source"] = str(released(name, folder))
    model |= changes
    gpus, gib = re.search(r"--gpus (\S+) --gpu-memory (\d+)", path.read_text()).groups()
    return lay_out(config, [Node(str(k), int(count), int(gib)) for k, count in enumerate(gpus.split(","))])


@each_profile
def test_a_profile_fits_its_hardware_and_uses_all_of_it(profile, tmp_path):
    layout = planned(profile, tmp_path)
    assert not layout.problems
    assert {process.device for process in layout.processes} == {gpu.name for gpu in layout.gpus}
    assert all(process.peak_gib for process in layout.processes)
    assert all(gpu.peak_gib <= gpu.usable_gib for gpu in layout.gpus)
    ranks = [process for process in layout.processes if process.deployment == "Denoiser"]
    assert len({rank.device for rank in ranks}) == len(ranks)
    assert {rank.offload for rank in ranks} == {"none"}


@each_profile
def test_a_nodes_replicas_find_room_in_every_order(profile, tmp_path):
    """By Ray's rule: a share goes to the fullest GPU that has room for it."""
    layout = planned(profile, tmp_path)
    first_replicas = [process for process in layout.processes if not re.search(r"#[2-9]", process.name)]
    by_deployment = itertools.groupby(first_replicas, lambda process: process.deployment)
    replicas = [[process.share for process in processes] for _, processes in by_deployment]
    for order in itertools.permutations(replicas):
        free = [1.0 for gpu in layout.gpus if gpu.node == "0"]
        for share in itertools.chain(*order):
            fitting = [left for left in free if left >= share - 1e-9]
            assert fitting, order
            free[free.index(min(fitting))] -= share


@pytest.mark.parametrize("profile", ["4-gpus", "8-gpus", "nodes"])
def test_no_two_small_stages_share_a_gpu_where_there_are_enough(profile, tmp_path):
    small = [process.device for process in planned(profile, tmp_path).processes if "rank" not in process.name]
    assert len(set(small)) == len(small)


def test_shares_that_fit_in_one_order_only_are_a_problem(tmp_path):
    layout = planned("nodes", tmp_path, gpus={"text_encoder": 0.25, "denoiser": 0.55, "vae_decoder": 0.25})
    assert "if the small stages start first, no GPU is left for Denoiser" in layout.problems[0]


def test_magi2s_text_encoder_has_a_gpu_of_its_own(tmp_path):
    text, *others = planned("magi2", tmp_path).processes
    assert text.name == "TextEncoder" and text.device not in {process.device for process in others}
    ranks = [process.weights.bytes / 2**30 for process in others if process.deployment == "Denoiser"]
    assert ranks == pytest.approx([43.6] * 6, abs=0.05)
