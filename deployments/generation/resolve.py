"""Fills a request in from its model's defaults, and refuses whatever would not be applied."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deployments.generation.defaults import with_card_defaults, with_configured_defaults
from deployments.generation.exact_size import Box, Size, centre_box, parse_size, with_size_on_grid
from deployments.generation.input_files import MEDIA_FIELDS, input_files
from deployments.generation.loras import check_lora_names
from deployments.generation.progress import Checkpoints
from deployments.generation.prompt_syntax import markup_warnings
from deployments.generation.tasks import EXTEND, choose_task, conditions_of, placeholder_inputs
from deployments.ingress.schemas.clips import ClipFields
from deployments.media.clip_formats import ClipFormat
from deployments.media.mp4 import frame_rate
from deployments.media.provenance import Provenance
from deployments.media.stored_inputs import StoredInputs
from deployments.planning.served_models import ServedModel
from deployments.scheduling.ticket import Ticket
from deployments.settings.validation import explain
from models.errors import Refused, SetupError
from models.loading.options import DTYPES
from models.spec import GUIDANCE_FIELDS, MAX_SEED, SCHEDULE_FIELDS, Spec
from models.spec.custom_schedules import schedule_warnings

MAX_DUMP_PIXEL_STEPS = 2**33  # about 2 GiB of Wan latents
_SPEC_FIELDS = frozenset(f.name for f in dataclasses.fields(Spec))
_NOT_DEFAULTS = ("prompt", "model", "task", "priority", *MEDIA_FIELDS)


@dataclass(frozen=True)
class ImageFormat:
    name: str  # "png", "jpeg" or "webp"
    quality: int


@dataclass(frozen=True)
class Extension:
    """How a video is extended. Each generation starts with the `overlap` frames that came before it."""

    source: bytes | Path
    sound: tuple[int, int] | None  # the source's sample rate and channels
    overlap: int
    lengths: tuple[int, ...]  # of each generation, with its overlap
    new_frames: int
    frames: int  # of the whole file


@dataclass(frozen=True)
class ResolvedRequest:
    """A request with every default filled in and every check passed."""

    model: ServedModel
    spec: Spec  # what the stages receive
    fields: Mapping[str, Any]  # what was sent, over the configured defaults
    warnings: list[str] = field(default_factory=list)
    inputs: StoredInputs | None = None  # the decoded pictures and videos
    extension: Extension | None = None
    image_format: ImageFormat | None = None  # None makes a clip
    embed_prompt: bool = False  # whether the file's metadata has the prompt
    previews: bool = False  # whether steps come with a small preview
    keep_frames: bool = False  # whether the output also has its frames as an array
    ticket: Ticket = field(default_factory=Ticket)
    checkpoints: Checkpoints | None = None  # only a job has them

    @property
    def output_size(self) -> tuple[int, int]:
        fields, spec = self.fields, self.spec
        return fields.get("output_width", spec.width), fields.get("output_height", spec.height)

    @property
    def crop(self) -> Box | None:
        """The part of each generated frame that is kept, if `size` is off the grid."""
        if "size" not in self.fields:
            return None
        return centre_box((self.spec.width, self.spec.height), parse_size(self.fields["size"]))

    @property
    def kept_size(self) -> Size:
        left, top, right, bottom = self.crop or (0, 0, self.spec.width, self.spec.height)
        return right - left, bottom - top

    @property
    def clip_format(self) -> ClipFormat:
        return ClipFormat(self.fields.get("output_format", "mp4"), self.fields.get("crf"))

    @property
    def provenance(self) -> Provenance:
        return Provenance(self.model.name, self.spec.prompt if self.embed_prompt else None)

    @property
    def generations(self) -> int:
        """How often the model runs for one seed."""
        return len(self.extension.lengths) if self.extension else 1

    def with_consecutive_seeds(self, count: int) -> list["ResolvedRequest"]:
        """`count` copies of this request. Copy k has k added to its seeds."""
        if max(self.spec.seed, self.spec.noise_seed) + count - 1 > MAX_SEED:
            raise Refused(f"item k adds k to the seed, so it must be at most {MAX_SEED - count + 1}", "seed")
        return [dataclasses.replace(self, spec=self.spec.item(k)) for k in range(count)]


def resolve(model: ServedModel, sent: Mapping[str, Any]) -> ResolvedRequest:
    """`sent` has the validated `ClipFields` that were sent, and maybe `size`. No file is decoded."""
    card = model.card
    if not sent["prompt"].strip():
        raise Refused("prompt is blank; describe what to generate", "prompt")
    fields = with_configured_defaults(model, with_size_on_grid(card, sent))
    _check_pins(model, fields)
    _check_supported(model, fields)
    _for_task(model, task := choose_task(model, sent), sent, fields)
    values = with_card_defaults(card, fields, task)
    values |= {"task": task, "fps": float(frame_rate(values["fps"]))}
    values["conditions"] = conditions_of(model, task, sent, values["num_frames"])
    if not (clip_format := ClipFormat(fields.get("output_format", "mp4"))).has_sound:
        if sent.get("audio"):
            raise Refused(f"{clip_format.name} holds no sound; omit audio, or ask for mp4 or webm", "audio")
        values["audio"] = False
        fields.pop("audio", None)
    resolved = ResolvedRequest(model, Spec(**{k: v for k, v in values.items() if k in _SPEC_FIELDS}), fields)
    _check_size(resolved)

    resolved.warnings.extend(model.family.review(resolved.spec) + schedule_warnings(card, resolved.spec))
    resolved.warnings.extend(markup_warnings(sent))
    if resolved.crop:
        width, height = parse_size(fields["size"])
        on_grid = width in card.grid.width.values and height in card.grid.height.values
        fault = "too large for" if on_grid and not card.resolutions else "off the grid of"
        resolved.warnings.append(
            f"size {fields['size']} is {fault} {model.name}, so it is generated at "
            f"{resolved.spec.width}x{resolved.spec.height}, then cropped and scaled without distortion"
        )
    if sent.get("negative_prompt") and not card.guided(resolved.spec):
        scales = " or ".join(card.guided_by)
        resolved.warnings.append(f"negative_prompt is unused unless {scales} is above {card.guided_above}")
    return resolved


def check_defaults(model: ServedModel, *, has_vlm: bool = True) -> None:
    """At start-up: the configured `defaults` must make a valid request."""
    defaults = model.settings.defaults
    if wrong := [name for name in _NOT_DEFAULTS if name in defaults]:
        raise SetupError(f"defaults of {model.name}: {', '.join(wrong)} must come with each request")
    request = {"prompt": "a"} | placeholder_inputs(model.card, model.card.tasks[0])
    try:
        ClipFields.model_validate(request | defaults)
        resolved = resolve(model, request)
        if len(model.card.grid.num_frames.values) > 1:
            resolved.clip_format.check(resolved.output_size, resolved.spec.fps, resolved.spec.num_frames)
        if not has_vlm and (defaults.get("enhance_prompt") or (defaults.get("best_of") or 1) > 1):
            raise Refused("enhance_prompt and best_of need a VLM, and the configuration has vlm: null")
    except ValidationError as error:
        raise SetupError(f"defaults of {model.name}: {explain(error, ClipFields, 'field')}") from None
    except Refused as error:
        raise SetupError(f"defaults of {model.name}: {error}") from None


def _for_task(model: ServedModel, task: str, sent: Mapping[str, Any], fields: dict[str, Any]) -> None:
    """Refuses a sent field that this task would not apply, and drops a configured one."""
    files = [file for file in input_files(sent) if file.role != "reference_images"]
    if "strength" in fields and model.card.inputs_of(task).strength is None:
        if "strength" in sent:
            tasks = [name for name in model.card.tasks if model.card.inputs_of(name).strength is not None]
            has = f"only in {' and '.join(tasks)}" if tasks else "in no task"
            raise Refused(f"{model.name} has strength {has}, and this is {task}; omit it", "strength")
        del fields["strength"]
    follows_reference = "reference_images" in sent and fields.get("fit") == "match"
    if "fit" in fields and (EXTEND in sent or not (files or follows_reference)):
        if "fit" in sent:
            raise Refused("fit needs a picture or video that becomes part of the result; omit it", "fit")
        del fields["fit"]


def _check_pins(model: ServedModel, fields: Mapping[str, Any]) -> None:
    """A request may state what it expects to be loaded. It is refused if that is not so."""
    loaded: dict[str, list[str | None]] = {
        "model_revision": [model.family.checkpoint.revision, model.settings.revision],
        "dtype": [model.dtype, DTYPES[model.dtype]],
        "quant": [model.settings.quant or "none"],
    }
    for name, valid in loaded.items():
        if name in fields and fields[name] not in valid:
            actual = valid[0] or "none (it is a folder)"
            raise Refused(f"{name} is pinned to {fields[name]!r}, but {model.name} has {actual}", name)
    boundary = model.card.boundary_ratio  # a boundary at 0 never reaches a second expert
    if fields.get("boundary_ratio", boundary) not in (boundary, boundary or 0):
        has = f"changes experts at {boundary:g}" if boundary else "has only one expert"
        raise Refused(f"boundary_ratio cannot be changed, and {model.name} {has}; omit it", "boundary_ratio")


def _check_supported(model: ServedModel, fields: Mapping[str, Any]) -> None:
    card = model.card
    for name in (*GUIDANCE_FIELDS, "flow_shift", "two_stage", *SCHEDULE_FIELDS):
        if fields.get(name, False) is not False and name not in card.settings:
            has = ", ".join(sorted(card.settings)) or "no such settings"
            raise Refused(f"{model.name} has no {name}; it has {has}", name)
    if fields.get("negative_prompt") and not card.guided_by:
        raise Refused(f"{model.name} takes no negative_prompt; omit it", "negative_prompt")
    if fields.get("acceleration", "exact") != "exact" and not card.accelerates:
        raise Refused(f"{model.name} cannot skip steps; valid: exact", "acceleration")
    if fields.get("audio") and card.sample_rate is None:
        raise Refused(f"{model.name} makes no sound; omit audio or send false", "audio")
    check_lora_names(model, fields.get("lora", ()))


def _check_size(resolved: ResolvedRequest) -> None:
    spec, model = resolved.spec, resolved.model
    model.card.grid.check(spec.width, spec.height, spec.num_frames)
    if ("output_width" in resolved.fields) != ("output_height" in resolved.fields):
        raise Refused("send both output_width and output_height, or neither", "output_width")
    pixels = spec.width * spec.height * spec.num_frames
    if pixels > model.max_pixels:
        raise Refused(
            f"width x height x num_frames is {pixels:,}; the limit for {model.name} is {model.max_pixels:,}"
        )
    if spec.step_dump and pixels * spec.steps > MAX_DUMP_PIXEL_STEPS:
        raise Refused(
            f"step_dump needs width x height x num_frames x steps of at most {MAX_DUMP_PIXEL_STEPS:,}",
            "step_dump",
        )
