"""Whole pipelines on replaced components equal those on the same weights dequantised by hand."""

from dataclasses import replace

import numpy as np
import pytest

from models.check.cases import ModelCase, RequestOverrides, default_request, request_for
from models.check.run import check_case
from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions, Lora
from models.memory.plan import STAGES
from models.optimize import cpu_kernels
from models.spec import Spec
from reelserve import Pipeline
from tests.gpu.standin import standin_gpu
from tests.models.loading.replacing import replacements, without_weights
from tests.models.parity import TOLERANCE, load, relative_error, shared
from tests.tiny.flux import save_flux
from tests.tiny.generic import save_generic
from tests.tiny.lora import save_lora
from tests.tiny.ltx import save_ltx
from tests.tiny.ltx2 import save_ltx2
from tests.tiny.sd import save_sd
from tests.tiny.wan import save_wan

SPEC = Spec("a red circle", 32, 16, 5, 16, 2, guidance_scale=4.0, noise_seed=3, step_dump=True)
FORMS = {
    "transformer": "Q4_K",
    "transformer_2": "scale_weight",
    "text_encoder": "Q8_0",
    "vae": "float8_e4m3fn",
}


@pytest.fixture(scope="module")
def wan(saved, tmp_path_factory):
    """A checkpoint that has no weights, the files for it, and its twin in float32."""
    folder, scratch = saved(save_wan, "2.2-t2v-a14b"), tmp_path_factory.mktemp("replaced")
    return without_weights(folder, scratch / "source", *FORMS), *replacements(folder, scratch, FORMS)


def assert_same(got, want):
    assert relative_error(got.steps[-1], want.steps[-1]) < TOLERANCE
    assert np.abs(got.frames.astype(int) - want.frames).max() <= 1
    assert want.frames.std() > 1, "a flat picture would match anything"


def test_wan_runs_both_experts_alone_and_on_ranks(wan, ranks):
    source, files, reference = wan
    want, got = shared(reference).generate([SPEC]), shared(source, components=files).generate([SPEC])
    assert_same(got, want)
    assert got.trace.effective["transformer_weights"] == "transformer.gguf (Q4_K)"
    assert got.trace.effective["transformer_2_weights"] == "transformer_2.safetensors (scaled F8_E4M3)"
    for output in ranks.generate((2, 2), source, [SPEC], components=files):
        assert_same(output, want)


@pytest.mark.parametrize(("offload", "dtype"), [("none", "bf16"), ("model", "fp16"), ("sequential", "bf16")])
def test_quantised_files_take_less_of_the_device_with_each_offload(wan, offload, dtype):
    source, files, reference = wan
    options, outputs, copied = {"device": "cuda", "offload": offload, "dtype": dtype}, [], []
    for folder, more in ((reference, {}), (source, {"components": files, "compile": None})):
        with standin_gpu() as device:
            outputs.append(load(folder, **options, **more).generate([SPEC]))
            copied.append(device.h2d)
    assert np.array_equal(outputs[1].frames, outputs[0].frames)
    assert outputs[1].trace.effective["compile"] is False
    assert copied[1] < 0.85 * copied[0]


def test_a_lora_applies_over_quantised_files(wan, tmp_path):
    source, files, reference = wan
    loras = {
        "ink": Lora(str(save_lora(reference, tmp_path, 1, transformer=["to_q", "ffn.net.2"])), expert="both")
    }
    spec = replace(SPEC, lora={"ink": 1.0})
    want = load(reference, loras=loras).generate([spec])
    assert_same(load(source, components=files, loras=loras).generate([spec]), want)
    assert relative_error(want.steps[-1], shared(reference).generate([SPEC]).steps[-1]) > 10 * TOLERANCE


def test_quant_applies_to_a_file_that_is_not_quantised(saved, tmp_path):
    folder = saved(save_wan, "2.1-t2v")
    files, reference = replacements(folder, tmp_path, {"transformer": "bfloat16"})
    with standin_gpu():
        want = load(reference, device="cuda", quant="int8").generate([SPEC])
        assert_same(load(folder, device="cuda", quant="int8", components=files).generate([SPEC]), want)


def test_onednn_leaves_quantised_layers_alone(wan, monkeypatch):
    source, files, reference = wan
    monkeypatch.setattr(cpu_kernels, "_SMALLEST_WEIGHT", 1)
    assert_same(load(source, components=files).generate([SPEC]), shared(reference).generate([SPEC]))


def test_the_library_takes_the_key_and_lists_it(wan):
    source, files, reference = wan
    request, clips = {"width": 32, "height": 16, "num_frames": 5, "steps": 2, "seed": 1}, []
    for folder, components in ((reference, {}), (source, files)):
        with Pipeline(folder, components=components, progress_bar=False) as pipeline:
            clips.append(np.asarray(pipeline.generate("a red circle", **request).frames).astype(int))
    assert pipeline.info["components"]["transformer"] == "transformer.gguf"
    assert np.abs(clips[0] - clips[1]).max() <= 1


def test_check_compares_with_the_stock_pipeline_on_the_same_files(wan):
    source, files, _ = wan
    options = dict.fromkeys(STAGES, LoadOptions(threads=1, components=files))
    family = find_family(Checkpoint.open(str(source)))
    spec = request_for(family, default_request(family), "cpu", RequestOverrides("32x32", 5))
    result = check_case(ModelCase("wan", family, options, spec))
    assert (result.status, result.failures, result.warnings) == ("ok", [], [])
    assert "pixels" in [error.output for error in result.errors]
    assert (
        "--random-weights"
        in check_case(ModelCase("wan", family, options, spec), random_weights=True).failures[0]
    )


def test_the_memory_estimate_counts_the_files(wan):
    source, files, reference = wan
    ours, whole = (find_family(Checkpoint.open(str(folder))) for folder in (source, reference))
    for stage in ("text_encoder", "denoiser"):
        quantised = ours.memory(stage, LoadOptions(components=files)).weights
        assert whole.memory(stage, LoadOptions()).weights / 8 < quantised
        assert quantised < whole.memory(stage, LoadOptions()).weights / 2


@pytest.mark.parametrize(
    ("save", "form", "denoiser"),
    [
        (save_flux, "dev", "transformer"),
        (save_flux, "klein", "transformer"),
        (save_ltx, "0.9.1", "transformer"),
        (save_ltx2, "2.3", "transformer"),
        (save_sd, "sdxl", "unet"),
        (save_generic, "qwen-image", "transformer"),
        (save_generic, "z-image", "transformer"),
        (save_generic, "pixart", "transformer"),
    ],
)
def test_every_family_runs_on_quantised_files(saved, tmp_path, save, form, denoiser):
    forms = {denoiser: "Q8_0", "text_encoder": "weight_scale", "vae": "bfloat16"}
    files, reference = replacements(saved(save, form), tmp_path, forms)
    want = load(reference)
    spec = want.denoiser.card.default_spec()
    spec = replace(spec, prompt="a red circle", width=32, height=32, steps=2, step_dump=True)
    spec = replace(spec, num_frames=min(spec.num_frames, 5))
    source = without_weights(saved(save, form), tmp_path / "source", *forms)
    assert_same(load(source, components=files).generate([spec]), want.generate([spec]))
