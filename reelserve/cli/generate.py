"""`reelserve generate`: turns its options into requests, which `making.py` runs."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from reelserve.cli.console import Json, say
from reelserve.cli.services import ConfigFile, Private, Url, connected
from reelserve.files import BadInput, read_bytes, read_lines

MAX_PROMPTS = 100_000
_TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson")
_WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
# The fields that --set cannot give, and the option that does.
_OWN_OPTIONS = {"prompt": "PROMPT", "n": "-n", "image": "--image", "output_format": "--format", "key": None}


def generate(
    prompt: Annotated[str | None, typer.Argument(help="What to show.")] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="The file or folder. Default: named for the prompt.")
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(help="A prompt on each line, or a .csv, .tsv or .jsonl table. Run it again to resume."),
    ] = None,
    output_format: Annotated[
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
    priority: Annotated[str | None, typer.Option(help="low, normal or high.")] = None,
    set_options: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="FIELD=VALUE", help="Any other request field: acceleration=fast."),
    ] = None,
    url: Url = None,
    private: Private = False,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Make clips or images. Starts a private service if none answers."""
    from reelserve.batch.cells import read_size
    from reelserve.cli import making, targets
    from reelserve.client.calls import MAX_FILE_BYTES

    if (prompt is None) == (prompts is None):
        raise BadInput("give a PROMPT or --prompts FILE, one of the two")
    if prompt is not None and not prompt.strip():
        raise BadInput("the prompt is blank")
    if prompts and prompts.suffix.lower() in _WORKBOOK_ENDINGS:
        raise BadInput(f'{prompts} is a workbook; export its sheet as "CSV UTF-8", and give that file')
    options = {"model": model, "negative_prompt": negative_prompt, "num_frames": frames, "fps": fps}
    options |= {"steps": steps, "guidance_scale": guidance_scale, "seed": seed, "priority": priority}
    options |= {} if size is None else read_size(size, "--size")
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    fields = _with_set_options(fields, set_options or [])
    if image:
        fields["image"] = read_bytes(image, MAX_FILE_BYTES)

    if prompts is None:
        wanted = [targets.single(str(prompt), output, output_format, n)]
    else:
        folder = output or Path(f"{prompts.stem}-outputs")
        if prompts.suffix.lower() in _TABLE_ENDINGS:
            from reelserve.cli.generate_table import generate_table

            fields |= {"n": n} | ({"image": image} if image else {})
            fields |= {"output_format": output_format.lower()} if output_format else {}
            return generate_table(prompts, folder, fields, lambda: connected(url, private, config), as_json)
        wanted = targets.in_folder(_read_prompts(prompts), folder, output_format, n, fields)
    missing = [target for target in wanted if not (prompts and target.done)]
    if len(missing) < len(wanted):
        say(f"{len(wanted) - len(missing)} of {len(wanted)} prompts are already done.")
    if missing:
        with connected(url, private, config) as client:
            ending = missing[0].ending or making.default_ending(client.models(), fields.get("model"))
            requests = [making.Request(target, fields, ending, target.prompt[:60]) for target in missing]
            making.Maker(client, as_json, batch=prompts is not None).make(requests)


def _read_prompts(path: Path) -> list[str]:
    prompts = [text for _, text in read_lines(path)]
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise BadInput(f"{path} has {len(prompts)} prompts; valid: 1 to {MAX_PROMPTS}")
    return prompts


def _with_set_options(fields: dict[str, Any], pairs: list[str]) -> dict[str, Any]:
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
