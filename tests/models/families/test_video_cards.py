"""The cards of LTX-Video, LTX-2 and CogVideoX, read from the released models' config values."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from models.errors import Refused
from models.families import find_family
from models.loading.checkpoint import Checkpoint

ROOT = Path(__file__).parents[3]
BOTH = "t2v", "i2v"
LTX, LTX2, REDRAWS = (*BOTH, "keyframes", "v2v", "extend"), (*BOTH, "keyframes", "extend"), ("t2v", "v2v")
# Tasks; width, height, frames, fps, steps, guidance; the grid's steps in pixels and frames; the most ranks.
CARDS = {
    "LTX-Video": (BOTH, (704, 480, 161, 25, 50, 3), (32, 8), 32),
    "LTX-Video-0.9.5": (LTX, (704, 480, 161, 25, 50, 3), (32, 8), 32),
    "LTX-Video-0.9.7-distilled": (LTX, (704, 480, 161, 25, 8, 1), (32, 8), 32),
    "LTX-2": (LTX2, (768, 512, 121, 24, 30, 3), (32, 8), 32),
    "LTX-2.3": (LTX2, (768, 512, 121, 24, 30, 3), (32, 8), 32),
    "LTX-2.5-Diffusers": (LTX2, (768, 512, 121, 24, 8, 1), (32, 8), 32),
    "CogVideoX-2b": (REDRAWS, (720, 480, 49, 8, 50, 6), (16, 4), 30),
    "CogVideoX-5b": (REDRAWS, (720, 480, 49, 8, 50, 6), (16, 4), 48),
    "CogVideoX-5b-I2V": (("i2v",), (720, 480, 49, 8, 50, 6), (16, 4), 48),
    "CogVideoX1.5-5B": (REDRAWS, (1360, 768, 81, 16, 50, 6), (16, 4), 48),
    "CogVideoX1.5-5B-I2V": (("i2v",), (1360, 768, 81, 16, 50, 6), (16, 4), 48),
}


def released(name, parent, kind="video"):
    """The family of a folder that holds the model's config files and no weights."""
    parts = json.loads((ROOT / "tests/data/configs" / kind / f"{name}.json").read_text())
    del parts["credit"]
    special = {"model_index": "model_index.json", "scheduler": "scheduler/scheduler_config.json"}
    for part, config in parts.items():
        path = parent / name / special.get(part, f"{part}/config.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(config))
    return find_family(Checkpoint.open(str(parent / name)))


@pytest.mark.parametrize("name", CARDS)
def test_card(name, tmp_path):
    card = released(name, tmp_path).card
    fields = "width", "height", "num_frames", "fps", "steps", "guidance_scale"
    defaults = tuple(card.defaults[field] for field in fields)
    steps = card.grid.width.step, card.grid.num_frames.step
    assert (card.tasks, defaults, steps, card.sequence_degrees[-1]) == CARDS[name]
    assert card.dtype == ("fp16" if name == "CogVideoX-2b" else "bf16")


@pytest.mark.parametrize(
    ("name", "rate", "blocks", "crf"),
    [("LTX-2", 24000, None, 33), ("LTX-2.3", 48000, [28], 33), ("LTX-2.5-Diffusers", 48000, [28], 18)],
)
def test_ltx2_versions(name, rate, blocks, crf, tmp_path):
    family = released(name, tmp_path)
    assert family.card.sample_rate == rate
    assert (family.options.get("spatio_temporal_guidance_blocks"), family.options["image_crf"]) == (
        blocks,
        crf,
    )


@pytest.mark.parametrize("name", ["LTX-Video", "LTX-Video-0.9.5", "LTX-2.3", "CogVideoX-5b"])
def test_flow_shift_is_not_offered_where_it_would_be_inert(name, tmp_path):
    assert "flow_shift" not in released(name, tmp_path).card.settings


@pytest.mark.parametrize(("name", "largest"), [("CogVideoX-5b-I2V", 720), ("CogVideoX1.5-5B", 2400)])
def test_sizes_beyond_the_position_table_are_refused(name, largest, tmp_path):
    with pytest.raises(Refused, match=f"nearest valid: {largest}$"):
        released(name, tmp_path).card.grid.check(largest + 16, 480, 49)


def test_the_cards_need_no_torch():
    code = "import sys, models.families.ltx2, models.families.cogvideox; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0
