"""A shallow Wan checkpoint with random weights, which take as long to run as trained ones."""

from pathlib import Path
from typing import Any

import diffusers

from models.check import released_wan
from models.check.random_weights import add_weights

PROMPT = "a small red circle that is slowly moving to the left of a big blue square on the background"
NEGATIVE = "a gray triangle"
# Three stages of similar cost on a CPU, like a few-step model on a GPU.
SLIM_REQUEST: dict[str, Any] = {
    "prompt": PROMPT,
    "negative_prompt": NEGATIVE,
    "width": 128,
    "height": 128,
    "num_frames": 17,
    "steps": 4,
    "guidance_scale": 5.0,
}


def save_wan_slim(folder: Path) -> Path:
    """Wan2.1-1.3B's widths, with one layer of UMT5-XXL, two of the denoiser and a narrower VAE."""
    files = released_wan.config_files()
    files["text_encoder/config.json"] |= {"num_layers": 1, "vocab_size": 32}
    files["transformer/config.json"]["num_layers"] = 2
    files["vae/config.json"]["base_dim"] = 32
    files["model_index.json"]["_diffusers_version"] = diffusers.__version__  # SGLang requires it
    released_wan.write_configs(files, folder / "wan-slim")
    return add_weights(folder / "wan-slim", "fp32")
