"""The fitting options reach every family, and a LoRA reaches text encoders too."""

from dataclasses import replace

import diffusers
import numpy as np
import pytest

from models.loading.options import Lora
from models.spec import Spec
from tests.models.parity import assert_matches, load, relative_error, run_stock, shared
from tests.tiny.cogvideox import save_cogvideox
from tests.tiny.flux import save_flux
from tests.tiny.generic import save_generic
from tests.tiny.lora import save_lora
from tests.tiny.ltx import save_ltx
from tests.tiny.ltx2 import save_ltx2
from tests.tiny.sd import save_sd

DENOISER, CLIP = ["to_q", "to_k", "to_v"], ["q_proj", "v_proj"]
FAMILIES = {
    "sdxl": (save_sd, "sdxl", {"unet": DENOISER, "text_encoder": CLIP, "text_encoder_2": CLIP}),
    "flux": (save_flux, "dev", {"transformer": DENOISER, "text_encoder": CLIP}),
    "klein": (save_flux, "klein-base", {"transformer": DENOISER}),
    "ltx": (save_ltx, "0.9.0", {"transformer": DENOISER}),
    "ltx2": (save_ltx2, "2.0", {"transformer": DENOISER}),
    "cogvideox": (save_cogvideox, "2b", {"transformer": DENOISER}),
    "generic": (save_generic, "sd3", {"transformer": DENOISER, "text_encoder": CLIP}),
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", FAMILIES)
def test_lora_quant_and_offload(name, saved, tmp_path, request):
    save, form, layers = FAMILIES[name]
    folder = saved(save, form)
    loras = {"style": Lora(str(save_lora(folder, tmp_path / "lora", 0, **layers)))}
    pipeline = load(folder, loras=loras)
    small = {"width": 32, "height": 32, "num_frames": 1, "steps": 2, "step_dump": True}
    plain = Spec("a red circle", **{**pipeline.text.card.defaults, **small})
    styled = replace(plain, lora={"style": 0.6})

    stock = diffusers.DiffusionPipeline.from_pretrained(folder)
    stock.load_lora_weights(loras["style"].source, adapter_name="style")
    stock.set_adapters("style", 0.6)
    video = len(pipeline.text.card.grid.num_frames.values) > 1
    arguments = {"guidance_scale": plain.guidance_scale} | ({"num_frames": 1} if video else {})
    if plain.negative_prompt:
        arguments |= {"negative_prompt": plain.negative_prompt}
    if name == "cogvideox":
        arguments |= {"max_sequence_length": stock.transformer.config.max_text_seq_length}
    if name == "ltx2":
        arguments |= {"audio_guidance_scale": plain.audio_guidance_scale}
    steps, want = run_stock(
        stock, styled, **arguments, **({"frame_rate": plain.fps} if "ltx" in name else {})
    )
    adapted = pipeline.generate([styled])
    assert_matches(adapted, steps, want.frames if video else want.images[:, None])

    after, never = pipeline.generate([plain]), shared(folder).generate([plain])
    assert np.array_equal(after.frames, never.frames)
    assert relative_error(adapted.steps[-1], never.steps[-1]) > 1e-3

    request.getfixturevalue("gpu")
    options = {"loras": loras, "device": "cuda"}
    whole = load(folder, **options).generate([styled])
    layered = load(folder, offload="sequential", **options).generate([styled])
    assert layered.trace.effective["offload_bytes_per_step"] > 0
    assert relative_error(layered.steps[-1], whole.steps[-1]) == 0
    packed = load(folder, quant="int8", offload="sequential", **options).generate([styled])
    assert 1e-6 < relative_error(packed.steps[-1], whole.steps[-1]) < 0.1
