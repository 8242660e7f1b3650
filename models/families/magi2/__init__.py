"""The MAGI-2 Preview family: text, and optionally an image, to video with audio.

diffusers does not have this model, so this package implements it. Its three stages are in `text`, `denoise`
and `vae`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from models.errors import Refused
from models.families import check_options
from models.families.magi2 import config as files
from models.families.magi2.config import (
    FPS,
    SAMPLE_RATE,
    TEMPORAL_COMPRESSION,
    Magi2Config,
    canvas_size,
    is_release,
)
from models.families.magi2.constants import NEGATIVE_PROMPT
from models.families.magi2.decode_windows import RELEASED_CHUNK_SIZES, check_video_config, windows
from models.families.protocol import DenoiseStage, Family, TextStage, VaeStage
from models.loading.checkpoint import INDEX, PINNED, Checkpoint
from models.spec import Spec
from models.spec.card import Card, divisors
from models.spec.grid import Grid, Range
from models.spec.tasks import TaskInputs

if TYPE_CHECKING:
    from models.loading.loader import Loader
    from models.loading.options import LoadOptions
    from models.memory.stage import StageMemory

PIPELINES = ()
GUIDANCE = {"guidance_scale": 5.0, "audio_guidance_scale": 7.0}
# Upper bounds taken from the released files' sizes, so that planning needs no download.
RELEASED_TEXT_PARAMETERS, RELEASED_VAE_BYTES = 28 * 10**9, 3 * 10**9


@dataclass
class Magi2(Family):
    config: Magi2Config
    chunk_sizes: Mapping[str, Any]  # the video decoder's `first_chunk_size` and `step_size`
    pausable = pausable_decode = True

    def review(self, spec: Spec) -> list[str]:
        if spec.fps != FPS:
            raise Refused(f"fps must be {FPS}, the rate that the sound is made for, not {spec.fps:g}", "fps")
        for name in () if self.card.guided(spec) else GUIDANCE:
            if getattr(spec, name) != 1:
                raise Refused(
                    f"{name} below 1 needs the other scale above 1; 1 in both turns guidance off", name
                )
        return []

    def check_picture(self, spec: Spec, size: tuple[int, int]) -> None:
        canvas_size(size, max(spec.width, spec.height))

    def weight_bytes(self, stage: str, sequence_parallel: int, dtype: str) -> int | None:
        from models.loading.weight_sizes import component_bytes

        checkpoint, itemsize = self.checkpoint, 4 if dtype == "fp32" else 2
        if stage == "denoiser":
            return self.config.arch.weight_bytes(sequence_parallel, itemsize)
        if not checkpoint.local:
            return RELEASED_TEXT_PARAMETERS * itemsize if stage == "text_encoder" else RELEASED_VAE_BYTES
        if stage == "text_encoder":
            return component_bytes(checkpoint, files.TEXT_ENCODER, dtype)
        names = files.IMAGE_VAE, files.VIDEO_WEIGHTS, files.AUDIO_WEIGHTS  # only a part of each is loaded
        return min(RELEASED_VAE_BYTES, sum(files.require(checkpoint, name).stat().st_size for name in names))

    def memory(self, stage: str, options: LoadOptions, cfg: int = 1, sequence: int = 1) -> StageMemory | None:
        from models.memory.estimate import with_stated_weights
        from models.memory.magi2 import magi2_memory

        memory = magi2_memory(self, stage, options, cfg, sequence)
        return with_stated_weights(memory, self, Magi2.weight_bytes, stage, sequence, options.dtype)

    def decode_parts(self, spec: Spec) -> int:
        return len(windows(self.config.video_latents, self.chunk_sizes))

    def load_text(self, loader: Loader) -> TextStage:
        from models.families.magi2.text import Magi2Text

        return Magi2Text(loader, self.config)

    def load_denoiser(self, loader: Loader) -> DenoiseStage:
        from models.families.magi2.denoise import Magi2Denoiser

        return Magi2Denoiser(loader, self.config)

    def load_vae(self, loader: Loader) -> VaeStage:
        from models.families.magi2.vae import Magi2Vae

        return Magi2Vae(loader, self.checkpoint.json(files.VIDEO_CONFIG))


def recognises(checkpoint: Checkpoint) -> bool:
    """One MAGI-2 folder is enough, so that an incomplete download is told which files it lacks."""
    if not checkpoint.local:
        return is_release(checkpoint)
    own = any(
        Path(checkpoint.source, name).parent.is_dir() for name in (files.SHARD_INDEX, files.VIDEO_CONFIG)
    )
    return own and checkpoint.file(INDEX) is None


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Family:
    check_options("magi2", options)
    if checkpoint.local:
        files.check_folder(checkpoint)
    elif not (is_release(checkpoint) and checkpoint.revision == PINNED[files.HUB_ID.lower()]):
        # Pin the revision, as for any hub model. The commit hash is the name of its folder in the cache.
        checkpoint = replace(
            checkpoint, revision=files.require(checkpoint, files.SHARD_INDEX).parents[1].name
        )
    config, chunk_sizes = files.read_config(checkpoint), RELEASED_CHUNK_SIZES
    if not is_release(checkpoint):
        check_video_config(chunk_sizes := checkpoint.json(files.VIDEO_CONFIG))
    return Magi2(checkpoint, _card(config), config, chunk_sizes)


def _card(config: Magi2Config) -> Card:
    widths, heights = zip(*config.resolutions.values(), strict=True)
    frames, arch = config.num_frames, config.arch
    hidden_widths = arch.dense_size, arch.expert_size, arch.shared_size, arch.modality_size
    return Card(
        family="magi2",
        tasks=("t2v", "i2v"),
        task_inputs={"i2v": TaskInputs(("image",), stretches=False)},  # it letterboxes the picture
        grid=Grid(_covering(widths), _covering(heights), Range(frames, TEMPORAL_COMPRESSION, frames)),
        resolutions=config.resolutions,
        defaults={
            "width": widths[0],
            "height": heights[0],
            "num_frames": frames,
            "fps": FPS,
            "steps": config.steps,
            "flow_shift": 7.0,
            "negative_prompt": NEGATIVE_PROMPT,
            **GUIDANCE,
        },
        settings=frozenset({*GUIDANCE, "flow_shift"}),
        guided_by=tuple(GUIDANCE),
        schedulers=("UniPCMultistepScheduler",),
        sequence_degrees=divisors(arch.heads),
        tensor_degrees=divisors(math.gcd(arch.heads, *hidden_widths)),
        sample_rate=SAMPLE_RATE,
        decode_axis="time",
        fixed_weights=True,
        max_batch=1,
    )


def _covering(sides: tuple[int, ...]) -> Range:
    return Range(min(sides), math.gcd(*sides), max(sides))
