"""`reelserve generate`: turns its options into requests, which `making.py` runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from reelserve.batch.media_cells import read_keyframe
from reelserve.cli import options
from reelserve.cli.console import Json, say
from reelserve.cli.services import ConfigFile, Private, Url, connected
from reelserve.files import BadInput, read_lines
from reelserve.media_fields import makes_clip

MAX_PROMPTS = 100_000
_TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson")
_WORKBOOK_ENDINGS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def generate(
    prompt: Annotated[str | None, typer.Argument(help="What to show.")] = None,
    output: options.OutputPath = None,
    prompts: Annotated[
        Path | None,
        typer.Option(help="A prompt on each line, or a .csv, .tsv or .jsonl table. Run it again to resume."),
    ] = None,
    output_format: options.Format = None,
    n: options.Count = 1,
    model: str | None = None,
    image: Annotated[Path | None, typer.Option(help="The first frame, or the picture to redraw.")] = None,
    last_image: Annotated[Path | None, typer.Option(help="The last frame.")] = None,
    keyframes: Annotated[
        list[str] | None,
        typer.Option("--keyframe", metavar="FRAME[:STRENGTH]=FILE", help="Any frame. It may be repeated."),
    ] = None,
    video: Annotated[Path | None, typer.Option(help="A video to redraw.")] = None,
    mask: options.Mask = None,
    control_video: Annotated[Path | None, typer.Option(help="Poses, depth or edges to follow.")] = None,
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
    """Make clips or images. Starts a private service if none answers."""
    from reelserve.cli import making, targets

    if (prompt is None) == (prompts is None):
        raise BadInput("give a PROMPT or --prompts FILE, one of the two")
    if prompt is not None:
        options.check_prompt(prompt)
    if prompts and save_last_frame:
        raise BadInput("--save-last-frame names one file, so it cannot be used with --prompts")
    if prompts and prompts.suffix.lower() in _WORKBOOK_ENDINGS:
        raise BadInput(f'{prompts} is a workbook; export its sheet as "CSV UTF-8", and give that file')
    given: dict[str, Any] = {"model": model, "negative_prompt": negative_prompt, "num_frames": frames}
    given |= {"fps": fps, "steps": steps, "guidance_scale": guidance_scale, "seed": seed, "crf": crf}
    given |= {"image": image, "last_image": last_image, "keyframes": list(map(_keyframe, keyframes or []))}
    given |= {"video": video, "mask": mask, "control_video": control_video, "reference_images": references}
    given |= {"strength": strength, "fit": fit, "priority": priority}
    with_paths = options.request_fields(given, size, set_options)
    fields = options.with_files_read(with_paths)

    if prompts is None:
        wanted = [targets.single(str(prompt), output, output_format, n, save_last_frame)]
        options.check_last_frame(save_last_frame, makes_clip((wanted[0].ending or "mp4").lower(), fields))
    else:
        folder = output or Path(f"{prompts.stem}-outputs")
        if prompts.suffix.lower() in _TABLE_ENDINGS:
            from reelserve.cli.generate_table import generate_table

            fields = (
                with_paths | {"n": n} | ({"output_format": output_format.lower()} if output_format else {})
            )
            return generate_table(prompts, folder, fields, lambda: connected(url, private, config), as_json)
        wanted = targets.in_folder(_read_prompts(prompts), folder, output_format, n, fields)
    missing = [target for target in wanted if not (prompts and target.done)]
    if len(missing) < len(wanted):
        say(f"{len(wanted) - len(missing)} of {len(wanted)} prompts are already done.")
    if missing:
        with connected(url, private, config) as client:
            ending = missing[0].ending or making.default_ending(client.models(), fields.get("model"))
            requests = [making.Request(target, fields, ending, target.prompt[:60]) for target in missing]
            options.check_last_frame(save_last_frame, requests[0].is_clip)  # the model may make only images
            making.Maker(client, as_json, batch=prompts is not None).make(requests)


def _read_prompts(path: Path) -> list[str]:
    prompts = [text for _, text in read_lines(path)]
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise BadInput(f"{path} has {len(prompts)} prompts; valid: 1 to {MAX_PROMPTS}")
    return prompts


def _keyframe(text: str) -> dict[str, Any]:
    keyframe = read_keyframe(text, "--keyframe")
    return keyframe | {"image": Path(keyframe["image"]).expanduser()}  # a shell leaves a ~ after "="
