"""`tensor_parallel` on real gloo ranks. MAGI-2's parity is with its reference data, in test_golden.py."""

import contextlib
import gc
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from models import demo
from models.engines.denoise import DenoiseEngine
from models.errors import SetupError
from models.families.wan import Wan
from models.inputs import Inputs, Media
from models.loading.options import LoadOptions, Lora
from models.parallel.layout import ParallelLayout
from models.parallel.mesh import Axis, Mesh
from models.tensors import unpack
from tests.gpu.cases import CASES, stock_result
from tests.gpu.standin import standin_gpu
from tests.models.families import test_wan_tasks as wan_tasks
from tests.models.families.video_parity import family_of
from tests.models.isolation import isolated
from tests.models.optimize.test_compiling import assert_agree, pipelines
from tests.models.parity import TOLERANCE, assert_matches, cached, relative_error, shared
from tests.models.pausing import essence, finish, inputs_for, interrupted, saved_after, undisturbed
from tests.models.ranks import denoiser_on
from tests.tiny.lora import factors

TWO = ParallelLayout(tensor=2)
PAIRS = [replace(TWO, cfg=2), replace(TWO, sequence=2), replace(TWO, ring=2)]


@pytest.fixture(scope="module")
def folder(saved):
    return lambda name: saved(CASES[name].save, CASES[name].form)


@cached
def stock_latents(name, folder):
    return stock_result(CASES[name], folder, "cpu", torch.float32)[0]


def error(got, want):
    return relative_error(got.steps[-1], want.steps[-1])


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("wan-two-experts", [ParallelLayout(tensor=4), *PAIRS]),
        ("wan-i2v", [TWO]),
        ("wan-ti2v", [replace(TWO, sequence=2)]),
        ("flux", [ParallelLayout(tensor=4), *PAIRS]),
        ("flux2-klein", [TWO]),
    ],
)
def test_alone_and_in_pairs_it_matches_stock(ranks, folder, name, layouts):
    case, want = CASES[name], stock_latents(name, folder(name))
    for layout in layouts:
        for output in ranks.generate(layout, folder(name), [case.spec], case.pictures):
            assert relative_error(output.steps[-1], want) < TOLERANCE
            assert output.trace.effective["tensor_parallel"] == layout.tensor


def test_vaces_control_blocks_match_stock(ranks, saved):
    vace = saved(CASES["wan"].save, "2.1-vace")
    inputs = [Inputs(Media("control_video", wan_tasks.video(9)))]
    spec = replace(CASES["wan"].spec, width=48, height=16, num_frames=9, task="control", strength=0.6)
    for output in ranks.generate(TWO, vace, [spec], inputs):
        assert_matches(output, *wan_tasks.stock(vace, spec, inputs))


def _weights(mesh, folder):
    """The bytes that the blocks' matrices keep alive, which a view of a whole tensor would not lower."""
    loader = denoiser_on(mesh, folder).loader
    weights = {
        name: weight.untyped_storage().nbytes() if mesh.size > 1 else weight.nbytes
        for name, weight in loader.modules["transformer"].named_parameters()
        if weight.ndim > 1 and ("blocks." in name or ".W_" in name or "attention.linear" in name)
    }
    return sum(weights.values()), loader.weights_digest()


@pytest.mark.parametrize("name", ["wan-two-experts", "flux", "magi2"])
def test_a_rank_holds_its_share_of_the_weights_and_the_digest_of_all(ranks, folder, name):
    whole, digest = _weights(Mesh(), folder(name))
    for held, own_digest in ranks.run(ParallelLayout(tensor=4), _weights, folder(name)):
        assert held == pytest.approx(whole / 4, rel=0.05)
        assert own_digest == digest


@pytest.fixture(scope="module")
def every_kind_of_lora(tmp_path_factory):
    """Each kind of patch, on a colwise and on a rowwise layer of the tiny Wan."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator) / 4

    def low_rank(rows, inputs):
        return {"lora_up.weight": random(rows, 2), "lora_down.weight": random(2, inputs)}

    def hadamard():
        return {f"hada_w{n}_{side}": random(*shape) for n in "12" for side, shape in sides.items()}

    sides = {"a": (48, 2), "b": (2, 48)}
    layers = {
        "0.attn1.to_q": low_rank(48, 48) | {"diff_b": random(48)},
        "0.attn1.to_out.0": low_rank(48, 48) | {"diff_b": random(48)},
        "0.attn1.norm_q": {"diff": random(48)},
        "0.attn2.norm_k": {"diff": random(48)},
        "0.attn2.to_v": hadamard(),
        "0.attn2.to_out.0": hadamard(),
        "0.ffn.net.0.proj": low_rank(64, 48) | {"dora_scale": 1 + random(64, 1)},
        "0.ffn.net.2": low_rank(48, 64) | {"dora_scale": 1 + random(48, 1)},
        "1.ffn.net.0.proj": low_rank(64, 48) | {"dora_scale": 1 + random(1, 48)},
        "1.ffn.net.2": low_rank(48, 64) | {"dora_scale": 1 + random(1, 64)},
        "1.attn1.to_v": {"lokr_w1": random(3, 3), "lokr_w2": random(16, 16)},
        "1.attn1.to_out.0": {"lokr_w1": random(3, 3), "lokr_w2": random(16, 16)},
    }
    file = tmp_path_factory.mktemp("lora") / "ink.safetensors"
    save_file({f"blocks.{path}.{role}": t for path, own in layers.items() for role, t in own.items()}, file)
    return str(file)


@pytest.mark.parametrize("merge", [False, True])
def test_every_kind_of_lora_matches_one_rank(ranks, folder, every_kind_of_lora, merge):
    wan, plain = folder("wan"), CASES["wan"].spec
    spec = plain if merge else replace(plain, lora={"ink": 0.8})
    loras = {"ink": Lora(every_kind_of_lora, merge=merge)}
    want = shared(wan, loras=loras).generate([spec])
    assert error(want, shared(wan).generate([plain])) > 100 * TOLERANCE
    for output in ranks.generate(TWO, wan, [spec], loras=loras):
        assert error(output, want) < TOLERANCE


def test_a_lora_on_fluxs_fused_layers_matches_one_rank(ranks, folder, tmp_path):
    """The file fuses q, k, v and the MLP's input; the model fuses attention's output with the MLP's."""
    shapes = {"linear1": (224, 32), "linear2": (32, 160), "modulation_lin": (96, 32)}
    tensors = {
        f"lora_unet_single_blocks_0_{layer}.lora_{side}.weight": factor
        for seed, (layer, (rows, inputs)) in enumerate(shapes.items())
        for side, factor in zip(("up", "down"), factors(rows, (inputs,), seed), strict=True)
    }
    save_file(tensors, tmp_path / "ink.safetensors")
    flux, plain = folder("flux"), CASES["flux"].spec
    spec, loras = replace(plain, lora={"ink": 1.0}), {"ink": Lora(str(tmp_path / "ink.safetensors"))}
    want = shared(flux, loras=loras).generate([spec])
    assert error(want, shared(flux).generate([plain])) > 100 * TOLERANCE
    for output in ranks.generate(TWO, flux, [spec], loras=loras):
        assert error(output, want) < TOLERANCE


@pytest.mark.parametrize("quant", ["fp8", "int8-dynamic"])
def test_quantised_shares_are_as_close_to_float32_as_whole_layers(ranks, folder, quant):
    """A rowwise layer's scales are each rank's own, so the rounding is not that of one rank."""
    wan, spec = folder("wan"), CASES["wan"].spec
    exact = shared(wan).generate([spec])
    alone = error(shared(wan, quant=quant).generate([spec]), exact)
    for output in ranks.generate(TWO, wan, [spec], quant=quant):
        assert alone / 2 < error(output, exact) < alone * 1.5


def _on_the_gpu(mesh, folder, inputs, real, options):
    with isolated(), contextlib.nullcontext() if real else standin_gpu():
        family = family_of(folder)
        family.card = replace(
            family.card, defaults={**family.card.defaults, **CASES["wan"].fields, "width": 32, "height": 32}
        )
        engine = DenoiseEngine(family, LoadOptions("cuda", threads=1, **options), mesh)
        latents, report = undisturbed(engine, inputs)
        del engine
        gc.collect()
        return unpack(latents.arrays["video"]), report.trace.effective


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"offload": "sequential"}, TOLERANCE),
        ({"offload": "model", "dtype": "bf16", "quant": "int8"}, 0.05),
        ({"compile": True, "dtype": "bf16"}, 0.05),
    ],
    ids=["sequential", "int8", "compiled"],
)
def test_two_ranks_on_one_gpu(gpu, ranks, folder, every_kind_of_lora, options, tolerance):
    """Over gloo, which unlike NCCL lets them share it."""
    if options.get("compile") and not gpu.real:
        pytest.skip("the stand-in cannot compile")
    wan, loras = folder("wan"), {"ink": Lora(every_kind_of_lora)}
    alone = shared(wan, loras=loras)
    inputs = inputs_for(alone, [replace(CASES["wan"].spec, lora={"ink": 0.8})])
    want = unpack(undisturbed(alone.denoiser, inputs)[0].arrays["video"])
    for got, effective in ranks.run(TWO, _on_the_gpu, wan, inputs, gpu.real, options | {"loras": loras}):
        assert effective.items() >= (options | {"device": "cuda"}).items()
        assert relative_error(got, want) < max(tolerance, 1e-2 * gpu.real)


def _magi2_offloaded(mesh, folder, inputs):
    with isolated(), standin_gpu():
        engine = DenoiseEngine(family_of(folder), LoadOptions("cuda", threads=1, offload="sequential"), mesh)
        latents, _ = undisturbed(engine, inputs)
        del engine
        gc.collect()
        return unpack(latents.arrays["video"])


def test_magi2_split_sharded_and_offloaded_matches_one_rank(ranks, folder):
    alone, case = shared(folder("magi2")), CASES["magi2"]
    inputs = inputs_for(alone, [replace(case.spec, steps=1)], case.pictures)
    want = unpack(undisturbed(alone.denoiser, inputs)[0].arrays["video"])
    for got in ranks.run(
        replace(TWO, sequence=2, shard_weights=True), _magi2_offloaded, folder("magi2"), inputs
    ):
        assert relative_error(got, want) < TOLERANCE


def _compiled_with_a_lora(mesh, folder, name, loras):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    with mock.patch.object(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True)):
        compiled, eager = pipelines(folder, CASES[name], mesh, loras=loras)
    for changes in ({}, {"width": 80, "lora": {"ink": 1.0}}):
        assert_agree(compiled, eager, [replace(CASES[name].spec, **changes)])
    torch.compiler.reset()
    return len(graphs)


def test_compiled_blocks_share_their_graphs_with_no_break_at_a_sum(ranks, folder, every_kind_of_lora):
    counts = ranks.run(TWO, _compiled_with_a_lora, folder("wan"), "wan", {"ink": Lora(every_kind_of_lora)})
    assert counts == [4, 4]  # as on one rank


def _paused_at_every_step(mesh, inputs, scratch):
    engine = denoiser_on(mesh, demo.FOLDER)
    want = undisturbed(engine, inputs)
    assert essence(interrupted(engine, inputs, scratch / str(mesh.tensor.rank))) == essence(want)
    return want, saved_after(engine, inputs, 3)


def test_a_run_that_skips_steps_pauses_and_resumes_on_one_rank(ranks, tmp_path):
    """The demo model is trained, so unlike in a random one the weights of its norms are not all 1."""
    alone = shared(demo.FOLDER)
    spec = replace(CASES["wan"].spec, steps=8, acceleration="fastest")
    inputs = inputs_for(alone, [spec])
    ((want, report), state), _ = ranks.run(TWO, _paused_at_every_step, inputs, tmp_path)
    assert report.trace.effective["skipped_steps"]
    total = alone.denoiser.start(*inputs, state)
    assert alone.denoiser.steps_done == 3
    for got, _ in (finish(alone.denoiser, total), undisturbed(alone.denoiser, inputs)):
        assert relative_error(unpack(got.arrays["video"]), unpack(want.arrays["video"])) < TOLERANCE


@pytest.mark.parametrize("by_itself", [False, True])
def test_a_plug_in_that_inherits_the_card_but_gives_no_plan_is_refused(folder, by_itself):
    class Unplanned(Wan):
        def load_denoiser(self, loader):
            return (
                loader.adopt("transformer", torch.nn.Linear(2, 2))
                if by_itself
                else loader.model("transformer")
            )

    wan, options = family_of(folder("wan")), LoadOptions(threads=1, attention="native")
    with pytest.raises(SetupError, match="tensor_parallel: the family has no plan"):
        DenoiseEngine(Unplanned(wan.checkpoint, wan.card), options, Mesh(tensor=Axis(2)))
