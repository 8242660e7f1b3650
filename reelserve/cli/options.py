"""The options that `generate`, `edit` and `extend` share, and the request fields that they become."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from reelserve.files import BadInput, read_bytes
from reelserve.media_fields import with_media

OutputPath = Annotated[
    Path | None, typer.Option("-o", "--output", help="The file or folder. Default: named for the prompt.")
]
Format = Annotated[
    str | None,
    typer.Option("--format", help="mp4, webm, gif, webp, png or jpg. Default: by -o, else mp4 or png."),
]
Count = Annotated[int, typer.Option("-n", min=1, help="How many of each prompt, with consecutive seeds.")]
Size = Annotated[str | None, typer.Option(help="WIDTHxHEIGHT.")]
Priority = Annotated[str | None, typer.Option(help="low, normal or high.")]
Mask = Annotated[Path | None, typer.Option(help="Transparent is repainted; without transparency, white.")]
References = Annotated[
    list[Path] | None, typer.Option("--reference", help="A reference picture. It may be repeated.")
]
Strength = Annotated[float | None, typer.Option(help="How much of the picture or video is redrawn, up to 1.")]
Fit = Annotated[
    str | None, typer.Option(help="For an input of other proportions: stretch, crop, pad or match.")
]
Crf = Annotated[int | None, typer.Option(help="A clip's quality; lower is better.")]
SaveLastFrame = Annotated[Path | None, typer.Option(help="Also save the clip's last frame, as this PNG.")]
SetOptions = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Any other request field: acceleration=fast."),
]

# The fields that --set cannot give, and the option that does.
_OWN_OPTIONS = {
    "prompt": "PROMPT",
    "n": "-n",
    "output_format": "--format",
    "key": None,
    "image": "--image",
    "last_image": "--last-image",
    "keyframes": "--keyframe",
    "video": "--video",
    "mask": "--mask",
    "control_video": "--control-video",
    "reference_images": "--reference",
}


def request_fields(options: Mapping[str, Any], size: str | None, pairs: list[str] | None) -> dict[str, Any]:
    """`options` are by field name, and None if they were omitted. `pairs` are those of --set."""
    from reelserve.batch.cells import read_size

    fields = {name: value for name, value in options.items() if value not in (None, [])}
    fields |= {} if size is None else read_size(size, "--size")
    for pair in pairs or []:
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise BadInput(f"--set takes FIELD=VALUE, not {pair!r}")
        if name in _OWN_OPTIONS:
            option = _OWN_OPTIONS[name]
            raise BadInput(f"--set cannot give {name}" + (f"; use {option}" if option else ""))
        if name in fields:
            raise BadInput(f"{name} is given twice")
        try:
            fields[name] = json.loads(text)
        except ValueError:
            fields[name] = text
    return fields


def with_files_read(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Bytes in place of paths, so that a missing file is found before a service is started."""
    from reelserve.client.bodies import MAX_UPLOAD_BYTES

    return with_media(fields, lambda _, path: read_bytes(path, MAX_UPLOAD_BYTES))


def check_prompt(prompt: str) -> None:
    if not prompt.strip():
        raise BadInput("the prompt is blank")


def check_last_frame(path: Path | None, is_clip: bool) -> None:
    if path and not is_clip:
        raise BadInput("--save-last-frame needs a clip, and this result is a still image")
