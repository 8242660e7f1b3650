"""The VLM prompts behind `enhance_prompt`, which rewrites a prompt, and `best_of`, which judges clips."""

import re

from PIL.Image import Image

from models.vlm.chat import (
    PICTURE_SIDE,
    ChatMessage,
    ChatOutput,
    ChatRequest,
    ContentPart,
    ImagePart,
    SamplingParams,
    VideoPart,
    downscale,
)

REWRITE_TOKENS = 160  # one paragraph, which fits every family's text encoder


def rewrite_request(prompt: str, first_frame: Image | None, still: bool) -> ChatRequest:
    """Asks for a more detailed prompt. Decoding is greedy, so that a seeded request stays reproducible."""
    medium, motion = ("picture", "") if still else ("video", "how things move, ")
    parts: list[ContentPart] = []
    if first_frame:
        parts += [
            ImagePart(downscale(first_frame, PICTURE_SIDE["low"]), "low"),
            f"The {medium} starts from this. ",
        ]
    parts.append(
        f"Here is an idea for a {medium}: {prompt}\n"
        f"Describe that {medium} in one paragraph of at most 80 words: the subject, {motion}the setting, "
        "the light and the camera. Keep everything in the idea. Reply with the description only."
    )
    sampling = SamplingParams(temperature=0, repetition_penalty=1.1)
    messages = [ChatMessage("user", parts)]
    return ChatRequest(messages, sampling, REWRITE_TOKENS, thinking=False, settings_optional=True)


def rewritten_prompt(reply: ChatOutput) -> str:
    """The reply on one line. If the token limit cut its last sentence short, that sentence is dropped."""
    text = " ".join(reply.content.split())
    if reply.finish_info and reply.finish_info.reason == "length" and (whole := re.match(r".*[.!?。]", text)):
        return whole[0]
    return text


def judge_messages(prompt: str, clip: VideoPart) -> list[ChatMessage]:
    medium, shown = ("picture", ImagePart(clip.frames[0])) if len(clip.frames) == 1 else ("video", clip)
    return [ChatMessage("user", [shown, f'Does this {medium} show "{prompt}"? Answer Yes or No.'])]
