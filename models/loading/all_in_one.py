"""An SD or SDXL model in one file, seen as a diffusers checkpoint. It does not import torch.

The file has only weights, which load as `components` do. Config files and tokenizers come from a pipeline of
the same architecture, with the changes that the file's markers call for.
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

import yaml

from models.errors import SetupError
from models.loading.checkpoint import INDEX, Checkpoint
from models.loading.file_header import Header, pin, read_header
from models.loading.other_layouts import USE_COMPONENTS, USE_LORAS

logger = logging.getLogger(__name__)
UNET = "model.diffusion_model."
SCHEDULER = "scheduler/scheduler_config.json"
# The repositories from which diffusers' `from_single_file` takes its configs.
DEFAULT_CONFIGS = {
    "SD 1": "stable-diffusion-v1-5/stable-diffusion-v1-5",
    "SD 2": "stabilityai/stable-diffusion-2-1",
    "SDXL": "stabilityai/stable-diffusion-xl-base-1.0",
    "Playground 2.5": "playgroundai/playground-v2.5-1024px-aesthetic",
}
_PREFIXES = {
    "unet": (UNET,),
    "vae": ("first_stage_model.",),
    "text_encoder": ("cond_stage_model.", "conditioner.embedders.0."),
    "text_encoder_2": ("conditioner.embedders.1.",),
}
# No file has a checker, and `from_single_file` loads none.
_LEFT_OUT = {name: [None, None] for name in ("safety_checker", "feature_extractor", "image_encoder")}
_INPAINTING_CHANNELS = 9  # the latents, the mask, and the masked picture's latents
_REFINER_CONDITIONS = 2560  # the width of the refiner's added embedding; the base model's is 2816


@dataclass(frozen=True, kw_only=True)
class AllInOne(Checkpoint):
    """`source` is the folder or repository that has the file."""

    name: str
    parts: tuple[str, ...]  # the components that the file has
    configs: Checkpoint
    changes: Mapping[str, Mapping[str, Any]] = field(hash=False)  # to config files, by file name

    @property
    def location(self) -> str:
        return f"{self.source}/{self.name}"

    @property
    def layout(self) -> Checkpoint:
        return self.configs

    @property
    def bundled(self) -> dict[str, str]:
        url = f"https://huggingface.co/{self.source}/blob/{self.revision}/{quote(self.name)}"
        return dict.fromkeys(self.parts, self.location if self.local else url)

    def file(self, name: str) -> Path | None:
        return self.configs.file(name)

    def json(self, name: str) -> dict[str, Any]:
        return self.configs.json(name) | dict(self.changes.get(name, {}))


def open_all_in_one(home: Checkpoint, name: str, configs: str | None) -> AllInOne:
    where = f"{home.source}/{name}"
    if name.lower().endswith(".gguf"):
        raise SetupError(f"{where} holds one part of a model; {USE_COMPONENTS}")
    home = pin(home, name)
    header = read_header(home, name)
    architecture = _architecture(header, where)
    layout = Checkpoint.open(configs) if configs else _configs_beside(home, name, header)
    stated = _marked_prediction(home, name, header)
    changes: dict[str, dict[str, Any]] = {INDEX: dict(_LEFT_OUT), SCHEDULER: {}, "unet/config.json": {}}
    if channels := _input_channels(header, name):  # an inpainting model differs in nothing else
        changes["unet/config.json"]["in_channels"] = channels
    if layout is None:
        layout = _default_configs(architecture, where)
        _guess_release(changes, architecture, name, header, marked=bool(stated))
    if layout.bundled or layout.file(INDEX) is None or not _suits(layout, header):
        raise SetupError(
            f"configs: {where} is an {architecture} model, which {layout.location} is not; "
            f"give a diffusers folder or hub id such as {DEFAULT_CONFIGS[architecture]}"
        )
    changes[SCHEDULER] |= stated
    if stated.get("rescale_betas_zero_snr"):  # SD 1's own scheduler has no such setting
        changes[INDEX]["scheduler"] = ["diffusers", "EulerDiscreteScheduler"]
    parts = tuple(part for part, prefixes in _PREFIXES.items() if any(map(header.has, prefixes)))
    if spare := [part for part in parts if part not in layout.components()]:
        raise SetupError(f"configs: {where} has a {spare[0]}, but {layout.location} has no config for one")
    return AllInOne(home.source, home.revision, name=name, parts=parts, configs=layout, changes=changes)


def _architecture(header: Header, where: str) -> str:
    if any(re.search(r"lora[._]|\.hada_w|\.lokr_w", key) for key in header.shapes) and not header.has(
        UNET + "input_blocks.0.0.weight"
    ):
        raise SetupError(f"{where} is a LoRA; {USE_LORAS}")
    if not header.has(UNET + "input_blocks."):
        raise SetupError(f"{where} is not an all-in-one Stable Diffusion or SDXL model; {USE_COMPONENTS}")
    if header.inputs(UNET + "input_blocks.0.0.weight") not in (None, 4, _INPAINTING_CHANNELS):
        raise SetupError(f"{where} edits or upscales pictures; give a text-to-image or inpainting checkpoint")
    if header.has("conditioner.embedders.0.model.") or _conditions(header) == _REFINER_CONDITIONS:
        raise SetupError(f"{where} is an SDXL refiner; give its diffusers folder or hub id instead")
    if header.has(UNET + "label_emb."):
        return "Playground 2.5" if "edm_mean" in header.shapes else "SDXL"
    return "SD 2" if header.has("cond_stage_model.model.") or _text_width(header) == 1024 else "SD 1"


def _input_channels(header: Header, name: str) -> int | None:
    """A pickle's shapes are not known until it is loaded, so its name has to tell."""
    named = _INPAINTING_CHANNELS if "inpaint" in PurePosixPath(name).stem.lower() else None
    return header.inputs(UNET + "input_blocks.0.0.weight") or named


def _conditions(header: Header) -> int | None:
    return header.inputs(UNET + "label_emb.0.0.weight")


def _text_width(header: Header) -> int | None:
    return header.inputs(UNET + "middle_block.1.transformer_blocks.0.attn2.to_k.weight")


def _suits(layout: Checkpoint, header: Header) -> bool:
    """Whether it is the same kind of pipeline. Every tensor's shape is compared later."""
    if "unet" not in layout.components():
        return False
    is_xl = layout.config("unet").get("addition_embed_type") == "text_time"
    return is_xl == header.has(UNET + "label_emb.")


def _configs_beside(home: Checkpoint, name: str, header: Header) -> Checkpoint | None:
    """Many repositories have the same model in both forms, and then its own configs are the best."""
    folder = "/".join(PurePosixPath(name).parts[:-1])
    beside = Checkpoint(home.source, home.revision, folder)
    try:
        fits = beside.file(INDEX) is not None and _suits(beside, header)
        return (
            beside
            if fits and _text_width(header) in (None, beside.config("unet").get("cross_attention_dim"))
            else None
        )
    except SetupError:  # the hub does not answer, and they are not cached
        return None


def _default_configs(architecture: str, where: str) -> Checkpoint:
    try:
        return Checkpoint.open(DEFAULT_CONFIGS[architecture])
    except SetupError as error:
        raise SetupError(
            f"{where} is an {architecture} model, and needs the config files and tokenizers of "
            f"{DEFAULT_CONFIGS[architecture]}; set `configs` to a folder or hub id that has them ({error})"
        ) from error


def _marked_prediction(home: Checkpoint, name: str, header: Header) -> dict[str, Any]:
    """The scheduler settings that marker tensors, the metadata or a YAML file beside it state."""
    kind = header.metadata.get("modelspec.prediction_type")
    if "v_pred" in header.shapes:
        kind = "v"
    elif home.local and (sidecar := Path(home.source, name).with_suffix(".yaml")).is_file():
        try:
            kind = yaml.safe_load(sidecar.read_bytes())["model"]["params"].get(
                "parameterization", kind or "eps"
            )
        except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
            raise SetupError(
                f"{sidecar} is not a Stable Diffusion config; mend or remove it: {error}"
            ) from None
    known = {"v": "v_prediction", "eps": "epsilon", "epsilon": "epsilon"}
    stated: dict[str, Any] = {"prediction_type": known[kind]} if kind in known else {}
    if "ztsnr" in header.shapes:  # only trailing timesteps start at the last one, where no signal is left
        stated |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    return stated


def _guess_release(
    changes: dict[str, dict[str, Any]], architecture: str, name: str, header: Header, *, marked: bool
) -> None:
    """Some releases have the same tensors as the default's, and differ only in their configs."""
    stem = PurePosixPath(name).stem.lower()
    if "turbo" in stem:
        changes[SCHEDULER]["timestep_spacing"] = "trailing"
        changes[INDEX]["scheduler"] = ["diffusers", "EulerDiscreteScheduler"]
    inpaints = _input_channels(header, name) == _INPAINTING_CHANNELS
    if architecture == "SD 2" and (inpaints or re.search("512|base|turbo", stem)):
        changes[SCHEDULER]["prediction_type"] = "epsilon"
        changes["unet/config.json"]["sample_size"] = 64
    if architecture == "SD 2" and not marked:
        logger.warning(
            "%s does not say what it predicts, so it runs as %s; if pictures come out as noise or flat "
            "colour, set options.prediction_type",
            name,
            changes[SCHEDULER].get("prediction_type", "v_prediction"),
        )
    if size := re.fullmatch(r"(\d{3,4})x(\d{3,4})", header.metadata.get("modelspec.resolution", "")):
        changes["unet/config.json"]["sample_size"] = (
            int(size[1]) // 8 if size[1] == size[2] else [int(size[2]) // 8, int(size[1]) // 8]
        )
