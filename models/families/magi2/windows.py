"""The video decoder's settings, and the windows that it cuts a clip into. They change the result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from models.errors import SetupError
from models.families.magi2.config import TIME, VIDEO_CONFIG

RELEASED_CORES = {"first_chunk_size": 7, "step_size": 7}


@dataclass(frozen=True)
class Window:
    latents: list[int]  # its core, and a neighbour on each side that has one
    frames: slice  # those of the decoded frames that belong to the clip
    first: bool


def windows(length: int, config: Mapping[str, Any]) -> list[Window]:
    """For `length` latent frames. The last is repeated to fill the last core."""
    ends = [config["first_chunk_size"]]
    while ends[-1] < length:
        ends.append(ends[-1] + config["step_size"])
    cut = []
    for start, end in zip([0, *ends], ends, strict=False):
        latents = [min(t, length - 1) for t in range(max(start - 1, 0), min(end + 1, ends[-1]))]
        count = TIME * (min(end, length) - start)
        frames = slice(TIME, TIME + count) if start else slice(0, count - TIME + 1)
        cut.append(Window(latents, frames, not start))
    return cut


def check_video_config(config: Mapping[str, Any]) -> None:
    needed = {
        "patch_size": 2,
        "use_unpatchify": True,
        "decoder_causal": False,
        "temporal_compression_ratio": TIME,
    }
    faults = [f"{key} must be {value}" for key, value in needed.items() if config.get(key) != value]
    if any(config.get("decoder_is_dw_conv") or ()):
        faults.append("decoder_is_dw_conv must be all false")
    for key in RELEASED_CORES:
        if type(config.get(key)) is not int or config[key] < 1:
            faults.append(f"{key} must be a positive integer")
    lists = ("block_out_channels", "layers_per_block", "spatio_temporal_scaling", "spatio_only")
    faults += [f"decoder_{key} is missing" for key in lists if f"decoder_{key}" not in config]
    if faults:
        raise SetupError(f"{VIDEO_CONFIG}: {'; '.join(faults)}")
