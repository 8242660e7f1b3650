"""Turns chat messages into the model's input tensors, with its own chat template and processor."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers.video_utils import VideoMetadata

from models.errors import Refused
from models.vlm.chat import ChatMessage, ContentPart, ImagePart, VideoPart
from models.vlm.image_tiles import resize_for_processor
from models.vlm.vocabulary import Vocabulary

MAX_ASPECT = 200  # Qwen's limit; a little above it, other processors round the short side down to zero


@dataclass(frozen=True)
class ModelInputs:
    inputs: dict[str, Any]  # the processor's output, on the CPU
    ids: list[int]
    thinking: bool  # the prompt ends with an opening thinking tag, so the reply starts as reasoning


class InputProcessor:
    """Applies the chat template and the processor. Not thread-safe."""

    def __init__(self, model: Any, processor: Any, vocabulary: Vocabulary) -> None:
        self._processor, self._vocabulary = processor, vocabulary
        self._model_inputs = inspect.signature(model.forward).parameters
        self._has_thinking_switch = "enable_thinking" in str(processor.chat_template)
        self._knows_video = bool(getattr(processor, "video_processor", None)) and self._template_has_video()

    def build(self, messages: list[ChatMessage], thinking: bool | None) -> ModelInputs:
        if not self._takes_as_video(messages):
            messages = [
                ChatMessage(m.role, [p for part in m.parts for p in _video_as_frames(part)]) for m in messages
            ]
        parts = [part for message in messages for part in message.parts]
        media = self._pictures([part for part in parts if isinstance(part, ImagePart)])
        media |= self._videos([part for part in parts if isinstance(part, VideoPart)])
        text, thinking = self._text(messages, thinking)
        bos = self._processor.tokenizer.bos_token
        try:
            inputs = self._processor(
                text=[text],
                add_special_tokens=not (bos and text.startswith(bos)),
                return_tensors="pt",
                **media,
            )
        except ValueError as error:
            raise Refused(f"the model cannot take these messages: {error}", "messages") from None
        return ModelInputs(dict(inputs), inputs["input_ids"][0].tolist(), thinking)

    def _text(self, messages: list[ChatMessage], thinking: bool | None) -> tuple[str, bool]:
        switch = {"enable_thinking": thinking} if self._has_thinking_switch and thinking is not None else {}
        try:
            text = self._render([{"role": m.role, "content": self._content(m)} for m in messages], **switch)
        except TemplateError as error:
            raise Refused(f"the model's chat template refuses these messages: {error}", "messages") from None
        tags = self._vocabulary.thinking_tags
        opened = tags is not None and text.rstrip().endswith(tags[0])
        if thinking and not (opened or self._has_thinking_switch):
            raise Refused("this model has no thinking mode; leave enable_thinking out", "enable_thinking")
        # This model always thinks, so turn that off by closing the thinking tag at once.
        if tags and opened and thinking is False:
            return f"{text}\n{tags[1]}\n\n", False
        return text, opened

    def _render(self, conversation: list[dict[str, Any]], **switch: bool) -> str:
        return self._processor.apply_chat_template(conversation, add_generation_prompt=True, **switch)

    def _content(self, message: ChatMessage) -> list[dict[str, str]]:
        content, before = [], ""
        for part in message.parts or [""]:
            if isinstance(part, str):
                text = self._vocabulary.escape(part, before)
                before += text
                content.append({"type": "text", "text": text})
            else:
                content.append({"type": "image" if isinstance(part, ImagePart) else "video"})
        return content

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


def _video_as_frames(part: ContentPart) -> list[ContentPart]:
    """Replaces a video with its frames as images, each preceded by its timestamp."""
    if not isinstance(part, VideoPart):
        return [part]
    parts: list[ContentPart] = [f"A video of {part.duration:.2f} seconds."]
    for time, frame in zip(part.times, part.frames, strict=True):
        parts += [f"\nFrame at {time:.2f} seconds:", ImagePart(frame, "low")]
    return [*parts, "\n\n"]


def _check_aspect_ratio(width: int, height: int) -> None:
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise Refused(
            f"a picture of {width}x{height} is too thin: the short side must be at least "
            f"1/{MAX_ASPECT} of the long one",
            "messages",
        )
