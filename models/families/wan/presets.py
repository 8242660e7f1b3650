"""The default settings that Wan's authors recommend for each released model. It does not import torch."""

from collections.abc import Mapping
from typing import Any

from models.families.wan.forms import Form
from models.spec.scheduler_names import FLOW_LCM

# `sample_neg_prompt` in Wan-Video/Wan2.1 and Wan2.2 (Apache-2.0). Its commas are full-width, as there.
NEGATIVE_PROMPT = "\uff0c".join(
    (
        *("色调艳丽", "过曝", "静态", "细节模糊不清", "字幕", "风格", "作品", "画作", "画面", "静止"),
        *("整体发灰", "最差质量", "低质量", "JPEG压缩残留", "丑陋的", "残缺的", "多余的手指"),
        *("画得不好的手部", "画得不好的脸部", "畸形的", "毁容的", "形态畸形的肢体", "手指融合"),
        *("静止不动的画面", "杂乱的背景", "三条腿", "背景人很多", "倒着走"),
    )
)
CAMERA_SHAKE = "镜头晃动\uff0c"  # Wan 2.1 I2V puts this first
CAMERA_CUT = "镜头切换\uff0c"  # and FLF2V puts this before that
DMD_TIMESTEPS = (1000.0, 757.0, 522.0)  # FastVideo's `dmd_denoising_steps`
# The A14B and VACE checkpoints in diffusers format have this shift, which is not their authors'.
# We replace only this value, because any other was chosen on purpose.
CONVERTED_SHIFT = 3.0


def recommended(form: Form, two_experts: bool, dit: Mapping[str, Any], shift: float | None) -> dict[str, Any]:
    """The defaults of the model that these config values identify. `shift` is the scheduler config's."""
    hd = {"width": 1280, "height": 720}
    values: dict[str, Any] = {"width": 832, "height": 480, "num_frames": 81, "fps": 16, "steps": 50}
    values |= {"guidance_scale": 5.0, "negative_prompt": NEGATIVE_PROMPT}
    if shift is not None:
        values["flow_shift"] = shift
    if form == "ti2v":
        return values | {"width": 1280, "height": 704, "num_frames": 121, "fps": 24}
    if two_experts:
        from_text = form in ("t2v", "vace")
        if shift == CONVERTED_SHIFT:
            values["flow_shift"] = 12.0 if from_text else 5.0
        if from_text:
            return values | hd | {"steps": 40, "guidance_scale": 4.0, "guidance_scale_2": 3.0}
        return values | {"steps": 40, "guidance_scale": 3.5}
    if form == "vace" and shift == CONVERTED_SHIFT:
        values["flow_shift"] = 16.0
    if form == "flf2v":
        return values | hd | {"negative_prompt": CAMERA_CUT + CAMERA_SHAKE + NEGATIVE_PROMPT}
    if form == "i2v":
        values |= {"steps": 40, "negative_prompt": CAMERA_SHAKE + NEGATIVE_PROMPT}
    # The 14B checkpoints for 720p differ from those for 480p in their shift.
    return values | hd if dit["num_layers"] >= 40 and (shift or 0) >= 5 else values


def distilled_from(parent: Mapping[str, Any], form: Form) -> dict[str, Any]:
    """FastWan's defaults: three DMD steps, no guidance, and a smaller clip for 480p text-to-video."""
    values = {name: parent[name] for name in ("width", "height", "num_frames", "fps")}
    if form == "t2v" and parent["height"] == 480:
        values |= {"height": 448, "num_frames": 61}
    return values | {"steps": 3, "timesteps": DMD_TIMESTEPS, "scheduler": FLOW_LCM, "guidance_scale": 1.0}
