"""What a VLM is asked in order to improve a generated clip."""

import re

from PIL.Image import Image

from models.vlm.chat import PICTURE_SIDE, Chat, Message, Part, Picture, Reply, Sampling, Video, shrink

REWRITE_TOKENS = 160  # a paragraph, which every family's text encoder can take


def rewriting(prompt: str, first_frame: Image | None, still: bool) -> Chat:
    """Greedy, so that a request with a seed can be repeated."""
    medium, motion = ("picture", "") if still else ("video", "how things move, ")
    parts: list[Part] = []
    if first_frame:
        parts += [
            Picture(shrink(first_frame, PICTURE_SIDE["low"]), "low"),
            f"The {medium} starts from this. ",
        ]
    parts.append(
        f"Here is an idea for a {medium}: {prompt}\n"
        f"Describe that {medium} in one paragraph of at most 80 words: the subject, {motion}the setting, "
        "the light and the camera. Keep everything in the idea. Reply with the description only."
    )
    sampling = Sampling(temperature=0, repetition_penalty=1.1)
    return Chat([Message("user", parts)], sampling, REWRITE_TOKENS, thinking=False)


def rewritten(reply: Reply) -> str:
    """On one line, and without a last sentence that the token limit cut off."""
    text = " ".join(reply.content.split())
    if reply.ending and reply.ending.reason == "length" and (whole := re.match(r".*[.!?。]", text)):
        return whole[0]
    return text


def judging(prompt: str, clip: Video) -> list[Message]:
    medium, shown = ("picture", Picture(clip.frames[0])) if len(clip.frames) == 1 else ("video", clip)
    return [Message("user", [shown, f'Does this {medium} show "{prompt}"? Answer Yes or No.'])]
