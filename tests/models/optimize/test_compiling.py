"""`compile`: after start-up no request compiles anything, no block has a graph break, and results agree.

Most tests stop at the traced graph, which decides all three. One goes on to generate and build its code.
"""

import os
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from models.check.inputs import inputs_for
from models.engines.warm_up import _fitting
from models.loading.options import LoadOptions, Lora
from models.local import LocalPipeline
from models.memory.stage import Budget
from tests.gpu.cases import CASES
from tests.models.families.video_parity import family_of
from tests.models.parity import TOLERANCE, relative_error
from tests.released import released
from tests.tiny.lora import save_lora

SIZE = ("width", "height", "num_frames")


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path):
    """No graph comes from an earlier test, and no graph or setting reaches a later one."""
    from torch.fx.experimental import _config as shapes

    torch.compiler.reset()
    with (
        torch._dynamo.config.patch(recompile_limit=8, specialize_float=False),
        shapes.patch(use_duck_shape=True),
        mock.patch.dict(os.environ),
    ):
        yield
    torch.compiler.reset()


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that are traced. They run as they are, and a graph break is an error."""
    traced = []

    def backend(graph, _inputs):
        traced.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    return traced


def pipelines(folder, case, mesh=None, **options):
    """Compiled and eager. The default size is the case's, so that warming up is quick."""
    family = family_of(folder, **case.options)
    size = {name: getattr(case.spec, name) for name in SIZE}
    family.card = replace(family.card, defaults={**family.card.defaults, **size})
    both = (LoadOptions(threads=1, compile=on, **options) for on in (True, False))
    return [LocalPipeline(family, each, mesh) for each in both]


def assert_agree(compiled, eager, specs, tolerance=TOLERANCE):
    inputs = [inputs_for(eager.text.card, spec) for spec in specs if spec.task != "t2v"]
    with torch.compiler.set_stance("fail_on_recompile"):
        output = compiled.generate(specs, inputs)
    want = eager.generate(specs, inputs)
    assert output.trace.effective["compile"] is True
    assert relative_error(output.steps[-1], want.steps[-1]) < tolerance
    return output, want


@pytest.mark.parametrize(
    ("name", "form", "most"),
    [
        ("wan-ti2v", "2.2-ti2v", 7),
        ("wan", "2.1-vace", 10),
        ("ltx", "0.9.5", 4),
        ("ltx2", "2.3", 8),
        ("cogvideox", "5b", 4),
        ("flux", "dev", 6),
        ("flux2-klein", "klein-base", 6),
        ("sdxl", "sdxl", 4),
    ],
)
def test_no_task_size_prompt_or_guidance_compiles_again(saved, graphs, name, form, most):
    case = CASES[name]
    if name == "ltx2":
        case = replace(case, options=case.options | {"spatio_temporal_guidance_blocks": [0]})
    compiled, eager = pipelines(saved(case.save, form), case)
    assert 0 < len(graphs) <= most
    card, size = eager.text.card, {name: getattr(case.spec, name) for name in SIZE}
    usual = {**size, "steps": 4, "step_dump": True}
    specs = [card.default_spec("a red circle", **usual, task=task) for task in card.tasks if task != "extend"]
    specs.append(replace(specs[0], prompt="", guidance_scale=1.0, audio_guidance_scale=None))
    specs.append(replace(specs[0], prompt="a blue square moving up", width=size["width"] + 64))
    for spec in specs:
        assert_agree(compiled, eager, [spec])
    if size["num_frames"] == 1:
        assert_agree(compiled, eager, [specs[0].item(k) for k in range(3)])


def test_forms_that_the_plan_has_no_room_for_warm_up_at_a_smaller_size(tmp_path):
    family, options = family_of(released("Wan2.2-TI2V-5B-Diffusers", tmp_path)), LoadOptions(dtype="bf16")
    memory, spec = family.memory("denoiser", options), family.card.default_spec()
    tight, roomy = (replace(options, budget=Budget(n * memory.peak(spec), memory)) for n in (1, 2))
    assert _fitting(spec, family.card, roomy) == spec
    smaller = _fitting(spec, family.card, tight)
    assert (
        memory.peak(replace(smaller, task="i2v"))
        <= memory.peak(spec)
        < memory.peak(replace(spec, task="i2v"))
    )


def _agree_on_ranks(mesh, folder):
    case = CASES["flux"]
    with mock.patch.object(torch, "compile", partial(torch.compile, backend="eager")):
        compiled, eager = pipelines(folder, case, mesh)
    for spec in (case.spec, replace(case.spec, width=80)):
        assert_agree(compiled, eager, [spec])
    torch.compiler.reset()


@pytest.mark.parametrize("layout", [(1, 2), (1, 1, 2)], ids=["ulysses", "ring"])
def test_sequence_parallel_ranks_compile_nothing_for_another_size(saved, ranks, layout):
    ranks.run(layout, _agree_on_ranks, saved(CASES["flux"].save, "dev"))


@pytest.fixture
def wan(saved):
    return saved(CASES["wan"].save, "2.2-t2v-a14b")


@pytest.fixture
def loras(wan, tmp_path):
    layers = {"attention": ["to_q", "to_v"], "ffn": ["net.2"]}
    return {
        name: Lora(str(save_lora(wan, tmp_path / name, seed, transformer=targets)))
        for seed, (name, targets) in enumerate(layers.items())
    }


@pytest.mark.parametrize(("quant", "tolerance"), [("fp8", TOLERANCE), ("int8-dynamic", 2e-3)])
def test_requests_change_loras_on_quantised_blocks_with_no_recompile(wan, loras, graphs, quant, tolerance):
    """Quantising activations turns a difference in their last bits into a whole step of 8 bits."""
    case = CASES["wan-two-experts"]
    compiled, eager = pipelines(wan, case, loras=loras, quant=quant)
    results = [
        assert_agree(compiled, eager, [replace(case.spec, lora=lora)], tolerance)[0].steps[-1]
        for lora in ({}, {"attention": 8.0}, {"attention": -4.0, "ffn": 8.0}, {})
    ]
    assert torch.equal(results[0], results[3])
    assert all(relative_error(result, results[0]) > 5 * tolerance for result in results[1:3])


@pytest.mark.slow
def test_generated_code_matches_with_loras_and_is_cached_beside_the_models(wan, loras, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    monkeypatch.setattr("models.optimize.cpu_kernels._SMALLEST_WEIGHT", 1)
    os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
    case, counters = CASES["wan-two-experts"], torch._dynamo.utils.counters
    loras["ffn"] = replace(loras["ffn"], merge=True)
    for start in ("first", "second"):
        torch.compiler.reset()
        counters.clear()
        compiled, eager = pipelines(wan, case, loras=loras)
        output, want = assert_agree(compiled, eager, [replace(case.spec, lora={"attention": 0.7})])
        assert abs(output.frames.astype(int) - want.frames).max() <= 1
        # Both experts and all blocks share three graphs, and the VAE has one.
        assert counters["stats"]["unique_graphs"] == 4
        assert counters["inductor"]["fxgraph_cache_hit"] == (4 if start == "second" else 0)
    assert list((tmp_path / "assets/reelserve").rglob("*.so"))
