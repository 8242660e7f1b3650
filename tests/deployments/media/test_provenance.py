import hashlib
import io
import re
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from PIL import Image

from deployments.media.provenance import Provenance, save_picture
from deployments.media.videos import sample_video
from tests.deployments.media.samples import PIXELS, played, ramp, saved, write_clip

IPTC = "{http://iptc.org/std/Iptc4xmpExt/2008-02-29/}"
GENERATED = "http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia"
MODEL = "acme/<模型> & co"
AWKWARD = '</x> ]]> &amp; "é" 猫 قطة 🐈\r\n<?xpacket end="w"?>'
LONG = "猫&🐈x" * 25_000
PROMPTS = pytest.mark.parametrize(
    ("prompt", "stored"),
    [(None, None), (AWKWARD, AWKWARD), ("a\0b\ud800c\x1b", "a\ufffdb\ufffdc\ufffd"), (LONG, LONG)],
    ids=["none", "awkward", "unwritable", "long"],
)


def assert_xmp(xmp, prompt):
    root = ElementTree.fromstring(xmp)
    found = [
        root.findtext(f".//{IPTC}{n}") for n in ("DigitalSourceType", "AISystemUsed", "AIPromptInformation")
    ]
    assert found == [GENERATED, MODEL, prompt]


def assert_comment(comment):
    assert "generated" in comment
    assert MODEL in comment


@PROMPTS
@pytest.mark.parametrize("name", ["png", "jpeg", "webp"])
def test_a_still_says_where_it_came_from(name, prompt, stored):
    file = io.BytesIO()
    save_picture(Image.fromarray(PIXELS), file, name, 70, Provenance(MODEL, prompt))
    picture, plain = Image.open(file), saved(Image.fromarray(PIXELS), name, quality=70)
    np.testing.assert_array_equal(picture, Image.open(io.BytesIO(plain)))
    if name == "png":
        assert_comment(picture.text["Comment"])
        assert picture.text.get("Description") == stored
    if name == "jpeg":
        assert_comment(picture.info["comment"].decode())
    if name == "jpeg" and prompt == LONG:
        parts = [body[35:] for _, body in picture.applist if body.startswith(b"http://ns.adobe.com/xmp/ext")]
        extension = b"".join(part[40:] for part in parts)
        digest = hashlib.md5(extension).hexdigest().upper().encode()
        assert {part[:36] for part in parts} == {digest + len(extension).to_bytes(4)}
        assert all(extension[int.from_bytes(part[36:40]) :].startswith(part[40:]) for part in parts)
        assert digest in picture.info["xmp"]
        assert ElementTree.fromstring(extension).findtext(f".//{IPTC}AIPromptInformation") == stored
        stored = None
    assert_xmp(picture.info["xmp"], stored)


@PROMPTS
@pytest.mark.parametrize("name", ["mp4", "webm", "gif", "webp"])
def test_a_clip_says_where_it_came_from(tmp_path, name, prompt, stored):
    data = write_clip(tmp_path, name, ramp(2), tags=Provenance(MODEL, prompt))
    assert len(played(data, name)[0]) == len(sample_video(data, 10, 4, 64).frames) == 2
    if name == "webp":
        assert_xmp(Image.open(io.BytesIO(data)).info["xmp"], stored)
    elif name == "gif":
        comment, _, rest = Image.open(io.BytesIO(data)).info["comment"].decode().partition("\nPrompt: ")
        assert_comment(comment)
        assert rest == (stored or "")
        assert_xmp(re.search(b"XMP DataXMP(.*?)\x01\xff\xfe", data, re.DOTALL)[1], stored)
    else:
        with av.open(io.BytesIO(data), options={"export_xmp": "1"}) as file:
            tags = {key.lower(): value for key, value in file.metadata.items()}
        assert_comment(tags["comment"])
        assert tags.get("description") == stored
        if name == "mp4":
            assert_xmp(tags["xmp"].encode(), stored)
        else:
            assert tags["digital_source_type"] == GENERATED
