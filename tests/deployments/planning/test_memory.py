"""Released models, from their config files alone, on the GPUs that people have."""

import asyncio
import functools
import itertools
import pickle
import re
from dataclasses import replace

import pytest

from deployments.generation.memory_check import GpuWatcher, check_memory
from deployments.generation.resolve import resolve
from deployments.generation.tasks import placeholder_inputs
from deployments.planning.hardware import Node
from deployments.planning.memory import default_spec
from deployments.planning.service_plan import plan_service
from deployments.settings.service import read_settings
from models.errors import Refused, SetupError
from models.memory.plan import usable_bytes
from reelserve.launch import serve_config
from reelserve.plan import lay_out
from tests.released import released

WAN_1B, WAN_5B = "Wan2.1-T2V-1.3B-Diffusers", "Wan2.2-TI2V-5B-Diffusers"
WAN_14B, WAN_A14B = "Wan2.1-T2V-14B-Diffusers", "Wan2.2-T2V-A14B-Diffusers"
HD = {"width": 1280, "height": 720}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    return functools.cache(lambda name: str(released(name, folder)))


@pytest.fixture
def serve(source):
    def lineup(name, gib, cards=1, host_gib=None, args=None, **model):
        settings = read_settings({"models": [{"source": source(name), **model}], "vlm": None} | (args or {}))
        [(model, _)], _ = plan_service(settings, gib and [Node("a", cards, gib if cards else None, host_gib)])
        return model

    return lineup


@pytest.fixture
def layout(source):
    def planned(name, gib, cards=1, blocks=None, args=None, **model):
        config = serve_config({"models": [{"source": source(name), **model}]} | (args or {}), blocks)
        return lay_out(config, [Node("0", cards, gib)])

    return planned


def extension_of(model):
    spec = resolve(
        model, {"prompt": "a", "extend_seconds": 4, **placeholder_inputs(model.card, "extend")}
    ).spec
    assert spec.task == "extend"
    return spec


def offloads(model):
    return tuple(options.offload for options in model.stage_options.values())


# A card that is sold as 24 GB shows 22 to 24 GiB, and one of 12 GB from 11.
@pytest.mark.parametrize(
    ("name", "gib"),
    [(WAN_5B, 22), (WAN_14B, 22), (WAN_A14B, 22), ("FLUX.1-dev", 22), ("LTX-2", 22), (WAN_1B, 11)],
)
def test_with_nothing_but_source_it_fits_one_card_and_takes_its_default_requests(layout, serve, name, gib):
    planned = layout(name, gib)
    [gpu] = planned.gpus
    assert not planned.problems and gib / 2 < gpu.peak_gib <= gpu.usable_gib < gib
    assert all(p.device == "gpu 0" and p.peak_gib for p in planned.processes if p.deployment != "Vlm")
    assert re.search(r"auto chose offload: (model|sequential)", planned.notes[0])
    model = serve(name, gib)
    for task in model.card.tasks:
        check_memory(model, extension_of(model) if task == "extend" else default_spec(model, task))


def test_auto_gives_up_no_more_than_it_must(serve):
    assert offloads(serve(WAN_14B, 79)) == ("none", "none", "none")
    assert offloads(serve(WAN_A14B, 47))[1] == "model"  # one expert at a time
    assert offloads(serve(WAN_14B, 22))[1] == "sequential"
    assert not serve(WAN_1B, 11).stages["vae_decoder"].allowance().choice.tiled
    assert "vae_tiling at the default size" in serve(WAN_5B, 16).reason


def test_compile_and_auto_offload_never_meet(serve):
    assert serve(WAN_14B, 79).stage_options["denoiser"].compile is None
    assert serve(WAN_14B, 22).stage_options["denoiser"].compile is False
    assert offloads(serve(WAN_1B, 11, compile=True))[1] == "none"
    with pytest.raises(SetupError, match="It would fit with compile: auto"):
        serve(WAN_14B, 22, compile=True)


def test_a_refusal_names_settings_that_really_fit(serve):
    with pytest.raises(
        SetupError, match=r"needs \d+\.\d GiB with offload: none.* fit with offload: auto"
    ) as refusal:
        serve(WAN_14B, 47, offload="none")
    assert "or with quant: fp8" in str(refusal.value)
    assert offloads(serve(WAN_14B, 47, offload="none", quant="fp8")) == ("none",) * 3
    with pytest.raises(SetupError, match="fit with all of offload: auto and vae_tiling: auto"):
        serve(WAN_5B, 16, offload="none", vae_tiling=False)
    with pytest.raises(SetupError, match="smaller size or fewer frames in `defaults`"):
        serve(WAN_A14B, 10)
    assert serve(WAN_A14B, 10, defaults={"width": 480, "height": 272, "num_frames": 33})


def test_host_memory_counts(serve):
    with pytest.raises(SetupError, match=r"host memory would hold 27\.1 GiB .* fit with quant: fp8"):
        serve(WAN_14B, 22, host_gib=24)
    assert serve(WAN_14B, 22, host_gib=64) and serve(WAN_14B, 79, host_gib=16)
    with pytest.raises(SetupError, match=r"host memory .* fit with dtype: bf16"):
        serve(WAN_1B, 1, cards=0, host_gib=23)
    on_cpu = serve(WAN_1B, 1, cards=0, host_gib=18, dtype="bf16")
    with pytest.raises(Refused, match="in the denoiser"):
        check_memory(on_cpu, replace(default_spec(on_cpu), num_frames=401))


def test_a_small_host_keeps_more_weights_on_the_gpu(serve):
    assert offloads(serve("FLUX.1-dev", 24)) == ("model", "sequential", "model")
    assert offloads(serve("FLUX.1-dev", 24, host_gib=31)) == ("none", "sequential", "none")
    assert offloads(serve(WAN_1B, 12, host_gib=15.5))[1] == "none"


def test_every_replica_and_the_gpu_nodes_host_count(source):
    def problems(nodes, blocks=None, **args):
        config = serve_config({"models": [{"source": source(WAN_A14B)}], "vlm": None, **args}, blocks)
        return "".join(lay_out(config, nodes).problems)

    assert not problems([Node("0", 4, 44, 100)])
    assert "host memory" in problems([Node("0", 4, 44, 100)], [{"name": "Denoiser", "num_replicas": 3}])
    assert "host memory" in problems([Node("0", 0, None, 512), Node("1", 1, 24, 70)])
    assert "host memory" in problems([Node("0", 2, 44, 32)], wait_for_resources=True)


def test_any_stages_that_ray_may_put_together_fit_together(source):
    args = {"models": [{"source": source(WAN_14B)}, {"source": source("FLUX.1-dev")}]}
    served, vlms = plan_service(
        read_settings(args | {"vlm": {"source": "Qwen/Qwen3.5-2B"}}), [Node("0", 4, 24)]
    )
    setups = [setup for model, _ in served for setup in model.stages.values() if setup.share < 0.5]
    plan = setups[0].plan
    given = plan.allowances(24 * 2**30)
    for names in itertools.combinations([*(setup.name for setup in setups), vlms[0].deployment], 3):
        working = [
            given[n].budget.min_bytes(plan.demands[n].spec, given[n].choice.offload, None) - given[n].idle
            for n in names
        ]
        assert max(working) + sum(given[n].idle for n in names) <= usable_bytes(24 * 2**30, 3), names


def test_a_stage_of_unknown_size_still_has_a_context(tmp_path):
    folder = released(WAN_14B, tmp_path)
    (folder / "text_encoder/config.json").unlink()
    planned = lay_out(serve_config({"models": [{"source": str(folder)}], "vlm": None}), [Node("0", 1, 24)])
    assert not planned.problems and "do not tell the memory of TextEncoder" in planned.notes[-1]


@pytest.mark.parametrize(("nodes", "gib"), [((1, 1, 1, 1), 44), ((2, 2), 24)])
def test_stages_stay_together_on_nodes_that_are_smaller_than_the_spread(source, nodes, gib):
    shares = {"text_encoder": 0.01, "denoiser": 0.95, "vae_decoder": 0.01}
    model = {"source": source(WAN_5B), "cfg_parallel": 2, "sequence_parallel": 2, "gpus": shares}
    args = {"models": [model], "vlm": {"source": "Qwen/Qwen3.5-2B", "gpus": 0.01}, "wait_for_resources": True}
    assert not lay_out(
        serve_config(args), [Node(str(k), count, gib) for k, count in enumerate(nodes)]
    ).problems


def test_a_share_from_serves_own_block_keeps_a_stage_on_rays_gpu(layout):
    blocks = [{"name": name, "ray_actor_options": {"num_gpus": 1}} for name in ("TextEncoder", "VaeDecoder")]
    planned = layout(WAN_5B, 24, 4, blocks, {"vlm": None})
    assert len({process.device for process in planned.processes}) == 3 and not planned.problems


def test_a_request_that_cannot_fit_is_refused_with_what_would(serve):
    model = serve(WAN_14B, 44, defaults=HD)
    spec = default_spec(model)
    check_memory(model, spec)
    with pytest.raises(Refused, match=r"161 frames needs \d+\.\d GiB in the denoiser .* offload: sequential"):
        check_memory(model, replace(spec, num_frames=161))
    check_memory(serve(WAN_14B, 44, defaults=HD, offload="sequential"), replace(spec, num_frames=161))
    large = replace(spec, width=1920, height=1088, num_frames=9)
    check_memory(serve(WAN_1B, 22), large)
    with pytest.raises(Refused, match=r"vae_decoder .* configure vae_tiling: auto"):
        check_memory(serve(WAN_1B, 22, vae_tiling=False), large)


def test_image_batches_are_as_large_as_fit(serve):
    small, large = serve("FLUX.1-dev", 28), serve("FLUX.1-dev", 79)
    spec = default_spec(small)
    assert 1 <= small.max_batch(spec) < large.max_batch(spec) == large.card.max_batch


def test_small_stages_spread_when_they_crowd_a_gpu_and_keep_off_the_ranks_otherwise(layout):
    crowded = layout(WAN_1B, 22, cards=2)
    assert len({p.device for p in crowded.processes if p.deployment != "Denoiser"}) == 2
    assert {p.offload for p in crowded.processes} == {"none"} and not crowded.problems
    roomy = {p.name: p.device for p in layout(WAN_1B, 79, cards=2).processes}
    assert roomy["TextEncoder"] == roomy["VaeDecoder"] == roomy["Vlm"] != roomy["Denoiser"]


def test_given_shares_keep_a_model_on_the_gpu_that_ray_gives_it(layout):
    shares = {"text_encoder": 0.2, "denoiser": 0.6, "vae_decoder": 0.2}
    assert {p.device for p in layout(WAN_1B, 22, 8, args={"vlm": None}, gpus=shares).processes} == {"gpu 0"}


def test_stages_take_turns_only_where_their_peaks_do_not_add_up(layout):
    tight, roomy = layout(WAN_5B, 22), layout(WAN_5B, 79)
    assert tight.gpus[0].takes_turns and not roomy.gpus[0].takes_turns
    assert roomy.gpus[0].peak_gib == pytest.approx(sum(p.peak_gib for p in roomy.processes), abs=0.01)


def test_the_vlm_gives_way_to_the_model(layout):
    assert layout(WAN_1B, 11).processes[-1].device == "cpu"
    assert layout(WAN_1B, 47).processes[-1].device == "gpu 0"
    assert layout("FLUX.1-dev", 22).processes[-1].device == "cpu"  # the room goes to resident blocks
    assert [layout(WAN_5B, gib).processes[-1].model for gib in (47, 79)] == ["Qwen3.5-2B", "Qwen3.5-4B"]
    assert "vlm: null" in layout(WAN_A14B, 16, args={"vlm": {"gpus": 0.1}}).problems[0]


def test_a_replica_that_scaling_adds_keeps_its_weights_off_a_full_gpu(serve):
    tight, roomy = (serve(WAN_1B, gib).stages["text_encoder"] for gib in (31, 79))
    assert tight.load_options().offload == "none" != tight.load_options(extra=True).offload
    assert roomy.load_options(extra=True).offload == "none"


def test_gpus_that_come_later_are_planned_when_they_do(serve):
    later = serve(WAN_14B, None, defaults=HD)
    setup = pickle.loads(pickle.dumps(later.stages["denoiser"]))
    assert [setup.load_options(gib * 2**30).offload for gib in (22, 79)] == ["sequential", "none"]
    too_long = replace(default_spec(later), num_frames=401)
    check_memory(later, too_long)

    async def nodes():
        return [Node("a", 2, 22)]

    asyncio.run(GpuWatcher([later], nodes).update_plans())
    with pytest.raises(Refused, match="in the denoiser"):
        check_memory(later, too_long)
