import asyncio

import httpx
import pytest
from fastapi import Request

from deployments.generation.input_files import as_fields, input_files, without_base64
from deployments.ingress.forms import read_fields
from deployments.ingress.schemas.images import ImageEditFields
from deployments.ingress.schemas.videos import VideoFields
from models.errors import Refused


def read(cut=0, schema=VideoFields, **body):
    sent = httpx.Request("POST", "http://127.0.0.1/v1/videos", **body)
    content = sent.read()

    async def receive():
        return {"type": "http.request", "body": content[: len(content) - cut]}

    headers = [(name.lower(), value) for name, value in sent.headers.raw]
    fields, media = asyncio.run(read_fields(Request({"type": "http", "headers": headers}, receive), schema))
    return fields, as_fields(asyncio.run(without_base64(input_files(media))))


def form(*pairs, **more):
    return read(
        files=[("prompt", (None, "5")), *((k, v if isinstance(v, tuple) else (None, v)) for k, v in pairs)],
        **more,
    )


def test_a_form_and_json_say_the_same():
    pairs = {
        "seed": "9223372036854775807",
        "fps": "12",
        "audio": "False",
        "steps": "",
        "negative_prompt": "true",
    }
    nested = {
        "lora[ink]": "0.5",
        "metadata[shot]": "12",
        "seconds": "4",
        "input_reference": ("a.png", b"\r\n--"),
    }
    sent = {
        "prompt": "5",
        "seed": 2**63 - 1,
        "fps": 12,
        "audio": False,
        "negative_prompt": "true",
        "seconds": "4",
    }
    sent |= {"lora": {"ink": 0.5}, "metadata": {"shot": "12"}, "input_reference": {"image_url": "DQotLQ=="}}
    fields, picture = form(*pairs.items(), *nested.items())
    assert (fields.model_dump(), picture) == (read(json=sent)[0].model_dump(), {"image": b"\r\n--"})
    assert read(json=sent)[1] == picture and fields.seconds == 4
    assert form(("lora", '{"ink": 1}'))[0].lora == {"ink": 1}


def test_curl_may_mislabel_json_or_send_a_plain_form():
    kind = {"content-type": "application/x-www-form-urlencoded"}
    assert read(content=b'{"prompt": "a=b"}', headers=kind)[0].prompt == "a=b"
    assert read(data={"prompt": "é&", "n": "2"})[0].clip_fields() == {"prompt": "é&"}


@pytest.mark.parametrize(
    ("pairs", "said"),
    [
        ([("steps", "2.5")], "whole number, not 2.5"),
        ([("steps", "true")], "whole number, not true"),
        ([("seconds", "nan")], "seconds"),
        ([("seconds", "0")], "above 0"),
        ([("prompt", "again")], "sent twice"),
        ([("lora", "1"), ("lora[a]", "1")], "sent twice"),
        ([("seed", ("seed.txt", b"1"))], "cannot be a file"),
        ([("image", "AAAA"), ("input_reference", ("a.png", b"1"))], "one picture"),
        ([("input_reference[file_id]", "f")], "file_id"),
        ([("input_reference", "http://127.0.0.1/a.png")], "not fetched"),
        ([("metadata[a]", "1"), ("metadata[a][]", "1")], "sent twice"),
        ([("metadata[a][]", "1"), ("metadata[a][b]", "1")], "sent twice"),
        ([("metadata[a][][]", "1")], "send it as JSON text"),
        ([("metadata" + "[a]" * 17, "1")], "nested over 16 deep"),
        ([("mask_image", ("a.png", b"1"))], "mask_image is not supported; send mask"),
        ([("keyframes[0][image]", ("a.png", b"1"))], "keyframes.0.frame is required"),
        ([("keyframes[1][frame]", "1")], "keyframes must be a list"),
        ([("video[idd]", "a")], "video.id is required"),
        ([(f"f{k}", "1") for k in range(300)], "Too many fields"),
    ],
)
def test_refusals(pairs, said):
    with pytest.raises(Refused, match=said):
        form(*pairs)


def test_a_cut_off_form_does_not_run_without_its_last_field():
    with pytest.raises(Refused, match=r"cut off|cannot be read"):
        form(("input_reference", ("a.png", bytes(500))), cut=100)


@pytest.mark.parametrize(
    "pairs",
    [
        [("sigmas", "[1, 0.5]")],
        [("sigmas[]", "1"), ("sigmas[]", "0.5")],
        [("sigmas[0]", "1"), ("sigmas[1]", "0.5")],
    ],
)
def test_a_form_can_hold_a_list(pairs):
    assert form(*pairs)[0].sigmas == [1, 0.5]


@pytest.mark.parametrize(
    ("pairs", "words"),
    [([("sigmas[1]", "1")], "out of order"), ([("sigmas[]", "1"), ("sigmas", "[1]")], "twice")],
)
def test_a_muddled_list_is_refused(pairs, words):
    with pytest.raises(Refused, match=words):
        form(*pairs)


A, B = ("a.png", b"A"), ("b.png", b"B")


@pytest.mark.parametrize(
    ("pairs", "media"),
    [
        ([("video[id]", "12"), ("video[index]", "1")], {"video": {"id": "12", "index": 1}}),
        ([("video", '{"id": "12"}'), ("mask", A), ("image", "")], {"video": {"id": "12"}, "mask": b"A"}),
        ([("reference_images", A), ("reference_images", B)], {"reference_images": [b"A", b"B"]}),
        ([("reference_images[0]", A), ("reference_images[1]", "Qg==")], {"reference_images": [b"A", b"B"]}),
        ([("reference_images", '["QQ=="]')], {"reference_images": [b"A"]}),
        (
            [("keyframes[0][image]", A), ("keyframes[0][frame]", "8"), ("keyframes[0][strength]", "0.5")],
            {"keyframes": [{"image": b"A", "frame": 8, "strength": 0.5}]},
        ),
        (
            [
                (f"keyframes[][{key}]", value)
                for n in "48"
                for key, value in (("image", "QQ=="), ("frame", n))
            ],
            {"keyframes": [{"image": b"A", "frame": n, "strength": 1} for n in (4, 8)]},
        ),
    ],
)
def test_media_in_a_form(pairs, media):
    assert form(*pairs)[1] == media


@pytest.mark.parametrize("name", ["image", "image[]", "images[]"])
def test_an_edits_further_pictures_are_its_references(name):
    assert form((name, A), (name, B), schema=ImageEditFields)[1] == {
        "image": b"A",
        "reference_images": [b"B"],
    }
