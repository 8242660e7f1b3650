"""Cuts a clip's latents into the overlapping windows that TurboVAE decodes, and validates its config.

The window sizes affect the decoded pixels, so they must be the checkpoint's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from models.errors import SetupError
from models.families.magi2.config import TEMPORAL_COMPRESSION, VIDEO_CONFIG

RELEASED_CHUNK_SIZES = {"first_chunk_size": 7, "step_size": 7}


@dataclass(frozen=True)
class Window:
    # Indices of its chunk of latent frames, plus one frame of context on each side where there is one.
    latents: list[int]
    frames: slice  # the decoded frames to keep; the others are context or padding
    first: bool


def windows(length: int, config: Mapping[str, Any]) -> list[Window]:
    """The windows for `length` latent frames. The last frame is repeated to fill the last chunk."""
    ends = [config["first_chunk_size"]]
    while ends[-1] < length:
        ends.append(ends[-1] + config["step_size"])
    cut = []
    for start, end in zip([0, *ends], ends, strict=False):
        latents = [min(t, length - 1) for t in range(max(start - 1, 0), min(end + 1, ends[-1]))]
        count = TEMPORAL_COMPRESSION * (min(end, length) - start)
        frames = (
            slice(TEMPORAL_COMPRESSION, TEMPORAL_COMPRESSION + count)
            if start
            else slice(0, count - TEMPORAL_COMPRESSION + 1)
        )
        cut.append(Window(latents, frames, not start))
    return cut


def check_video_config(config: Mapping[str, Any]) -> None:
    needed = {
        "patch_size": 2,
        "use_unpatchify": True,
        "decoder_causal": False,
        "temporal_compression_ratio": TEMPORAL_COMPRESSION,
    }
    faults = [f"{key} must be {value}" for key, value in needed.items() if config.get(key) != value]
    if any(config.get("decoder_is_dw_conv") or ()):
        faults.append("decoder_is_dw_conv must be all false")
    for key in RELEASED_CHUNK_SIZES:
        if type(config.get(key)) is not int or config[key] < 1:
            faults.append(f"{key} must be a positive integer")
    lists = ("block_out_channels", "layers_per_block", "spatio_temporal_scaling", "spatio_only")
    faults += [f"decoder_{key} is missing" for key in lists if f"decoder_{key}" not in config]
    if faults:
        raise SetupError(f"{VIDEO_CONFIG}: {'; '.join(faults)}")
