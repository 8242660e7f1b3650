"""`reelserve generate`: its options."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from reelserve.cli.console import Json, say
from reelserve.cli.services import ConfigFile, Private, Url, connected
from reelserve.files import BadInput, read_bytes, read_lines

MAX_PROMPTS = 100_000
_OWN_OPTIONS = {"prompt": "PROMPT", "n": "-n", "image": "--image", "output_format": "--format", "key": None}


def generate(
    prompt: Annotated[str | None, typer.Argument(help="What to show.")] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="The file or folder. Default: named for the prompt.")
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A text file with a prompt a line. Run it again to resume.")
    ] = None,
    kind: Annotated[
        str | None, typer.Option("--format", help="mp4, png, jpg or webp. Default: by -o, else by the model.")
    ] = None,
    n: Annotated[int, typer.Option("-n", min=1, help="How many of each prompt, with consecutive seeds.")] = 1,
    model: str | None = None,
    image: Annotated[Path | None, typer.Option(help="The first frame.")] = None,
    negative_prompt: str | None = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT.")] = None,
    frames: int | None = None,
    fps: float | None = None,
    steps: int | None = None,
    guidance_scale: float | None = None,
    seed: int | None = None,
    more: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="FIELD=VALUE", help="Any other request field: acceleration=fast."),
    ] = None,
    url: Url = None,
    private: Private = False,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Make clips or images. Starts a private service if none answers."""
    from reelserve.cli import making, targets
    from reelserve.client.calls import MAX_FILE_BYTES

    if (prompt is None) == (prompts is None):
        raise BadInput("give a PROMPT or --prompts FILE, one of the two")
    if prompt is not None and not prompt.strip():
        raise BadInput("the prompt is blank")
    named = {"model": model, "negative_prompt": negative_prompt, "num_frames": frames, "fps": fps}
    named |= {"steps": steps, "guidance_scale": guidance_scale, "seed": seed, **_size(size)}
    fields = _with_more({name: value for name, value in named.items() if value is not None}, more or [])
    if image:
        fields["image"] = read_bytes(image, MAX_FILE_BYTES)

    if prompts:
        texts = [text for _, text in read_lines(prompts)]
        if not 0 < len(texts) <= MAX_PROMPTS:
            raise BadInput(f"{prompts} has {len(texts)} prompts; valid: 1 to {MAX_PROMPTS}")
        wanted = targets.in_folder(texts, output or Path(f"{prompts.stem}-outputs"), kind, n, fields)
    else:
        wanted = [targets.single(str(prompt), output, kind, n)]
    missing = [target for target in wanted if not (prompts and target.done)]
    if len(missing) < len(wanted):
        say(f"{len(wanted) - len(missing)} of {len(wanted)} prompts are already done.")
    if missing:
        with connected(url, private, config) as client:
            making.Maker(client, fields, as_json, batch=prompts is not None).make(missing)


def _size(size: str | None) -> dict[str, Any]:
    if size is None:
        return {}
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*[xX\u00d7*]\s*([0-9]{1,9})\s*", size)):
        raise BadInput(f"--size must be WIDTHxHEIGHT, such as 832x480; not {size!r}")
    return {"width": int(match[1]), "height": int(match[2])}


def _with_more(fields: dict[str, Any], pairs: list[str]) -> dict[str, Any]:
    for pair in pairs:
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
