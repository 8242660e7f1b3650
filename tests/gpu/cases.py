"""A tiny checkpoint and a request for every family, and how the stock pipeline runs the same request."""

import inspect
from dataclasses import dataclass, field
from unittest import mock

import diffusers
import numpy as np
import torch

from models.spec import Spec
from tests.models.families.magi2.on_ranks import GUIDANCE
from tests.models.parity import picture, run_stock
from tests.tiny.cogvideox import save_cogvideox
from tests.tiny.flux import save_flux
from tests.tiny.generic import save_generic
from tests.tiny.ltx import save_ltx
from tests.tiny.ltx2 import save_ltx2
from tests.tiny.magi2 import save_magi2
from tests.tiny.sd import save_sd
from tests.tiny.wan import save_wan


@dataclass
class Case:
    save: object
    form: str
    fields: dict
    stock: str | None = "DiffusionPipeline"
    stock_arguments: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)  # the family's own, which the stock pipeline takes too

    @property
    def spec(self):
        usual = {"width": 32, "height": 32, "num_frames": 1, "fps": 12.5, "steps": 2, "noise_seed": 7}
        return Spec("a red circle moving left", step_dump=True, **usual | self.fields)

    @property
    def pictures(self):
        return [picture()] if self.spec.task == "i2v" else []


GUIDED = {"guidance_scale": 4.0, "negative_prompt": "blue square"}
TRUE_CFG = {"true_cfg_scale": 3.0, "negative_prompt": "blue square"}
CLIP = GUIDED | {"num_frames": 5}
I2V = CLIP | {"task": "i2v"}
CASES = {
    "wan": Case(save_wan, "2.1-t2v", CLIP),
    "wan-i2v": Case(save_wan, "2.1-i2v", I2V),
    "wan-two-experts": Case(save_wan, "2.2-t2v-a14b", CLIP | {"guidance_scale_2": 2.5, "steps": 4}),
    "wan-ti2v": Case(save_wan, "2.2-ti2v", I2V | {"width": 64}, "WanImageToVideoPipeline"),
    "ltx": Case(save_ltx, "0.9.0", I2V | {"width": 96, "num_frames": 9}, "LTXImageToVideoPipeline"),
    "ltx2": Case(
        save_ltx2,
        "2.0",
        CLIP | {"width": 96, "audio": True, "audio_guidance_scale": 7.0},
        options={"max_sequence_length": 32},
    ),
    "cogvideox": Case(save_cogvideox, "5b-i2v", I2V | {"width": 48, "height": 16, "num_frames": 9}),
    "magi2": Case(
        lambda _, folder: save_magi2(folder),
        "",
        {"task": "i2v", "width": 64, "num_frames": 13, "negative_prompt": "", "audio": True, **GUIDANCE},
        stock=None,
    ),
    "flux": Case(save_flux, "dev", TRUE_CFG | {"guidance_scale": 3.5}),
    "flux2-klein": Case(save_flux, "klein-base", {"guidance_scale": 4.0}),
    "sd": Case(save_sd, "sd1", GUIDED),
    "sdxl": Case(save_sd, "sdxl", GUIDED),
    "generic-sd3": Case(save_generic, "sd3", GUIDED),
    "generic-qwen-image": Case(save_generic, "qwen-image", TRUE_CFG),
    "generic-z-image": Case(save_generic, "z-image", GUIDED),
    "generic-flux2": Case(save_generic, "flux2", {"guidance_scale": 2.5}),
    "generic-whole": Case(
        save_generic, "sana", GUIDED | {"width": 64}, stock_arguments={"use_resolution_binning": False}
    ),
}
_FIELDS = (*GUIDED, "true_cfg_scale", "guidance_scale_2", "audio_guidance_scale", "num_frames")


def stock_result(case, folder, device, dtype):
    """The last latents, and the frames in levels of 255."""
    pipeline = getattr(diffusers, case.stock).from_pretrained(folder, dtype=dtype).to(device)
    spec, known = case.spec, inspect.signature(pipeline.__call__).parameters
    offered = {name: getattr(spec, name) for name in _FIELDS} | {"frame_rate": spec.fps}
    offered["image"] = case.pictures[0] if case.pictures else None
    if denoiser := getattr(pipeline, "transformer", None):
        offered["max_sequence_length"] = denoiser.config.get("max_text_seq_length")
    arguments = {name: value for name, value in offered.items() if name in known and value is not None}
    randn = torch.randn

    def in_float32(*args, dtype=None, **kwargs):  # as we draw it; in bf16 a seed gives other numbers
        return randn(*args, dtype=torch.float32, **kwargs).to(dtype or torch.float32)

    with mock.patch.object(torch, "randn", in_float32):
        steps, output = run_stock(pipeline, spec, **arguments | case.options | case.stock_arguments)
    frames = output[0][:, None] if output[0].ndim == 4 else output[0]
    return steps[-1].cpu(), np.round(frames * 255)
