"""A default request is the one that the model's authors recommend."""

import hashlib
import json

import pytest
from diffusers.pipelines.hunyuan_video1_5.image_processor import HunyuanVideo15ImageProcessor
from diffusers.pipelines.ltx2.utils import DEFAULT_NEGATIVE_PROMPT

from models.errors import SetupError
from models.families.wan.presets import NEGATIVE_PROMPT
from tests.models.families.image_parity import open_family
from tests.released import released

INDEX, SCHEDULER = "model_index.json", "scheduler/scheduler_config.json"
TRANSFORMER, VAE = "transformer/config.json", "vae/config.json"
A14B, SD35 = "Wan2.2-T2V-A14B-Diffusers", "stable-diffusion-3.5-large"
I2V_A14B = {INDEX: {"boundary_ratio": 0.9}, TRANSFORMER: {"in_channels": 36}}
FASTWAN = {INDEX: {"_class_name": "WanDMDPipeline"}}
Z_IMAGE = {INDEX: {"_class_name": "ZImagePipeline"}}


def variant(name, parent, changes=None, rename="model"):
    """A released model's config files with some keys changed, in a folder whose name tells nothing."""
    (parent / rename).parent.mkdir(parents=True, exist_ok=True)
    folder = released(name, parent).rename(parent / rename)
    for file, keys in (changes or {}).items():
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | keys))
    return folder


def defaults(folder, *names, **options):
    values = open_family(folder, **options).card.defaults
    return tuple(values.get(name) for name in names)


@pytest.mark.parametrize(
    ("name", "changes", "want"),
    [
        ("Wan2.1-T2V-1.3B-Diffusers", {}, (50, 5, 3)),
        ("Wan2.1-T2V-14B-Diffusers", {}, (50, 5, 3)),
        ("Wan2.1-I2V-14B-480P-Diffusers", {}, (40, 5, 3)),
        ("Wan2.2-TI2V-5B-Diffusers", {}, (50, 5, 5)),
        (A14B, {}, (40, 4, 12)),
        (A14B, I2V_A14B, (40, 3.5, 5)),
        (A14B, {SCHEDULER: {"flow_shift": 7.0}}, (40, 4, 7)),
    ],
)
def test_wan(tmp_path, name, changes, want):
    folder = variant(name, tmp_path, changes)
    assert defaults(folder, "steps", "guidance_scale", "flow_shift") == want
    negative = defaults(folder, "negative_prompt")[0]
    assert negative == ("镜头晃动\uff0c" if "2.1-I2V" in name else "") + NEGATIVE_PROMPT


def test_wans_negative_prompt_is_the_authors_to_the_byte():
    assert hashlib.sha256(NEGATIVE_PROMPT.encode()).hexdigest()[:16] == "ce96e0324e4b54ce"


@pytest.mark.parametrize(
    ("name", "size"),
    [("Wan2.1-T2V-1.3B-Diffusers", (832, 448, 61)), ("Wan2.2-TI2V-5B-Diffusers", (1280, 704, 121))],
)
def test_fastwan(tmp_path, name, size):
    folder, names = (
        variant(name, tmp_path, FASTWAN),
        ("steps", "timesteps", "guidance_scale", "negative_prompt"),
    )
    assert open_family(folder).card.family == "wan"
    assert defaults(folder, *names) == (3, (1000, 757, 522), 1, None)
    assert defaults(folder, "width", "height", "num_frames") == size
    assert defaults(folder, *names, distilled=False) == (50, None, 5, NEGATIVE_PROMPT)


@pytest.mark.parametrize(
    ("changes", "name", "options", "want"),
    [
        ({}, "model", {}, (28, 3.5)),
        ({TRANSFORMER: {"dual_attention_layers": [0, 1]}}, "model", {}, (40, 4.5)),
        ({TRANSFORMER: {"qk_norm": None}}, "model", {}, (28, 7)),
        ({}, f"{SD35}-turbo", {}, (4, 0)),
        ({}, f"models--stabilityai--{SD35}-turbo/snapshots/ec07796f", {}, (4, 0)),
        ({}, "models--turbo--plain/snapshots/ec07796f", {}, (28, 3.5)),
        ({}, "model", {"turbo": True}, (4, 0)),
        (Z_IMAGE, "model", {}, (8, 0)),
        (Z_IMAGE, "model", {"turbo": False}, (50, 5)),
        (Z_IMAGE | {SCHEDULER: {"shift": 6.0}}, "model", {}, (50, 5)),
    ],
)
def test_sd3_and_z_image(tmp_path, changes, name, options, want):
    assert defaults(variant(SD35, tmp_path, changes, name), "steps", "guidance_scale", **options) == want


def test_qwen_image_is_guided_and_has_no_turbo_form(tmp_path):
    folder = variant(SD35, tmp_path, {INDEX: {"_class_name": "QwenImagePipeline"}})
    assert defaults(folder, "negative_prompt", "true_cfg_scale", "width") == (" ", 4, 1328)
    with pytest.raises(SetupError, match="has no turbo"):
        open_family(folder, turbo=True)


@pytest.mark.parametrize(("target", "size"), [(640, (480, 848)), (960, (720, 1280))])
def test_hunyuan_video_15_has_its_pipelines_size(tmp_path, target, size):
    changes = {
        INDEX: {"_class_name": "HunyuanVideo15Pipeline"},
        TRANSFORMER: {"target_size": target, "patch_size": 1, "pos_embed_max_size": None},
        VAE: {"spatial_compression_ratio": 16, "temporal_compression_ratio": 4},
    }
    assert defaults(variant(SD35, tmp_path, changes), "height", "width", "fps") == (*size, 24)
    assert HunyuanVideo15ImageProcessor().calculate_default_height_width(9, 16, target) == size


def test_ltx_095_is_told_by_its_vae(tmp_path):
    folder = variant("LTX-Video-0.9.5", tmp_path, {INDEX: {"_class_name": "LTXPipeline"}})
    family = open_family(folder)
    assert family.conditioned and not open_family(folder, condition_pipeline=False).conditioned
    assert (family.options["decode_timestep"], family.options["decode_noise_scale"]) == (0.05, 0.025)
    assert not open_family(released("LTX-Video", tmp_path)).conditioned


def test_ltx_negative_prompts(tmp_path):
    assert defaults(released("LTX-2", tmp_path), "negative_prompt") == (DEFAULT_NEGATIVE_PROMPT,)
    assert defaults(released("LTX-Video", tmp_path), "negative_prompt")[0].startswith("worst quality")
    cached = "models--Lightricks--LTX-Video-0.9.7-distilled/snapshots/057509ed"
    distilled = variant("LTX-Video-0.9.7-distilled", tmp_path, rename=cached)
    assert defaults(distilled, "steps", "negative_prompt") == (8, None)
