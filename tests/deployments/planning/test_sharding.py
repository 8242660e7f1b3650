"""Planning `shard_weights` and `tensor_parallel` for released models, from their config files."""

import functools

import pytest

from deployments.planning.hardware import Node
from deployments.planning.host_memory import held_on_host
from deployments.planning.service_plan import plan_service
from deployments.planning.sharding import as_placed
from deployments.settings.service import read_settings
from models.errors import SetupError
from models.memory.stage import GIB
from models.parallel.layout import ParallelLayout
from tests.released import released

WAN_1B, WAN_14B = "Wan2.1-T2V-1.3B-Diffusers", "Wan2.1-T2V-14B-Diffusers"
A14B, SD3 = "Wan2.2-T2V-A14B-Diffusers", "stable-diffusion-3.5-large"


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    source = functools.cache(lambda name: name if "/" in name else str(released(name, folder)))

    def planned(name, cards=(4,), gib=23.6, host_gib=None, **model):
        settings = read_settings({"models": [{"source": source(name), **model}], "vlm": None})
        nodes = cards and [Node(str(index), count, gib, host_gib) for index, count in enumerate(cards)]
        [(served, _)], _ = plan_service(settings, nodes)
        return served

    return planned


def weights(model):
    return model.stages["denoiser"].memory.weights / GIB


@pytest.mark.parametrize(
    ("keys", "parts"),
    [
        ({"sequence_parallel": 4}, 1),
        ({"sequence_parallel": 4, "shard_weights": True}, 4),
        ({"ring_parallel": 3, "shard_weights": True}, 3),
        ({"tensor_parallel": 2}, 2),
        ({"cfg_parallel": 2, "tensor_parallel": 2, "shard_weights": True}, 4),
    ],
)
def test_the_blocks_are_divided_and_the_rest_is_not(serve, keys, parts):
    assert weights(serve(WAN_14B, gib=79, **keys)) == pytest.approx(0.8 + 25.9 / parts, abs=0.35)


def test_offloaded_ranks_hold_one_copy_in_host_memory_between_them(serve):
    keys = {"sequence_parallel": 4, "offload": "sequential", "host_gib": 96}
    with pytest.raises(SetupError, match=r"host memory would hold.*It would fit with shard_weights: true"):
        serve(A14B, **keys)
    setup = serve(A14B, **keys, shard_weights=True).stages["denoiser"]
    assert 53.3 < 4 * held_on_host(setup.memory, setup.load_options()) / GIB < 58


def test_magi2s_shards_are_not_memory_mapped_as_its_experts_are(serve):
    keys = {"cards": (8,), "gib": 79, "sequence_parallel": 8, "offload": "sequential"}
    setups = [
        serve("sand-ai/MAGI-2-preview", **keys, shard_weights=on).stages["denoiser"] for on in (False, True)
    ]
    whole, sharded = (held_on_host(setup.memory, setup.load_options()) for setup in setups)
    assert whole == 0 and 7 * sharded == pytest.approx(setups[0].memory.weights - setups[1].memory.weights)


@pytest.mark.parametrize(
    ("name", "keys", "shards"),
    [
        (A14B, {"sequence_parallel": 4, "vae_tiling": True}, True),  # it would be offloaded
        (A14B, {"sequence_parallel": 4, "compile": True}, True),  # it would be refused
        (A14B, {"sequence_parallel": 4, "offload": "sequential"}, False),
        (A14B, {}, False),
        (WAN_1B, {"sequence_parallel": 4}, False),
    ],
)
def test_auto_shards_only_what_would_not_fit(serve, name, keys, shards):
    model = serve(name, shard_weights="auto", **keys)
    assert model.layout.shard_weights == shards == ("auto chose shard_weights" in (model.reason or ""))
    assert not shards or model.stage_options["denoiser"].offload == "none"


@pytest.mark.parametrize(
    ("name", "gib", "advice"),
    [(WAN_14B, 31, "sequence_parallel: 2 and shard_weights: true"), (SD3, 31, "shard_weights: 2")],
)
def test_a_refusal_for_memory_names_the_ranks_to_shard_over(serve, name, gib, advice):
    with pytest.raises(SetupError, match=f"It would fit with .*{advice}"):
        serve(
            name,
            gib=gib,
            **{"compile": True}
            if name == WAN_14B
            else {"offload": "none", "dtype": "fp32", "gpus": {"text_encoder": 0}},
        )


@pytest.mark.parametrize(("cards", "ring", "per_copy"), [((8, 8), 2, 0), ((8, 8), 4, 8), ((8, 8), 3, 4)])
def test_each_node_has_its_own_copies(serve, cards, ring, per_copy):
    model = serve(WAN_14B, cards, 79, sequence_parallel=4, ring_parallel=ring, shard_weights=True)
    assert model.layout.ranks_per_copy == per_copy
    assert weights(model) == pytest.approx(0.5 + 26.2 / (per_copy or 8), abs=0.1)


def test_nodes_that_are_not_there_yet_may_only_make_the_shards_smaller(serve):
    layout = serve(WAN_14B, None, cfg_parallel=2, sequence_parallel=4, shard_weights=True).layout
    assert layout.weight_shards == 4
    assert [as_placed(layout, nodes).weight_shards for nodes in ([8], [4, 4], [6, 2])] == [8, 4, 4]
    assert as_placed(ParallelLayout(cfg=2), [1, 1]) == ParallelLayout(cfg=2)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        (WAN_1B, {}, "but it has one; raise sequence_parallel"),
        (SD3, {}, "but it has one; give the number of ranks"),
        (WAN_1B, {"tensor_parallel": 2}, "tensor_parallel has already divided"),
        (WAN_1B, {"tensor_parallel": 0}, "tensor_parallel: 0 does not suit"),
        (WAN_1B, {"tensor_parallel": 0, "shard_weights": "auto"}, "tensor_parallel: 0 does not suit"),
        (WAN_1B, {"tensor_parallel": -1}, "tensor_parallel: -1 does not suit"),
        (WAN_1B, {"cfg_parallel": 2, "shard_weights": 2}, "has 2 ranks already"),
        (WAN_1B, {"shard_weights": 1}, "a number of ranks from 2 to 16"),
        (WAN_1B, {"ring_parallel": 5, "cards": (4, 4)}, r"would fall 4 \+ 1 on the nodes"),
        (WAN_1B, {"shard_weights": "auto", "cards": None}, "with wait_for_resources"),
        (SD3, {"shard_weights": 6}, "needs that many GPUs on one node"),
        ("sdxl-turbo", {"cfg_parallel": 2}, "has a UNet"),
        ("FLUX.1-dev", {"cfg_parallel": 2, "cuda_graphs": True}, "cannot be combined with shard_weights"),
    ],
)
def test_refusals(serve, name, keys, message):
    with pytest.raises(SetupError, match=message):
        serve(name, **{"shard_weights": True} | keys)
