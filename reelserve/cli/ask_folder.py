"""`reelserve ask FOLDER`: asks one question about each picture and video, and writes a JSON line for each."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from reelserve.batch.concurrently import InFlight
from reelserve.cli.ask_schema import CUT_SHORT
from reelserve.cli.console import Exit, Failure, out, progress, say
from reelserve.cli.making import affects_one_request, queue_limit
from reelserve.client import Client, ServiceError
from reelserve.client.bodies import MAX_BASE64_BYTES
from reelserve.files import BadInput, read_bytes

MAX_FILES = 100_000
MAX_FILES_AT_ONCE = 8
_PICTURES = "apng avif bmp gif heic heif hif j2k jfif jp2 jpe jpeg jpg pbm pgm png ppm tif tiff webp"
_VIDEOS = "3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts ogv ts webm wmv"
_MEDIA_ENDINGS = {"", *f"{_PICTURES} {_VIDEOS}".split()}  # a download may have no ending


def media_files(folder: Path) -> list[Path]:
    """In the folder and those under it, sorted by path. Hidden files and folders are left out."""

    def refuse(error: OSError) -> None:
        raise error

    media, others = list[Path](), list[Path]()
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        others += [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            (media if path.suffix[1:].lower() in _MEDIA_ENDINGS else others).append(path)
        if len(media) + len(others) > MAX_FILES:
            raise BadInput(f"{folder} is over the limit of {MAX_FILES:,} files; name a folder inside it")
    if not media:
        raise BadInput(f"{folder} has no pictures or videos")
    if others:
        names = [str(path.relative_to(folder)) for path in sorted(others)[:5]]
        say(f"Skipping {len(others):,} not named as a picture or a video, such as: {', '.join(names)}.")
    return sorted(media)


def ask_each(
    client: Client,
    folder: Path,
    files: Sequence[Path],
    question: str,
    settings: Mapping[str, Any],
    lines: TextIO,
    with_completion: bool,
) -> None:
    def ask(path: Path) -> dict[str, Any]:
        if not path.is_file():  # reading a named pipe would never end
            raise BadInput("it is a broken link, or not a regular file")
        if not (media := read_bytes(path, MAX_BASE64_BYTES)):
            raise BadInput("the file is empty")
        return client.ask(media, question, **settings)

    failed = cut_short = 0
    bars = progress()
    bars.disable |= out.is_terminal and lines.isatty()  # the lines would break the bar up
    with bars:
        task = bars.add_task("files", total=len(files))
        for path, future in InFlight(ask, files, min(MAX_FILES_AT_ONCE, queue_limit(client))):
            name = path.relative_to(folder).as_posix()
            line: dict[str, Any] = {"file": name, "answer": None, "finish_reason": None, "error": None}
            try:
                completion = future.result()
            except (ServiceError, BadInput, OSError) as error:
                if not affects_one_request(error):
                    raise
                line["error"] = str(error)
                failed += 1
                say(f"failed: {name}: {error}", "red")
            else:
                choice = completion["choices"][0]
                line["answer"] = (choice["message"]["content"] or "").strip()
                line["finish_reason"] = choice["finish_reason"]
                line |= {"completion": completion} if with_completion else {}
                if "response_format" not in settings:
                    cut_short += choice["finish_reason"] == "length"
                elif choice["finish_reason"] == "length":
                    line |= {"answer": None, "error": CUT_SHORT}
                    failed += 1
                    say(f"failed: {name}: {CUT_SHORT}", "red")
                else:
                    line["answer"] = json.loads(line["answer"])
            print(json.dumps(line), file=lines, flush=True)
            bars.advance(task)
    if cut_short:
        say(f"warning: {cut_short} of the answers were cut at the token limit; raise --max-tokens", "yellow")
    if failed:
        raise Failure(f"{failed} of {len(files)} files failed; their lines have an error", Exit.FAILED)
