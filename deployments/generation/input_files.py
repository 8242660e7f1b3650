"""Lists the files in a request's media fields, and puts such a list back into fields."""

import asyncio
import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from deployments.media.inline import decode_inline
from models.errors import Refused
from models.spec.tasks import Role

# In this order the stages get them. The first one that a request has is the one that its size may follow.
MEDIA_FIELDS: tuple[Role, ...] = (
    *("video", "control_video", "image", "keyframes", "last_image", "mask", "reference_images"),
)
LIST_FIELDS = ("keyframes", "reference_images")
VIDEO_FIELDS = ("video", "control_video")


@dataclass(frozen=True)
class InputFile:
    role: Role
    # Base64 or a result's id as it was sent, and later bytes or a path. Only the last two can be decoded.
    source: Any
    frame: int = 0
    strength: float = 1.0


def input_files(sent: Mapping[str, Any]) -> list[InputFile]:
    files: list[InputFile] = []
    for role in filter(sent.__contains__, MEDIA_FIELDS):
        for entry in sent[role] if role in LIST_FIELDS else [sent[role]]:
            if role == "keyframes":
                files.append(InputFile(role, entry["image"], entry["frame"], entry.get("strength", 1.0)))
            else:
                files.append(InputFile(role, entry))
    return files


def as_fields(files: Iterable[InputFile]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for file in files:
        entry = file.source
        if file.role == "keyframes":
            entry = {"image": file.source, "frame": file.frame, "strength": file.strength}
        fields[file.role] = [*fields.get(file.role, ()), entry] if file.role in LIST_FIELDS else entry
    return fields


def without_media(sent: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in sent.items() if name not in MEDIA_FIELDS}


async def without_base64(files: Iterable[InputFile]) -> list[InputFile]:
    """The same files, with bytes in place of text."""

    async def decoded(file: InputFile) -> InputFile:
        if not isinstance(file.source, str):
            return file
        with naming_the_field(file.role):
            if re.match("https?://", file.source):
                raise Refused("a URL is not fetched; send the file, a data URL or a result's id")
            return replace(file, source=await asyncio.to_thread(decode_inline, file.source))

    return [await decoded(file) for file in files]


@contextlib.contextmanager
def naming_the_field(role: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise Refused(f"{role}: {error}", role) from None
