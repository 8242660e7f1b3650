"""Fetches and decodes the pictures and videos in a chat request, before the VLM is called."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from fastapi import Request

from deployments.ingress.body import forget_media
from deployments.ingress.schemas.chat import ImageUrl, MessageFields, VideoUrl
from deployments.media.costs import picture_bytes, video_bytes
from deployments.media.pictures import load_picture
from deployments.media.sources import MediaFetcher
from deployments.media.videos import sample_video
from deployments.runtime.budgets import CODECS, PICTURES
from deployments.settings.vlm import VlmSettings
from models.errors import Refused
from models.vlm.chat import (
    FRAME_SIDE,
    PICTURE_SIDE,
    ChatMessage,
    ContentPart,
    ImagePart,
    VideoPart,
    downscale,
)

MAX_SHOWN = 256  # pictures and video frames that one request shows to the VLM
MAX_PIXELS_SHOWN = 64_000_000  # of all of a request's pictures and frames, once shrunk
_BYTES_PER_PIXEL_SHOWN = 4


class MessageReader:
    def __init__(self, sources: MediaFetcher) -> None:
        self._sources = sources

    @contextlib.asynccontextmanager
    async def running(self, _: object) -> AsyncIterator[None]:
        # Not the default pool, which long videos would fill.
        self._threads = ThreadPoolExecutor(4, "media")
        try:
            yield
        finally:
            await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)

    async def read(
        self,
        request: Request,
        sent: list[MessageFields],
        settings: VlmSettings,
        cleanup: contextlib.ExitStack,
    ) -> list[ChatMessage]:
        """The pictures count against the budget until `cleanup` closes. The URLs in `sent` are emptied."""
        links = [link for m in sent for part in m.content if (link := part.image_url or part.video_url)]
        if not links:
            return (await self._read(sent, settings))[0]
        share = await PICTURES.take(self._most_bytes(links, settings))
        cleanup.callback(share.release)
        messages, pixels = await self._read(sent, settings)
        share.shrink(_BYTES_PER_PIXEL_SHOWN * pixels)
        forget_media(request, sum(len(link.url) for link in links))
        for link in links:
            link.url = ""
        return messages

    def _most_bytes(self, links: list[ImageUrl], settings: VlmSettings) -> int:
        """It is taken at once: requests that took it picture by picture could each wait for the others."""
        pixels = sum(
            settings.max_frames * FRAME_SIDE[link.detail] ** 2
            if isinstance(link, VideoUrl)
            else PICTURE_SIDE[link.detail] ** 2
            for link in links
        )
        fetching = max(self._sources.most_bytes(link.url) for link in links)
        return _BYTES_PER_PIXEL_SHOWN * min(pixels, MAX_PIXELS_SHOWN) + fetching

    async def _read(self, sent: list[MessageFields], settings: VlmSettings) -> tuple[list[ChatMessage], int]:
        """Also returns the number of pixels."""
        messages, pixels, shown = [], 0, 0
        for m, message in enumerate(sent):
            parts: list[ContentPart] = []
            for p, part in enumerate(message.content):
                if (link := part.image_url or part.video_url) is None:
                    parts.append(part.text or "")
                    continue
                try:
                    media = await self._load(link, settings)
                except Refused as error:
                    raise Refused(f"messages.{m}.content.{p}.{part.type}: {error}", "messages") from None
                parts.append(media)
                images = media.frames if isinstance(media, VideoPart) else [media.image]
                pixels += sum(image.width * image.height for image in images)
                if (shown := shown + len(images)) > MAX_SHOWN:  # even a tiny picture can cost a whole tile
                    raise Refused(
                        f"there are over {MAX_SHOWN} pictures and frames in all; send fewer", "messages"
                    )
                if pixels > MAX_PIXELS_SHOWN:
                    limit = f"the pictures and frames have over {MAX_PIXELS_SHOWN:,} pixels in all"
                    raise Refused(f"{limit}; send fewer, or use detail: low", "messages")
            role = "system" if message.role == "developer" else message.role
            parts = (
                parts if role == "tool" else _with_name(message.name, parts)
            )  # a tool's name is in its call
            calls = tuple(call.call() for call in message.tool_calls)
            messages.append(ChatMessage(role, parts, calls, message.tool_call_id))
        return messages, pixels

    async def _load(self, link: ImageUrl, settings: VlmSettings) -> ImagePart | VideoPart:
        data, stop = await self._sources.read(link.url), threading.Event()

        def decode() -> ImagePart | VideoPart:
            if isinstance(link, VideoUrl):
                fps = link.fps or settings.video_fps
                return sample_video(data, fps, settings.max_frames, FRAME_SIDE[link.detail], stop)
            return ImagePart(downscale(load_picture(data), PICTURE_SIDE[link.detail]), link.detail)

        size = await asyncio.to_thread(video_bytes if isinstance(link, VideoUrl) else picture_bytes, data)
        try:
            return await CODECS.run(size, decode, self._threads)
        finally:
            stop.set()


def _with_name(name: str | None, parts: list[ContentPart]) -> list[ContentPart]:
    """Chat templates have no place for a speaker's name, so it goes before the text, as in a transcript."""
    if not name:
        return parts
    for index, part in enumerate(parts):
        if isinstance(part, str):
            return [*parts[:index], f"{name}: {part}", *parts[index + 1 :]]
    return [f"{name}:", *parts]
