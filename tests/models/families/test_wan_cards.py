"""Wan's card at the released dimensions. Wan 2.1's VAE config has no scale factors."""

import json

import pytest

from models.families import find_family
from models.loading.checkpoint import Checkpoint

LARGE, I2V = {"num_attention_heads": 40, "num_layers": 40}, {"in_channels": 36}
VAE_5B = {"z_dim": 48, "scale_factor_spatial": 16, "scale_factor_temporal": 4}
# The index, transformer and VAE; then the tasks, the size's step, default width and steps, and most ranks.
FORMS = {
    "1.3B": ({}, {}, {}, (("t2v", "v2v"), 16, 832, 50, 12)),
    "I2V-14B": ({}, LARGE | I2V | {"image_dim": 1280}, {}, (("i2v",), 16, 832, 40, 40)),
    "T2V-A14B": ({"boundary_ratio": 0.875}, LARGE, {}, (("t2v", "v2v"), 16, 1280, 40, 40)),
    "I2V-A14B": ({"boundary_ratio": 0.9}, LARGE | I2V, {}, (("i2v", "flf2v"), 16, 832, 40, 40)),
    "TI2V-5B": (
        {"expand_timesteps": True},
        {"num_attention_heads": 24, "in_channels": 48},
        VAE_5B,
        (("t2v", "i2v", "v2v"), 32, 1280, 50, 24),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_card(tmp_path, form):
    index, transformer, vae, want = FORMS[form]
    small = {"num_attention_heads": 12, "num_layers": 30, "in_channels": 16, "patch_size": [1, 2, 2]}
    scheduler = {"_class_name": "UniPCMultistepScheduler", "use_flow_sigmas": True, "flow_shift": 3.0}
    files = {
        "model_index.json": {"_class_name": "WanPipeline"} | index,
        "transformer/config.json": {"_class_name": "WanTransformer3DModel"} | small | transformer,
        "vae/config.json": {"z_dim": 16} | vae,
        "scheduler/scheduler_config.json": scheduler,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    card = find_family(Checkpoint(str(tmp_path))).card
    usual = card.defaults
    assert (
        card.tasks,
        card.grid.width.step,
        usual["width"],
        usual["steps"],
        card.sequence_degrees[-1],
    ) == want
