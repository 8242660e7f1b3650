"""The image families' cards, read from the released models' config values."""

import json
import subprocess
import sys

import pytest

from tests.models.families.image_parity import open_family
from tests.models.families.test_video_cards import ROOT, released

# The family; the size, steps and guidance; the grid's step; the most CFG and sequence ranks.
CARDS = {
    "FLUX.1-dev": ("flux", (1024, 28, 3.5), 16, (2, 24)),
    "FLUX.1-schnell": ("flux", (1024, 4, 0), 16, (2, 24)),
    "FLUX.2-klein-4B": ("flux2", (1024, 4, 1), 16, (1, 24)),
    "FLUX.2-klein-9B": ("flux2", (1024, 4, 1), 16, (1, 32)),
    "stable-diffusion-v1-4": ("sd", (512, 50, 7.5), 8, (2, 1)),
    "sdxl-turbo": ("sd", (512, 2, 0), 8, (2, 1)),
    "stable-diffusion-3.5-large": ("generic", (1024, 28, 3.5), 16, (1, 1)),
}


@pytest.mark.parametrize("name", CARDS)
def test_card(name, tmp_path):
    card = released(name, tmp_path, "image").card
    preset = tuple(card.defaults[field] for field in ("width", "steps", "guidance_scale"))
    ranks = max(card.cfg_degrees), max(card.sequence_degrees)
    assert (card.family, preset, card.grid.width.step, ranks) == CARDS[name]
    card.grid.check(card.defaults["width"], card.defaults["height"], card.defaults["num_frames"])


@pytest.mark.parametrize(("sample_size", "steps"), [(64, 2), (128, 50)])
def test_turbo_is_told_by_its_files_and_not_by_its_scheduler_alone(tmp_path, sample_size, steps):
    released("sdxl-turbo", tmp_path, "image")
    folder = (tmp_path / "sdxl-turbo").rename(tmp_path / "model")
    unet = folder / "unet/config.json"
    unet.write_text(json.dumps(json.loads(unet.read_text()) | {"sample_size": sample_size}))
    assert open_family(folder).card.defaults["steps"] == steps


def test_reading_the_cards_loads_no_torch(tmp_path):
    folders = [released(name, tmp_path, "image").checkpoint.source for name in CARDS]
    code = (
        "import sys; from models.loading.checkpoint import Checkpoint;"
        "from models.families import find_family;"
        "[find_family(Checkpoint.open(folder)) for folder in sys.argv[1:]]; print('torch' in sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", code, *folders], capture_output=True, text=True, cwd=ROOT)
    assert run.stdout.strip() == "False", run.stderr
