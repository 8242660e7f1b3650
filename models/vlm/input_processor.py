"""Turns chat messages into the model's input tensors, with its own chat template and processor."""

import hashlib
import inspect
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers.video_utils import VideoMetadata

from models.errors import Refused
from models.vlm.chat import ChatMessage, ImagePart, Tool, ToolCall, VideoPart, video_as_frames
from models.vlm.image_tiles import resize_for_processor
from models.vlm.instructions import tool_turns_as_text
from models.vlm.media_features import SEPARABLE, MediaItem
from models.vlm.vocabulary import Vocabulary

MAX_ASPECT = 200  # Qwen's limit; a little above it, other processors round the short side down to zero


@dataclass(frozen=True)
class ModelInputs:
    inputs: dict[str, Any]  # the processor's output, on the CPU
    ids: list[int]
    thinking: bool  # the prompt ends with an opening thinking tag, so the reply starts as reasoning
    media: list[MediaItem] | None  # None if the prompt can only be read whole, and so is never cached
    rewritten_tokens: int  # those at the end that the next turn will write differently

    @cached_property
    def keys(self) -> np.ndarray:
        """What the prefix cache compares: the ids, with a piece of a digest for each placeholder."""
        keys = np.array(self.ids, dtype=np.int64)
        for item in self.media or []:
            pieces = np.frombuffer(item.digest, dtype=np.int64) | np.int64(-(2**63))  # negative, unlike an id
            keys[item.places] = np.resize(pieces, len(item.places))
        return keys


class InputProcessor:
    """Applies the chat template and the processor. Not thread-safe."""

    def __init__(self, model: Any, processor: Any, vocabulary: Vocabulary) -> None:
        self._config, self._processor, self._vocabulary = model.config, processor, vocabulary
        self._model_inputs = inspect.signature(model.forward).parameters
        self._has_thinking_switch = "enable_thinking" in str(processor.chat_template)
        self._knows_video = bool(getattr(processor, "video_processor", None)) and self._template_has_video()

    @cached_property
    def knows_tools(self) -> bool:
        """Whether the chat template shows tools, calls and their results."""
        messages = [
            ChatMessage("user", ["?"]),
            ChatMessage("assistant", [], (ToolCall("a" * 9, "probe_call", "{}"),)),
            ChatMessage("tool", ["probe_result"], tool_call_id="a" * 9),
        ]
        try:
            text = self._render(list(map(self._turn, messages)), tools=[Tool("probe_tool").definition])
        except (TemplateError, TypeError):
            return False
        return all(f"probe_{part}" in text for part in ("tool", "call", "result"))

    def build(
        self, messages: list[ChatMessage], thinking: bool | None, tools: Sequence[Tool] = ()
    ) -> ModelInputs:
        if any(message.tool_calls for message in messages) and not self.knows_tools:
            messages = tool_turns_as_text(messages)
        if not self._takes_as_video(messages):
            messages = [replace(m, parts=[p for q in m.parts for p in video_as_frames(q)]) for m in messages]
        shown = [part for message in messages for part in message.parts if not isinstance(part, str)]
        media = self._pictures([part for part in shown if isinstance(part, ImagePart)])
        media |= self._videos([part for part in shown if isinstance(part, VideoPart)])
        text, rewritten, thinking = self._text(messages, thinking, tools)
        inputs = self._process(text, media)
        items = self._separate(shown, media, inputs)
        if items and len(items) > 1:  # each item has its own copy
            inputs = {name: value for name, value in inputs.items() if "pixel_values" not in name}
        return ModelInputs(
            inputs, inputs["input_ids"][0].tolist(), thinking, items, self._vocabulary.count(rewritten)
        )

    def _process(self, text: str, media: dict[str, Any]) -> dict[str, Any]:
        bos = self._processor.tokenizer.bos_token
        add_bos = not (bos and text.startswith(bos))
        try:
            return dict(
                self._processor(text=[text], add_special_tokens=add_bos, return_tensors="pt", **media)
            )
        except ValueError as error:
            raise Refused(f"the model cannot take these messages: {error}", "messages") from None

    def _separate(
        self, shown: list[ImagePart | VideoPart], media: dict[str, Any], inputs: dict[str, Any]
    ) -> list[MediaItem] | None:
        """Processes each picture and video alone, and finds its placeholders in the whole prompt."""
        if self._config.model_type not in SEPARABLE:
            # With token types, as in PaliGemma, a token may attend to later ones.
            return None if shown or "token_type_ids" in inputs else []
        placeholders = {kind: getattr(self._config, f"{kind}_token_id", None) for kind in ("image", "video")}
        ids = inputs["input_ids"][0].numpy()
        unclaimed = {kind: np.flatnonzero(ids == token) for kind, token in placeholders.items()}
        pictures, items = iter(media.get("images", [[]])[0]), []
        for part in shown:
            if isinstance(part, ImagePart):
                frames, settings = [next(pictures)], media["images_kwargs"]
                own = {"images": [frames], "images_kwargs": settings}
            else:
                frames, settings = part.frames, (part.times, part.duration)
                own = self._videos([part])
            alone = inputs
            if len(shown) > 1:
                alone = self._process(self._render([self._turn(ChatMessage("user", [part]))]), own)
            kind = "video" if "pixel_values_videos" in alone else "image"
            count = int((alone["input_ids"] == placeholders[kind]).sum()) if placeholders[kind] else 0
            if not 0 < count <= len(unclaimed[kind]):
                return None
            places, unclaimed[kind] = np.split(unclaimed[kind], [count])
            items.append(MediaItem(_digest(frames, settings), kind, alone, places))
        return None if any(map(len, unclaimed.values())) else items

    def _text(
        self, messages: list[ChatMessage], thinking: bool | None, tools: Sequence[Tool]
    ) -> tuple[str, str, bool]:
        """The prompt, its end that the next turn rewrites, and whether the reply starts as reasoning."""
        options: dict[str, Any] = {}
        if self._has_thinking_switch and thinking is not None:
            options["enable_thinking"] = thinking
        if tools:
            options["tools"] = [self._vocabulary.escape_json(tool.definition) for tool in tools]
        conversation = list(map(self._turn, messages))
        try:
            text = self._render(conversation, **options)
        except TemplateError as error:
            raise Refused(f"the model's chat template refuses these messages: {error}", "messages") from None
        tags = self._vocabulary.thinking_tags
        opened = tags is not None and text.rstrip().endswith(tags[0])
        if thinking and not (opened or self._has_thinking_switch):
            raise Refused("this model has no thinking mode; leave enable_thinking out", "enable_thinking")
        # This model always thinks, so turn that off by closing the thinking tag at once.
        if tags and opened and thinking is False:
            text, opened = f"{text}\n{tags[1]}\n\n", False
        return text, self._rewritten_end(text, conversation, options), opened

    def _rewritten_end(self, text: str, conversation: list[dict[str, Any]], options: dict[str, Any]) -> str:
        """The end of `text` that the next turn will not repeat, such as an empty pair of thinking tags."""
        reply = self._turn(ChatMessage("assistant", ["."]))
        try:
            later = self._render([*conversation, reply, conversation[-1]], **options)
        except TemplateError:
            return ""
        return text[len(os.path.commonprefix([text, later])) :]  # noqa: RUF071 (they are not paths)

    def _render(self, conversation: list[dict[str, Any]], **options: Any) -> str:
        return self._processor.apply_chat_template(conversation, **{"add_generation_prompt": True} | options)

    def _turn(self, message: ChatMessage) -> dict[str, Any]:
        content, before = [], ""
        for part in message.parts or [""]:
            if isinstance(part, str):
                text = self._vocabulary.escape(part, before)
                before += text
                content.append({"type": "text", "text": text})
            else:
                content.append({"type": "image" if isinstance(part, ImagePart) else "video"})
        calls = [
            call.as_openai | {"function": {"name": call.name, "arguments": json.loads(call.arguments)}}
            for call in message.tool_calls
        ]
        extras = {"tool_calls": calls, "tool_call_id": message.tool_call_id}
        extras = self._vocabulary.escape_json({name: value for name, value in extras.items() if value})
        return {"role": message.role, "content": content, **extras}

    def _template_has_video(self) -> bool:
        try:
            text = self._render([{"role": "user", "content": [{"type": "video"}]}])
        except TemplateError:
            return False
        return getattr(self._processor, "video_token", "<video>") in text

    def _takes_as_video(self, messages: list[ChatMessage]) -> bool:
        """Whether videos can be passed as videos rather than as separate frames.

        Many processors mix up, or cannot stack, a video together with other media.
        """
        kinds = [type(part) for message in messages for part in message.parts]
        if not self._knows_video:
            return False
        if "video_grid_thw" in self._model_inputs:
            return True
        return kinds.count(VideoPart) == 1 and (
            ImagePart not in kinds or "pixel_values_videos" in self._model_inputs
        )

    def _pictures(self, pictures: list[ImagePart]) -> dict[str, Any]:
        if not pictures:
            return {}
        for picture in pictures:
            _check_aspect_ratio(*picture.image.size)
        images, options = resize_for_processor(pictures, self._processor.image_processor)
        return {"images": [images], "images_kwargs": options}

    def _videos(self, videos: list[VideoPart]) -> dict[str, Any]:
        if not videos:
            return {}
        temporal_patch = getattr(self._processor.video_processor, "temporal_patch_size", 1)
        arrays, metadata = [], []
        for video in videos:
            width, height = video.frames[0].size
            _check_aspect_ratio(width, height)
            padding = -len(video.frames) % temporal_patch
            arrays.append(np.stack([np.asarray(f) for f in video.frames + video.frames[-1:] * padding]))
            # Processors compute timestamps as frame index / fps. Claiming 1000 fps lets an index express any
            # time, to the millisecond.
            milliseconds = [round(time * 1000) for time in video.times + video.times[-1:] * padding]
            length = max(1, round(video.duration * 1000))
            metadata.append(
                VideoMetadata(length, 1000, width, height, video.duration, frames_indices=milliseconds)
            )
        options = {
            "video_metadata": metadata,
            "do_sample_frames": False,
            "input_data_format": "channels_last",
        }
        return {"videos": arrays, "videos_kwargs": options}


def _digest(frames: list[Any], settings: object) -> bytes:
    digest = hashlib.sha256(repr((settings, [(frame.mode, frame.size) for frame in frames])).encode())
    for frame in frames:
        digest.update(frame.tobytes())
    return digest.digest()


def _check_aspect_ratio(width: int, height: int) -> None:
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise Refused(
            f"a picture of {width}x{height} is too thin: the short side must be at least "
            f"1/{MAX_ASPECT} of the long one",
            "messages",
        )
