"""Builds the card of a generic pipeline from its call's signature, its config files and `pipeline_table`."""

import math
from collections.abc import Mapping
from typing import Any

from models.families.common.configs import ONE_FRAME, vae_stride
from models.families.generic import pipeline_table as table
from models.families.generic.presets import recommended
from models.families.generic.signature import Signature
from models.families.generic.tasks import FRAME_COUNTS, makes_clips
from models.loading.checkpoint import Checkpoint
from models.spec.card import Card
from models.spec.custom_schedules import schedule_settings
from models.spec.grid import Grid, Range, multiples
from models.spec.scheduler_names import FLOW_SCHEDULERS, default_shift, read_scheduler_config
from models.spec.tasks import TaskInputs

DENOISERS = ("transformer", "unet")
FRAME_RATES = ("fps", "frame_rate")


def denoiser_config(checkpoint: Checkpoint) -> dict[str, Any]:
    found = checkpoint.components()
    return next((checkpoint.config(name) for name in DENOISERS if name in found), {})


def read_card(
    checkpoint: Checkpoint,
    pipeline: str,
    call: Signature,
    tasks: Mapping[str, TaskInputs],
    turbo: bool = False,
) -> Card:
    found = checkpoint.components()
    vae, denoiser = checkpoint.config("vae") if "vae" in found else {}, denoiser_config(checkpoint)
    base, clips = table.base_of(pipeline), makes_clips(call, tasks)
    grid = _grid(pipeline, clips, vae, denoiser)
    defaults = _default_size(pipeline, call, grid, _space_stride(vae), denoiser) | ONE_FRAME
    defaults["steps"] = call.defaults["num_inference_steps"] or 50
    if clips:
        frames = call.defaults.get(call.first(*FRAME_COUNTS) or "")
        defaults["num_frames"] = grid.num_frames.neighbours(frames or 49)[0]
        rates = *(call.defaults.get(name) for name in FRAME_RATES), table.look_up(table.FPS, pipeline)
        defaults["fps"] = next(filter(None, rates), 24)

    settings = {name for name in ("guidance_scale", "guidance_scale_2", "true_cfg_scale") if name in call}
    if "true_cfg_scale" in call and not denoiser.get("guidance_embeds", True):
        settings.discard("guidance_scale")  # there it only feeds an embedding, which this model lacks
    defaults |= {name: call.defaults[name] for name in settings if call.defaults[name] is not None}
    if denoiser.get("guidance_embeds") and "guidance_scale" in settings:
        defaults.setdefault("guidance_scale", 1.0)  # the embedding needs a number
    # A pipeline with a guider component and no scale always uses guidance. "steps above 0" expresses that.
    scale = call.first("true_cfg_scale", "guidance_scale") or ("steps" if "guider" in found else None)
    from_zero = scale == "steps" or base in table.GUIDED_ABOVE_ZERO
    scheduler = read_scheduler_config(checkpoint) if "scheduler" in found else None
    if (
        scheduler
        and scheduler["_class_name"] in FLOW_SCHEDULERS
        and (shift := default_shift(scheduler)) is not None
    ):
        settings.add("flow_shift")
        defaults["flow_shift"] = shift
    if scheduler:
        settings |= schedule_settings(scheduler, [scheduler["_class_name"]])
    defaults |= recommended(checkpoint, pipeline, denoiser, turbo)
    defaults |= grid.nearest(width=defaults["width"], height=defaults["height"])
    return Card(
        family="generic",
        tasks=tuple(tasks),
        grid=grid,
        defaults=defaults,
        settings=frozenset(settings),
        guided_by=(scale,) if scale and "negative_prompt" in call else (),
        guided_above=0 if from_zero else 1,
        schedulers=(scheduler["_class_name"],) if scheduler else (),
        cfg_degrees=(1,),
        accelerates=False,
        max_batch=1,  # a pipeline may pad prompts to the longest, and then an item would depend on the rest
        scheduler_config=scheduler or {},
        task_inputs=tasks,
    )


def _grid(pipeline: str, clips: bool, vae: Mapping[str, Any], denoiser: Mapping[str, Any]) -> Grid:
    patch = denoiser.get("patch_size") or denoiser.get("all_patch_size") or 1
    patch = patch[-1] if isinstance(patch, list) else patch
    cell = _space_stride(vae) * math.lcm(patch, 2 if table.base_of(pipeline) in table.PACKS_LATENTS else 1)
    step = math.lcm(cell, table.look_up(table.SIZE_MULTIPLE, pipeline) or 1)
    side = multiples(step, max(step, min(4096, cell * (denoiser.get("pos_embed_max_size") or 4096))))
    if not clips:
        return Grid(side, side)
    frames = _time_stride(vae) * (2 if pipeline in table.ODD_LATENT_FRAMES else 1)
    return Grid(side, side, Range(1, frames, 1025))


def _default_size(
    pipeline: str, call: Signature, grid: Grid, stride: int, denoiser: Mapping[str, Any]
) -> dict[str, Any]:
    own = denoiser.get("sample_size")
    sample_size = table.look_up(table.DEFAULT_SAMPLE_SIZE, pipeline) or (own if isinstance(own, int) else 0)
    size = {}
    for name, fixed in zip(("width", "height"), table.DEFAULT_SIZE.get(pipeline, (0, 0)), strict=True):
        stated = call.defaults.get(name), fixed, sample_size * stride, 1024
        size[name] = getattr(grid, name).neighbours(next(filter(None, stated)))[0]
    return size


def _space_stride(vae: Mapping[str, Any]) -> int:
    if stated := vae.get("spatial_compression_ratio") or vae.get("scale_factor_spatial"):
        return stated
    if "spatial_expansions" in vae:
        return math.prod(vae["spatial_expansions"])
    if "temperal_downsample" in vae:  # sic; it has an entry for each halving of the picture
        return 2 ** len(vae["temperal_downsample"])
    return vae_stride({"block_out_channels": vae.get("encoder_block_out_channels"), **vae})


def _time_stride(vae: Mapping[str, Any]) -> int:
    if stated := vae.get("temporal_compression_ratio") or vae.get("scale_factor_temporal"):
        return int(stated)
    return math.prod(vae.get("temporal_expansions", ())) * 2 ** sum(vae.get("temperal_downsample", ()))
