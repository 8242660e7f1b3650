"""`shard_weights` on real gloo ranks: the results, what a rank holds, and its pairs with other settings."""

import ctypes
import functools
import gc
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file

from models.engines.denoise import DenoiseEngine
from models.errors import OutOfMemory
from models.loading.options import LoadOptions, Lora
from models.parallel.layout import ParallelLayout
from models.parallel.mesh import Mesh
from models.parallel.weight_shards import shard_of
from models.tensors import unpack
from tests.gpu.cases import CASES, stock_result
from tests.gpu.standin import standin_gpu
from tests.models import pausing
from tests.models.families.video_parity import family_of
from tests.models.isolation import isolated
from tests.models.parity import TOLERANCE, relative_error, shared
from tests.tiny import original_names, weight_files
from tests.tiny.lora import factors, wan_lora
from tests.tiny.ltx2 import save_ltx2
from tests.tiny.wan import save_wan

SHARDED = functools.partial(ParallelLayout, shard_weights=True)
TWO, WAN = SHARDED(sequence=2), CASES["wan"]


def engine_on(mesh, folder, family=None, **options):
    return DenoiseEngine(family_of(folder, **family or {}), LoadOptions(threads=1, **options), mesh)


def last_step(engine, inputs):
    steps = [engine.step() for _ in range(engine.start(*inputs))]
    return unpack(steps[-1].latents), engine.finish()[1].trace.effective


def denoised(mesh, folder, inputs, options):
    return last_step(engine_on(mesh, folder, **options), inputs)


def inputs_of(case, folder, **changes):
    pipeline = shared(folder, **{"family": case.options} if case.options else {})
    return pausing.inputs_for(pipeline, [replace(case.spec, **changes)], case.pictures)


def assert_like_one_rank(ranks, layout, folder, inputs, **options):
    want, _ = denoised(Mesh(), folder, inputs, options)
    for got, effective in ranks.run(layout, denoised, folder, inputs, options):
        assert relative_error(got, want) < TOLERANCE
        assert effective["shard_weights"]
    return want


@pytest.fixture
def wan(saved):
    folder = saved(save_wan, WAN.form)
    return folder, inputs_of(WAN, folder)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("wan-i2v", TWO),
        ("wan-two-experts", SHARDED(cfg=2, sequence=2)),
        ("wan", SHARDED(cfg=2, sequence=2, ranks_per_copy=2)),
        ("wan", SHARDED(sequence=2, tensor=2)),
        ("wan", SHARDED(ring=3)),
        ("ltx", TWO),
        ("ltx2", SHARDED(cfg=2)),
        ("cogvideox", TWO),
        ("flux", SHARDED(cfg=2, tensor=2)),
        ("flux2-klein", TWO),
        *((name, SHARDED(repeat=2)) for name in CASES if name.startswith("generic")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_family_matches_stock(ranks, saved, name, layout):
    case = CASES[name]
    folder = saved(case.save, case.form)
    want, _ = stock_result(case, folder, "cpu", torch.float32)
    for got, effective in ranks.run(
        layout, denoised, folder, inputs_of(case, folder), {"family": case.options}
    ):
        assert relative_error(got, want) < TOLERANCE
        assert effective.items() >= layout.as_settings().items()


def test_control_blocks_that_a_request_skips(ranks, saved):
    folder = saved(save_wan, "2.1-vace")
    assert_like_one_rank(ranks, TWO, folder, inputs_of(WAN, folder))


def test_three_guidance_branches_on_two_ranks(ranks, saved):
    options = {"max_sequence_length": 32, "spatio_temporal_guidance_blocks": [0]}
    options |= {"modality_scale": 1.0, "audio_modality_scale": 1.0}
    case, folder = replace(CASES["ltx2"], options=options), saved(save_ltx2, "2.3")
    inputs, engine = inputs_of(case, folder), engine_on(Mesh(), folder, options)
    engine.start(*inputs)
    assert len(engine._run.sampler.branches(0)) == 3
    assert_like_one_rank(ranks, SHARDED(cfg=2), folder, inputs, family=options)


def test_steps_that_the_cache_skips(ranks, wan):
    inputs = inputs_of(WAN, wan[0], steps=20, acceleration="fastest")
    want, alone = denoised(Mesh(), wan[0], inputs, {})
    for got, effective in ranks.run(SHARDED(cfg=2), denoised, wan[0], inputs, {}):
        assert effective["skipped_steps"] == alone["skipped_steps"] != []
        assert relative_error(got, want) < TOLERANCE


@pytest.mark.parametrize("layout", [TWO, SHARDED(cfg=2, tensor=2)], ids=["alone", "tensor"])
def test_merged_loras_and_those_of_a_request(ranks, wan, tmp_path, layout):
    up, down = factors(48, (48,), 3)
    dora = {"lora_up.weight": up, "lora_down.weight": down, "dora_scale": torch.rand(48, 1) + 0.5}
    dora = {f"diffusion_model.blocks.0.self_attn.q.{role}": tensor for role, tensor in dora.items()}
    for seed, name in enumerate(("merged", "style")):
        save_file(wan_lora(seed)[0] | dora, tmp_path / f"{name}.safetensors")
    loras = {
        name: Lora(str(tmp_path / f"{name}.safetensors"), merge=name == "merged")
        for name in ("merged", "style")
    }
    folder, (specs, *encoded) = wan
    styled = [replace(specs[0], lora={"style": 0.7})], *encoded
    got = assert_like_one_rank(ranks, layout, folder, styled, loras=loras)
    assert relative_error(got, denoised(Mesh(), *wan, {})[0]) > 1e-2


@pytest.mark.parametrize("quant", ["int8", "fp8", "int8-dynamic"])
def test_quantised_weights_give_the_same_bits_when_sharded(ranks, wan, quant):
    whole, sharded = (
        ranks.run(ParallelLayout(cfg=2, shard_weights=on), denoised, *wan, {"quant": quant})[1][0]
        for on in (False, True)
    )
    assert torch.equal(sharded, whole)
    assert relative_error(sharded, denoised(Mesh(), *wan, {})[0]) > TOLERANCE


def single_file(folder, path, form):
    (stored,) = (folder / "transformer").glob("*.safetensors")
    weight_files.write(path, original_names.wan(load_file(stored)), form)
    return {"transformer": str(path)}


@pytest.mark.parametrize("form", ["bfloat16", "scale_weight", "Q8_0"])
def test_a_single_file(ranks, wan, tmp_path, form):
    path = tmp_path / ("wan.gguf" if form.isupper() else "wan.safetensors")
    assert_like_one_rank(ranks, TWO, *wan, components=single_file(wan[0], path, form))


def _saved(mesh, folder, inputs, options):
    return pausing.saved_after(engine_on(mesh, folder, **options), inputs, 1)


def _resumed(mesh, folder, inputs, options, state, path):
    engine = engine_on(mesh, folder, **options)
    engine.start(*inputs, state)
    own_file = path / f"{mesh.shard.rank}.state"
    results = pausing.undisturbed, functools.partial(pausing.interrupted, path=own_file)
    return engine.steps_done, *(pausing.essence(run(engine, inputs)) for run in results)


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"quant": "int8"}], ids=["cast", "quantised"])
def test_a_run_that_one_rank_saved_goes_on_and_can_be_paused(ranks, wan, tmp_path, options):
    state = _saved(Mesh(), *wan, options)
    for steps_done, undisturbed, interrupted in ranks.run(TWO, _resumed, *wan, options, state, tmp_path):
        assert steps_done == 1
        assert interrupted == undisturbed


def _compiled(mesh, folder, inputs):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    family = family_of(folder)
    family.card = replace(
        family.card, defaults={**family.card.defaults, "width": 32, "height": 32, "num_frames": 5}
    )
    with (
        isolated(),
        mock.patch.object(
            torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True)
        ),
    ):
        torch.compiler.reset()
        engine = DenoiseEngine(family, LoadOptions(threads=1, compile=True), mesh)
        with torch.compiler.set_stance("fail_on_recompile"):
            return *last_step(engine, inputs), len(graphs)


def test_compiled_blocks_share_their_graphs_as_they_do_unsharded(ranks, wan):
    want, _ = denoised(Mesh(), *wan, {})
    *_, unsharded_graphs = ranks.run(ParallelLayout(cfg=2), _compiled, *wan)[0]
    for got, effective, graphs in ranks.run(SHARDED(cfg=2), _compiled, *wan):
        assert effective["compile"] and graphs == unsharded_graphs
        assert relative_error(got, want) < TOLERANCE


def _after_a_failure(mesh, folder, inputs):
    engine = engine_on(mesh, folder)
    block = engine.loader.modules["transformer"].blocks[0]
    with (
        mock.patch.object(block.ffn, "forward", side_effect=torch.OutOfMemoryError),
        pytest.raises(OutOfMemory),
    ):
        last_step(engine, inputs)
    assert block.attn1.to_q.weight.isnan().all()  # nothing has stayed gathered
    return last_step(engine, inputs)[0]


def test_ranks_that_all_run_out_of_memory_in_a_block_serve_the_next_request(ranks, wan):
    want, _ = denoised(Mesh(), *wan, {})
    assert all(relative_error(got, want) < TOLERANCE for got in ranks.run(TWO, _after_a_failure, *wan))


def _failing_alone(mesh, folder, inputs):
    engine = engine_on(mesh, folder)
    if mesh.shard.rank:
        engine.loader.modules["transformer"].blocks[0].ffn.forward = mock.Mock(
            side_effect=torch.OutOfMemoryError
        )
    last_step(engine, inputs)


def test_a_rank_that_fails_alone_says_so_while_the_others_wait(ranks, wan):
    """It has begun to gather the next block. Its error is what makes the coordinator replace the group."""
    with pytest.raises(AssertionError, match="the denoiser ran out of memory"):
        ranks.run(SHARDED(cfg=2), _failing_alone, *wan)


def matrix_bytes(model):
    return sum(layer.weight.nbytes for layer in model.blocks.modules() if isinstance(layer, torch.nn.Linear))


def _status(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def _growth_while_loading(mesh, folder, options):
    """Of the resident set, which counts the mapped pages of files too: at the end, and at the peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or it would grow into memory that earlier tests have freed
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    engine = engine_on(mesh, folder, **options)
    layers = engine.loader.modules["transformer"].modules()
    held = sum(part.nbytes for layer in layers if (shard := shard_of(layer)) for part in shard.parts)
    return held, _status("VmHWM") - before


@pytest.mark.skipif(
    not Path("/proc/self/clear_refs").exists(), reason="only Linux can reset a process's peak"
)
def test_a_ranks_memory_falls_in_proportion_even_while_loading(ranks, wan, tmp_path):
    folder = save_wan(WAN.form, tmp_path / "wide")
    config = WanTransformer3DModel.load_config(folder / "transformer") | {"ffn_dim": 32768, "num_layers": 12}
    model = WanTransformer3DModel.from_config(config)
    model.save_pretrained(folder / "transformer")
    whole = matrix_bytes(model)
    file = {"components": single_file(folder, tmp_path / "wide.safetensors", "float32")}
    shutil.rmtree(folder / "transformer")
    model.save_pretrained(folder / "transformer", max_shard_size="60MB")
    assert_like_one_rank(ranks, TWO, folder, wan[1])  # its layers are large enough for the CPU kernels
    ranks.run(SHARDED(sequence=4), _growth_while_loading, wan[0], {})  # so that the imports are not counted
    for size, options in [(2, {}), (4, file)]:
        for held, peak in ranks.run(SHARDED(sequence=size), _growth_while_loading, folder, options):
            print(f"{size} ranks: {peak / whole:.2f} of {whole / 2**20:.0f} MiB at the peak")
            assert held == whole / size
            assert 0.9 * held < peak < held + 0.15 * whole


def _on_the_standin(mesh, folder, inputs, offload, quant=None):
    with isolated(), standin_gpu() as device:
        engine = engine_on(mesh, folder, device="cuda", offload=offload, quant=quant)
        idle = device.live
        first = last_step(engine, inputs)
        total = engine.start(*inputs)
        engine.step()
        if mesh.shard.rank:  # as when one rank's GPU is also another stage's
            engine.release()
        steps = [engine.step() for _ in range(total - 1)]
        engine.finish()
        assert torch.equal(unpack(steps[-1].latents), first[0])
        del engine
        gc.collect()
        return *first, idle


@pytest.mark.parametrize(("name", "quant"), [("magi2", None), ("wan", "int8")])
def test_offloaded_shards_beside_experts_or_in_eight_bits(ranks, saved, name, quant):
    case = CASES[name]
    folder = saved(case.save, case.form)
    inputs = inputs_of(case, folder)
    want, _ = denoised(Mesh(), folder, inputs, {"quant": quant})
    for got, *_ in ranks.run(TWO, _on_the_standin, folder, inputs, "sequential", quant):
        assert relative_error(got, want) < TOLERANCE


def test_offloaded_ranks_each_upload_their_shards(ranks, saved):
    case = CASES["wan-two-experts"]
    folder = saved(case.save, case.form)
    inputs = inputs_of(case, folder)
    want, _ = denoised(Mesh(), folder, inputs, {})
    moved, idle = {}, {}
    for layout, offload in [
        (ParallelLayout(cfg=2), "model"),
        *((SHARDED(cfg=2), mode) for mode in ("none", "model", "sequential")),
    ]:
        for got, effective, held in ranks.run(layout, _on_the_standin, folder, inputs, offload):
            assert relative_error(got, want) < TOLERANCE
            key = offload if layout.shard_weights else "unsharded"
            moved[key], idle[key] = effective["offload_bytes_per_step"], held
    expert = WanTransformer3DModel.from_pretrained(folder / "transformer")
    shard = matrix_bytes(expert) // 2
    # Four steps: `model` uploads each of the two experts once, and `sequential` its shards at every step.
    assert moved["none"] == 0
    assert moved["unsharded"] - moved["model"] == pytest.approx(2 * shard / 4, rel=0.05)
    assert moved["sequential"] - moved["model"] == pytest.approx(2 * shard / 4, rel=0.05)
    assert idle["model"] == idle["sequential"] < idle["none"] / 100
