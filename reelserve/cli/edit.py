"""`reelserve edit` and `reelserve extend`: each turns a file and its options into one request."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from reelserve.cli import options, targets
from reelserve.cli.console import Json
from reelserve.cli.services import ConfigFile, Private, Url, connected
from reelserve.cli.targets import Target
from reelserve.files import BadInput

if TYPE_CHECKING:
    from reelserve.client import Client

Prompt = Annotated[str, typer.Argument(help="What to show.")]


def edit(
    file: Annotated[Path, typer.Argument(help="The picture or video. Its bytes tell which it is.")],
    prompt: Prompt,
    output: options.OutputPath = None,
    output_format: options.Format = None,
    n: options.Count = 1,
    model: str | None = None,
    mask: options.Mask = None,
    references: options.References = None,
    strength: options.Strength = None,
    fit: options.Fit = None,
    negative_prompt: str | None = None,
    size: options.Size = None,
    frames: int | None = None,
    fps: float | None = None,
    steps: int | None = None,
    guidance_scale: float | None = None,
    seed: int | None = None,
    crf: options.Crf = None,
    save_last_frame: options.SaveLastFrame = None,
    priority: options.Priority = None,
    set_options: options.SetOptions = None,
    url: Url = None,
    private: Private = False,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Redraw a picture or a video, or repaint part of it."""
    from reelserve.client.sniffing import is_video

    options.check_prompt(prompt)
    given: dict[str, Any] = {"video": file, "mask": mask, "reference_images": references}
    given |= {"model": model, "strength": strength, "fit": fit, "negative_prompt": negative_prompt}
    given |= {"num_frames": frames, "fps": fps, "steps": steps, "guidance_scale": guidance_scale}
    given |= {"seed": seed, "crf": crf, "priority": priority}
    fields = options.with_files_read(options.request_fields(given, size, set_options))
    if not is_video(fields["video"]):
        fields["image"] = fields.pop("video")
    target = targets.single(prompt, output, output_format, n, save_last_frame)
    _make("edit", file, target, fields, connected(url, private, config), as_json)


def extend(
    file: Annotated[Path, typer.Argument(help="The video.")],
    prompt: Prompt,
    seconds: Annotated[float, typer.Option(help="How much longer it becomes.")],
    output: options.OutputPath = None,
    output_format: options.Format = None,
    n: options.Count = 1,
    model: str | None = None,
    negative_prompt: str | None = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT that the model works at.")] = None,
    frames: Annotated[int | None, typer.Option(help="The length of one generation.")] = None,
    fps: float | None = None,
    steps: int | None = None,
    guidance_scale: float | None = None,
    seed: int | None = None,
    crf: options.Crf = None,
    save_last_frame: options.SaveLastFrame = None,
    priority: options.Priority = None,
    set_options: options.SetOptions = None,
    url: Url = None,
    private: Private = False,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Continue a video. The result is the video followed by the new part."""
    options.check_prompt(prompt)
    given: dict[str, Any] = {"video": file, "seconds": seconds, "model": model, "num_frames": frames}
    given |= {"negative_prompt": negative_prompt, "fps": fps, "steps": steps, "seed": seed, "crf": crf}
    given |= {"guidance_scale": guidance_scale, "priority": priority}
    fields = options.with_files_read(options.request_fields(given, size, set_options))
    target = targets.single(prompt, output, output_format, n, save_last_frame)
    _make("extend", file, target, fields, connected(url, private, config), as_json)


def _make(
    action: Literal["edit", "extend"],
    file: Path,
    target: Target,
    fields: dict[str, Any],
    service: AbstractContextManager["Client"],
    as_json: bool,
) -> None:
    from reelserve.cli.making import Maker, Request

    is_video = "video" in fields
    request = Request(target, fields, target.ending or ("mp4" if is_video else "png"), file.name, action)
    if is_video and not request.is_clip:
        raise BadInput(f"{file} is taken as a video, so the result must be mp4, webm, gif or webp")
    if request.is_clip and not is_video:
        raise BadInput(
            f"{file} is a picture, so the result must be a still png, jpg or webp; "
            "`reelserve generate --image` animates it"
        )
    options.check_last_frame(target.last_frame, request.is_clip)
    with service as client:
        Maker(client, as_json, batch=False).make([request])
