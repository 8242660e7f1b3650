import pytest

from models.vlm import assist_prompts
from models.vlm.chat import ChatOutput, FinishInfo, ImagePart, SamplingParams, VideoPart
from tests.models.vlm.asking import noise, video


def test_the_rewriter_sees_the_input_picture():
    shown, *_, text = (
        assist_prompts.rewrite_request("a cat", noise(0, 1024, 512), still=False).messages[0].parts
    )
    assert shown.image.size == (512, 256)
    assert "a cat" in text


@pytest.mark.parametrize(
    ("content", "reason", "expected"),
    [
        (" One.\nTwo. Thr", "length", "One. Two."),
        ("One. Two", "stop", "One. Two"),
        ("No end", "length", "No end"),
    ],
)
def test_only_a_cut_off_sentence_is_dropped(content, reason, expected):
    assert (
        assist_prompts.rewritten_prompt(
            ChatOutput(content, finish_info=FinishInfo(reason, 1, 1, SamplingParams(), "float32"))
        )
        == expected
    )


def test_one_frame_is_judged_as_a_picture():
    assert isinstance(assist_prompts.judge_messages("a cat", video([0], 1))[0].parts[0], ImagePart)
    assert isinstance(assist_prompts.judge_messages("a cat", video([0, 1], 2))[0].parts[0], VideoPart)
