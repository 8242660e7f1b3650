"""What the builder accepts, chooses and refuses, before any weights load."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from deployments.planning import served_models as catalog
from deployments.planning.hardware import Node
from deployments.planning.placement import plan, split_warning
from deployments.settings.model import check_gpu_settings
from deployments.settings.service import read_settings
from models.demo import FOLDER
from models.errors import SetupError
from models.loading.checkpoint import Checkpoint
from models.parallel.layout import ParallelLayout
from tests.deployments.served import model


def cluster(*gpus, gib=80.0):
    return [Node(f"node{index}", count, gib if count else None) for index, count in enumerate(gpus)]


def placed(nodes, *models):
    return plan([(m.settings, m.card) for m in (model(**settings) for settings in models)], nodes)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"kep": 1}, r"unknown key kep \(did you mean keep\?\); valid: models"),
        ({"models": [{"sorce": "demo"}]}, r"models\.0\.sorce .* valid: source"),
        ({"models": [{"gpus": {"vae": 1}}]}, "valid: text_encoder, denoiser, vae_decoder"),
        ({"models": [{"dtype": "fp8"}]}, "dtype must be .*'bf16', 'fp16' or 'fp32'"),
        ({"models": [{"cfg_parallel": True}]}, "cfg_parallel must be a whole number"),
        ({"answer": "url"}, "answer must be 'path' or 'b64'"),
        ({"models": []}, "models must not be empty"),
    ],
)
def test_a_wrong_key_is_named_with_the_valid_values(args, words):
    with pytest.raises(SetupError, match=words):
        read_settings(args)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"source": "/no/such/folder"}, "not a folder"),
        ({"revision": "v1"}, "revision applies to hub ids"),
        ({"family": "van"}, "unknown; valid: auto, .*wan"),
        ({"family": "nowhere:make"}, "cannot be imported"),
        ({"family": "os.path:commonprefix"}, "family"),
        ({"options": {"x": 1}}, "has no x"),
        ({"compile": True, "offload": "sequential"}, "cannot be combined with offload"),
        ({"warm_sizes": ["64x64", "70x64x9"]}, "70x64x9 has a width that the model lacks; use 64 or 80"),
        ({"warm_sizes": ["64x64x8"]}, "num_frames that the model lacks; use 9 or 5"),
        ({"cuda_graphs": True}, "cuda_graphs cannot be combined with the wan family"),
        ({"hub_kernels": True, "attention": "flash"}, "only adds to the choices of attention: auto"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(settings, words):
    with pytest.raises(SetupError, match=words):
        model(**settings)


@pytest.mark.parametrize(
    "missing", ["model_index.json", "vae/config.json", "scheduler/scheduler_config.json"]
)
def test_a_missing_config_file_is_named(tmp_path, missing):
    folder = shutil.copytree(FOLDER, tmp_path / "copy")
    (folder / missing).unlink()
    with pytest.raises(SetupError, match=missing):
        model(source=str(folder))


def test_offload_needs_a_gpu():
    with pytest.raises(SetupError, match="has none"):
        check_gpu_settings(model(offload="model").settings, on_gpu=False)


def test_names_must_differ():
    with pytest.raises(SetupError, match="two models are called 'demo'"):
        catalog.open_models(read_settings({"models": [{"source": "demo"}] * 2}).models, [])


@pytest.mark.parametrize(
    ("nodes", "name", "why"),
    [
        (cluster(0), "demo", "no GPU"),
        (cluster(2, gib=None), "demo", "no GPU"),
        (cluster(1, gib=8.0), "demo", "the smallest here has 8"),
        ([Node("a", 1, 12.0, host_gib=15)], "demo", "host memory"),
        (cluster(1, gib=12.0), "Wan2.1-T2V-1.3B-Diffusers", "fits"),
        (cluster(2, gib=24.0), "Wan2.1-T2V-1.3B-Diffusers", "fits"),
        (cluster(0, 1), "Wan2.1-T2V-1.3B-Diffusers", "fits"),
    ],
)
def test_auto_says_what_it_chose_and_why(monkeypatch, nodes, name, why):
    monkeypatch.setattr(Checkpoint, "open", lambda *_: Checkpoint(str(FOLDER)))  # in place of a download
    chosen = model(nodes, source="auto")
    assert chosen.name == name
    assert why in chosen.reason


def test_auto_is_refused_while_the_gpus_are_still_to_come():
    with pytest.raises(SetupError, match="wait_for_resources"):
        model(None, source="auto")
    assert placed(None, {"sequence_parallel": 4}).models[0].denoiser == 1


def test_ranks_may_span_nodes_that_are_still_to_come():
    assert not placed(None, {"cfg_parallel": 2, "sequence_parallel": 4}).models[0].one_node


def test_a_family_may_have_tensor_parallelism_without_sequence_parallelism():
    served = model(tensor_parallel=2)
    card = replace(served.card, sequence_degrees=(1,))
    assert plan([(served.settings, card)], cluster(3)).models[0].denoiser == 1


def test_a_ring_may_cross_nodes():
    assert not placed(cluster(2, 2, 2), {"ring_parallel": 3, "sequence_parallel": 2}).models[0].one_node


@pytest.mark.parametrize(
    ("nodes", "together"), [(cluster(3, 3), 2), (cluster(2, 2), 1), (cluster(5), 1), (None, 1)]
)
def test_a_ulysses_group_is_reserved_together_if_it_has_whole_gpus_on_known_nodes(nodes, together):
    assert placed(nodes, {"ring_parallel": 2, "sequence_parallel": 2}).models[0].ranks_per_bundle == together


def test_a_group_that_ray_has_parted_gets_a_warning():
    layout = ParallelLayout(sequence=2, ring=2)
    assert split_warning(layout, [2, 2]) is None
    assert "3 + 1 ranks" in split_warning(layout, [3, 1])


def test_all_stages_share_a_single_gpu():
    for count in (1, 2, 3):
        shares = placed(cluster(1), *[{}] * count).models
        assert all(s.text_encoder and s.denoiser and s.vae_decoder for s in shares)
        assert sum(s.text_encoder + s.denoiser + s.vae_decoder for s in shares) <= 1


def test_ranks_get_whole_gpus_when_there_is_one_to_spare_and_never_share_one():
    layout = {"cfg_parallel": 2, "sequence_parallel": 2}
    assert placed(cluster(5), layout).models[0].denoiser == 1
    assert 0.5 < placed(cluster(4), layout).models[0].denoiser < 1
    # The other stages may land on any node first, and must not leave the group without one.
    assert [placed(cluster(*gpus), layout).models[0].denoiser == 1 for gpus in ((4, 4), (8, 1))] == [
        False,
        True,
    ]
    assert [placed(cluster(*gpus), layout).models[0].one_node for gpus in ((4,), (2, 2), (0,))] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("gpus", "settings", "words"),
    [
        ((0,), {"sequence_parallel": 3}, "valid: 1, 2, 4. ring_parallel splits"),
        (
            (2,),
            {"ring_parallel": 3},
            r"ring_parallel 3 needs 3 GPUs, .* lower ring_parallel 3\.",
        ),
        ((3, 3), {"ring_parallel": 3, "sequence_parallel": 2}, "6 GPUs, 2 to a node, .* to 1x1, 2x1"),
        ((0,), {"cfg_parallel": 3}, "valid: 1, 2"),
        ((0,), {"tensor_parallel": 3}, "tensor_parallel: 3 does not suit .* valid: 1, 2, 4$"),
        ((0,), {"tensor_parallel": 2, "sequence_parallel": 4}, r"heads .* valid sequence_parallel: 1, 2\."),
        ((1,), {"cfg_parallel": 2}, r"valid here: 1x1\."),
        ((2, 2), {"sequence_parallel": 4}, r"valid here: 1x1, 1x2, 2x1, 2x2\."),
        ((0,), {"gpus": {"denoiser": 1}}, "do not fit on the cluster's 0 GPUs"),
        ((1,), {"gpus": {"text_encoder": 0.5, "denoiser": 1, "vae_decoder": 0.5}}, "do not fit"),
        ((1, 1), {"cfg_parallel": 2, "gpus": {"denoiser": 0.6}}, "several nodes, valid: 0.95"),
        ((2,), {"cfg_parallel": 2, "gpus": {"denoiser": 0.5}}, "a GPU of its own"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_valid_ones(gpus, settings, words):
    with pytest.raises(SetupError, match=words):
        placed(cluster(*gpus), settings)


def test_given_shares_are_kept():
    shares = placed(cluster(2), {"gpus": {"text_encoder": 0, "denoiser": 1, "vae_decoder": 0.5}}).models[0]
    assert (shares.text_encoder, shares.denoiser, shares.vae_decoder) == (0, 1, 0.5)


def test_building_does_not_import_torch():
    script = "import sys, reelserve.app as app; app.build({'models': [{'source': 'demo'}]})"
    script += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
