"""`reelserve ask`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from reelserve.cli.console import Json, err, plain, say, show_json
from reelserve.cli.services import ConfigFile, Private, Url, connected
from reelserve.files import BadInput, read_bytes


def ask(
    file: Annotated[Path, typer.Argument(help="A picture or a video.")],
    question: str,
    model: Annotated[str | None, typer.Option(help="Default: the service's first VLM.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1)] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest word.")] = 0,
    url: Url = None,
    private: Private = False,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Ask the vision-language model about a picture or a video."""
    from reelserve.client.calls import MAX_FILE_BYTES

    if not (media := read_bytes(file, MAX_FILE_BYTES)):
        raise BadInput(f"{file} is empty")
    if not question.strip():
        raise BadInput("the question is blank")
    settings: dict[str, Any] = {"model": model, "max_tokens": max_tokens, "temperature": temperature}
    with connected(url, private, config, vlm_only=True) as client:
        with err.status("Waiting for the model, which loads on first use"):
            if as_json:
                completion = client.ask(media, question, **settings)
            else:
                chunks = client.ask_stream(media, question, **settings)
                next(chunks, None)  # it holds the role alone
        if as_json:
            return show_json(completion)
        reason, begun = None, False
        for choice in (choice for chunk in chunks for choice in chunk["choices"]):
            text = choice["delta"].get("content") or ""
            print(plain(text := text if begun else text.lstrip()), end="", flush=True)
            reason, begun = choice["finish_reason"], begun or bool(text)
        print()
        if reason == "length":
            say("warning: the answer was cut at the token limit; raise --max-tokens", "yellow")
