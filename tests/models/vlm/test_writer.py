"""With one token for each byte, every character, tag and stop string arrives in pieces."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoProcessor

from models.vlm.chat import ChatOutput
from models.vlm.detokenizer import IncrementalDetokenizer
from models.vlm.vocabulary import Vocabulary

ALPHABET = "ab é漢🙂\n"


@pytest.fixture(scope="module")
def vocabulary(checkpoint):
    return Vocabulary(AutoProcessor.from_pretrained(checkpoint("qwen3_5")))


def written(vocabulary, text, stop=(), thinking=False):
    detokenizer, reply = IncrementalDetokenizer(vocabulary, tuple(stop), thinking), ChatOutput()
    for token in vocabulary.encode(text):
        reply.extend(detokenizer.write(token))
    reply.extend(detokenizer.close())
    return reply.reasoning, reply.content


@settings(derandomize=True, deadline=None, database=None)
@given(text=st.text(ALPHABET, max_size=30), stop=st.text(ALPHABET, min_size=1, max_size=3))
def test_the_text_up_to_the_stop_string_comes_out_whole(vocabulary, text, stop):
    assert written(vocabulary, text, [stop]) == ("", text.split(stop)[0])
    assert b"".join(map(vocabulary.bytes_of, vocabulary.encode(text))) == text.encode()


@pytest.mark.parametrize(
    ("text", "thinking", "expected"),
    [
        ("hm. so</think>\n\nYes. More", True, ("hm. so", "Yes")),
        ("\n<think>hm</think> Yes", False, ("hm", "Yes")),
        ("cut off </thi", True, ("cut off </thi", "")),
        ("<thin", False, ("", "<thin")),
        ("Type <think> first", False, ("", "Type <think> first")),
    ],
)
def test_reasoning_is_set_apart_and_not_stopped(vocabulary, text, thinking, expected):
    assert written(vocabulary, text, ["."], thinking) == expected
