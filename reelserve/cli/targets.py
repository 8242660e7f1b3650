"""The files that `generate`, `edit` and `extend` write. They are checked before any work is done."""

import hashlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reelserve.files import FORMATS, BadInput


@dataclass(frozen=True)
class Target:
    prompt: str
    stem: Path  # the path without its ending
    ending: str | None  # None leaves it to the model: mp4, or png if it makes only images
    n: int
    last_frame: Path | None = None  # where the clip's last frame is saved too

    def paths(self, ending: str) -> list[Path]:
        return self._numbered(self.stem, ending)

    @property
    def last_frame_paths(self) -> list[Path]:
        path = self.last_frame
        return self._numbered(path.with_suffix(""), path.suffix[1:]) if path else []

    @property
    def endings(self) -> list[str]:
        return [self.ending] if self.ending else ["mp4", "png"]

    @property
    def done(self) -> bool:
        return any(all(path.exists() for path in self.paths(ending)) for ending in self.endings)

    def _numbered(self, stem: Path, ending: str) -> list[Path]:
        numbers = [""] if self.n == 1 else [f"-{k + 1}" for k in range(self.n)]
        return [stem.with_name(f"{stem.name}{number}.{ending}") for number in numbers]


def single(
    prompt: str, output: Path | None, kind: str | None, n: int, last_frame: Path | None = None
) -> Target:
    ending = _ending(kind, "--format")
    if last_frame:
        if last_frame.suffix.lower() != ".png" or last_frame.is_dir():
            raise BadInput(f"--save-last-frame writes a PNG, so it must name a .png file, not {last_frame}")
        _writable(last_frame.parent)
    if output is None or output.is_dir():  # choose a name that overwrites nothing
        folder = _writable(output or Path())
        names = (_slug(prompt) + (f"_{k}" if k > 1 else "") for k in itertools.count(1))
        free = (Target(prompt, folder / name, ending, n, last_frame) for name in names)
        return next(t for t in free if not any(p.exists() for e in t.endings for p in t.paths(e)))
    own = output.suffix[1:]
    if ending and FORMATS[ending] != FORMATS.get(own.lower()):
        raise BadInput(f"--format {kind} disagrees with -o {output}")
    _ending(own, f"the ending of -o {output}")
    _writable(output.parent)
    return Target(prompt, output.with_suffix(""), own, n, last_frame)


def in_folder(
    prompts: Sequence[str], folder: Path, kind: str | None, n: int, fields: Mapping[str, Any]
) -> list[Target]:
    """Names depend on the prompt and settings, not the line, so the list may be edited between runs."""
    ending = _ending(kind, "--format")
    if folder.suffix[1:].lower() in FORMATS and not folder.is_dir():
        raise BadInput(f"with --prompts, -o names a folder, not the file {folder}")
    _writable(folder)
    fields = {name: value for name, value in fields.items() if name != "priority"}  # it changes no output
    settings = hashlib.sha256(ascii((sorted(fields.items()), n)).encode()).hexdigest()
    targets, seen = [], Counter[str]()
    for prompt in prompts:
        seen[prompt] += 1
        digest = hashlib.sha256(ascii((prompt, seen[prompt], settings)).encode()).hexdigest()[:10]
        targets.append(Target(prompt, folder / f"{_slug(prompt)}-{digest}", ending, n))
    return targets


def _ending(text: str | None, what: str) -> str | None:
    if text is not None and text.lower() not in FORMATS:
        raise BadInput(f"{what} must be one of {', '.join(FORMATS)}")
    return text and text.lower()


def _slug(prompt: str) -> str:
    return "-".join(re.findall(r"\w+", prompt.lower()))[:40].rstrip("-") or "output"


def _writable(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise BadInput(f"cannot write to {folder.absolute()}")
    return folder
