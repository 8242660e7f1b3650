import base64
from urllib.parse import quote

import pytest

from deployments.media.inline import decode_inline
from models.errors import Refused

DATA = bytes(range(256))
ENCODED = base64.b64encode(DATA).decode()


@pytest.mark.parametrize(
    "text",
    [
        ENCODED,
        ENCODED.rstrip("="),
        base64.encodebytes(DATA).decode(),
        base64.urlsafe_b64encode(DATA).decode(),
        f"data:image/png;base64,{ENCODED}",
        f"DATA:video/webm;codecs=vp8;BASE64,{quote(ENCODED)}",
        f"data:video/webm;codecs=vp8,opus;base64,{ENCODED}",
        f"data:,{quote(DATA)}",
    ],
    ids=["bare", "unpadded", "wrapped", "url-safe", "data-url", "escaped", "media-recorder", "percent"],
)
def test_every_spelling_gives_the_bytes(text):
    assert decode_inline(text) == DATA


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("data:image/png;base64,", "empty"),
        ("data:image/png;base64", "comma"),
        ("data:image/png;base64,@@@@", "base64"),
        ("picture.png", "base64"),
        ("é\ud800", "base64"),
    ],
    ids=range(6),
)
def test_anything_else_is_refused(text, cause):
    with pytest.raises(Refused, match=cause):
        decode_inline(text)
