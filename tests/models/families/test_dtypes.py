"""`vae_dtype`, and stages whose dtypes differ, as they do when one of them runs on the CPU."""

import copy

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan

from models.engines.denoise import DenoiseEngine
from models.engines.text import TextEngine
from models.engines.vae import VaeEngine
from models.errors import SetupError
from models.families.wan.vae_speed import speed_up
from models.loading.options import LoadOptions
from tests.models.families.image_parity import open_family, request
from tests.models.parity import load, picture, relative_error, shared
from tests.tiny.cogvideox import save_cogvideox
from tests.tiny.flux import save_flux
from tests.tiny.generic import save_generic
from tests.tiny.ltx import save_ltx
from tests.tiny.ltx2 import save_ltx2
from tests.tiny.sd import save_sd
from tests.tiny.wan import save_wan

CLIP = {"task": "i2v", "num_frames": 5, "fps": 8, "width": 32, "height": 32}
FORMS = {
    "2.1-i2v": (save_wan, CLIP),
    "2.2-ti2v": (save_wan, CLIP),
    "0.9.5": (save_ltx, CLIP),
    "2.3": (save_ltx2, CLIP | {"audio": True}),
    "1.5-i2v": (save_cogvideox, CLIP | {"height": 16}),
    "dev": (save_flux, {}),
    "klein-base": (save_flux, {}),
    "sdxl": (save_sd, {}),
    "sd3": (save_generic, {}),
    "qwen-image": (save_generic, {"true_cfg_scale": 2.0}),
    "z-image": (save_generic, {}),
    "flux2": (save_generic, {}),
}


@pytest.fixture(scope="module")
def folder(saved):
    savers = {form: save for form, (save, _) in FORMS.items()} | {"pixart": save_generic}
    return lambda form: saved(savers[form], form)


def small(**fields):
    usual = {"width": 32, "height": 16, "steps": 2, "guidance_scale": 2.0, "negative_prompt": "blue"}
    return request(**usual | fields)


def assert_near(frames, exact):
    """A wrong scale or a NaN would be off by tens of levels."""
    assert 0 < np.abs(frames.astype(int) - exact).mean() < 4


@pytest.mark.parametrize("form", FORMS)
def test_each_stage_casts_what_it_receives(folder, form):
    family, spec = open_family(folder(form)), small(**FORMS[form][1])
    pictures = [picture()] if spec.task == "i2v" else []
    pipeline = copy.copy(shared(folder(form)))
    exact, full = pipeline.generate([spec], pictures), (pipeline.text, pipeline.denoiser, pipeline.vae)
    assert exact.trace.effective["vae_dtype"] == "fp32"

    half = LoadOptions(threads=1, dtype="bf16")
    pipeline.denoiser = DenoiseEngine(family, half)
    assert_near(pipeline.generate([spec], pictures).frames, exact.frames)

    pipeline.text, pipeline.denoiser = TextEngine(family, half), full[1]
    pipeline.vae = VaeEngine(family, LoadOptions(threads=1, vae_dtype="bf16"))
    output = pipeline.generate([spec], pictures)
    assert_near(output.frames, exact.frames)
    assert output.trace.effective["vae_dtype"] == "bf16"
    assert pipeline.vae.loader.modules["vae"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("form", "options", "want"),
    [
        ("2.2-ti2v", {"dtype": "bf16"}, torch.float32),
        ("sdxl", {"dtype": "fp16"}, torch.float32),
        ("sdxl", {"dtype": "fp16", "vae_dtype": "fp16"}, torch.float16),
        ("dev", {"dtype": "bf16"}, torch.bfloat16),
    ],
)
def test_auto_is_the_reference_pipelines_choice(folder, form, options, want):
    assert VaeEngine(open_family(folder(form)), LoadOptions(threads=1, **options)).loader.modules[
        "vae"
    ].dtype == (want)


@pytest.mark.parametrize(("dtype", "vae_dtype"), [("fp32", "bf16"), ("bf16", "fp32")])
def test_a_whole_pipeline_decodes_in_vae_dtype(folder, dtype, vae_dtype):
    pipeline = load(folder("pixart"), dtype=dtype, vae_dtype=vae_dtype)
    output, modules = pipeline.generate([small()]), pipeline.denoiser.loader.modules
    assert_near(output.frames, shared(folder("pixart")).generate([small()]).frames)
    assert output.trace.effective["vae_dtype"] == vae_dtype
    assert modules["vae"].dtype != modules["transformer"].dtype


def test_vae_dtype_is_refused_where_there_is_no_vae(tmp_path):
    (tmp_path / "model_index.json").write_text('{"_class_name": "IFPipeline"}')
    with pytest.raises(SetupError, match="has no vae"):
        DenoiseEngine(open_family(tmp_path), LoadOptions(threads=1, vae_dtype="bf16"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_wans_vae_savings_are_as_accurate_as_stock_in_half_precision(folder, dtype):
    def vae(dtype):
        return AutoencoderKLWan.from_pretrained(folder("2.1-i2v"), subfolder="vae", dtype=dtype)

    latents, ours = torch.randn(1, 4, 2, 4, 4, generator=torch.Generator().manual_seed(0)), vae(dtype)
    speed_up(ours)
    with torch.no_grad():
        exact = vae(torch.float32).decode(latents).sample
        error, stock = (relative_error(m.decode(latents.to(dtype)).sample, exact) for m in (ours, vae(dtype)))
        norm = ours.decoder.norm_out
        extremes = torch.tensor([0.0, 6e4], dtype=dtype).expand(1, len(norm.gamma), 1, 1, 2)
        assert torch.allclose(norm(extremes).float(), torch.tensor([0.0, 1.0]), atol=0.01)
    assert error < 1.5 * stock
