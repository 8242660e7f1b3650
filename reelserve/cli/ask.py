"""`reelserve ask`: asks the VLM about one file and streams the answer. `ask_folder.py` does a folder."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from reelserve.cli.console import Exit, Failure, Json, err, plain, say, show_json
from reelserve.cli.services import ConfigFile, Private, Url, connected
from reelserve.files import BadInput, read_bytes

CAPTION_QUESTION = "Describe what you see."


def ask(
    file: Annotated[Path, typer.Argument(help="A picture, a video, or a folder of them.")],
    question: Annotated[
        str | None, typer.Argument(help=f'With --schema, the default is "{CAPTION_QUESTION}"')
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="A new file for a folder's JSONL answers.")
    ] = None,
    schema: Annotated[
        Path | None, typer.Option(help="A JSON Schema file. Each answer is then JSON that follows it.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Default: the service's first VLM.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1)] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0,
    url: Url = None,
    private: Private = False,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Ask the vision-language model about a picture, a video, or each one in a folder."""
    from reelserve.cli.ask_folder import ask_each, media_files
    from reelserve.cli.ask_schema import response_format
    from reelserve.client.bodies import MAX_BASE64_BYTES

    if question is None and not schema:
        raise BadInput("give a question after the file, or --schema")
    question = CAPTION_QUESTION if question is None else question
    if not question.strip():
        raise BadInput("the question is blank")
    settings: dict[str, Any] = {"model": model, "max_tokens": max_tokens, "temperature": temperature}
    if schema:
        settings["response_format"] = response_format(schema)
    if file.is_dir():
        files = media_files(file)
        if output and output.exists() and output.stat().st_size:
            raise BadInput(f"{output} exists; remove it, or give -o another name")
        if output:
            output.parent.mkdir(parents=True, exist_ok=True)
        with (
            output.open("a") if output else contextlib.nullcontext(sys.stdout) as lines,
            connected(url, private, config, vlm_only=True) as client,
        ):
            return ask_each(client, file, files, question, settings, lines, with_completion=as_json)

    if not (media := read_bytes(file, MAX_BASE64_BYTES)):
        raise BadInput(f"{file} is empty")
    if output:
        raise BadInput("-o is for a folder; the answer about one file goes to standard output")
    with connected(url, private, config, vlm_only=True) as client:
        with err.status("Waiting for the model, which loads on first use"):
            if as_json or schema:
                completion = client.ask(media, question, **settings)
            else:
                chunks = client.ask_stream(media, question, **settings)
                next(chunks, None)  # the first chunk has only the role, and comes once the model is ready
        if as_json:
            show_json(completion)
        elif schema:
            _print_json_answer(completion["choices"][0])
        else:
            _print_stream(chunks)


def _print_json_answer(choice: dict[str, Any]) -> None:
    from reelserve.cli.ask_schema import CUT_SHORT

    if choice["finish_reason"] == "length":
        raise Failure(CUT_SHORT, Exit.FAILED)
    show_json(json.loads(choice["message"]["content"]))


def _print_stream(chunks: Iterator[dict[str, Any]]) -> None:
    finish_reason, printed_any = None, False
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        text = choice["delta"].get("content") or ""
        text = text if printed_any else text.lstrip()
        print(plain(text), end="", flush=True)
        finish_reason, printed_any = choice["finish_reason"], printed_any or bool(text)
    print()
    if finish_reason == "length":
        say("warning: the answer was cut at the token limit; raise --max-tokens", "yellow")
