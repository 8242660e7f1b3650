"""Decodes a request's picture within the memory budget, and keeps it on the disk while the request waits."""

import asyncio
import contextlib
from collections.abc import Iterator

from PIL import Image

from deployments.generation.exact_size import place_picture
from deployments.generation.resolve import ResolvedRequest
from deployments.media.costs import picture_bytes
from deployments.media.inline import decode_inline
from deployments.media.pictures import load_picture
from deployments.media.stored_picture import OpenSpool, StoredPicture
from deployments.runtime.budgets import CODECS
from models.errors import Refused

MAX_PICTURE_SIDE = 4096  # no model needs more


async def read_picture(image: str | bytes, request: ResolvedRequest, open_spool: OpenSpool) -> StoredPicture:
    def decode() -> StoredPicture:
        with _naming_the_field():
            picture = load_picture(data)
        picture.thumbnail((MAX_PICTURE_SIDE, MAX_PICTURE_SIDE), Image.Resampling.LANCZOS)
        request.model.family.check_picture(request.spec, picture.size)
        if request.crop:
            picture = place_picture(picture, (request.spec.width, request.spec.height), request.crop)
        return StoredPicture.of(picture, open_spool)

    with _naming_the_field():
        data = await asyncio.to_thread(decode_inline, image) if isinstance(image, str) else image
    return await CODECS.run(await asyncio.to_thread(picture_bytes, data), decode)


@contextlib.contextmanager
def _naming_the_field() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise Refused(f"image: {error}", "image") from None
