import json

import pytest

from reelserve.bench.fixtures import EXAMPLE, read_fixtures
from reelserve.files import BadInput

GOOD = {"id": "a", "prompt": "café\u2028au lait", "width": 64, "height": 32, "steps": 4, "guidance_scale": 0}
LINES = [json.dumps(GOOD | {"id": name}, ensure_ascii=False) for name in "ab"]


@pytest.fixture
def read(tmp_path):
    def from_bytes(data):
        (tmp_path / "f.jsonl").write_bytes(data)
        return read_fixtures(tmp_path / "f.jsonl")

    return from_bytes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \r\n\t\r\n\r\n", "\n\ufeff"])
def test_files_as_people_save_them(read, encoding, newline):
    fixtures = read((newline + newline.join(LINES) + newline).encode(encoding))
    assert [(f.id, f.fields) for f in fixtures] == [
        (n, {k: GOOD[k] for k in GOOD if k != "id"}) for n in "ab"
    ]


def test_a_data_frames_export(read):
    [fixture] = read(json.dumps(GOOD | {"id": 7, "width": 64.0, "settings": None, "fps": None}).encode())
    assert (fixture.id, fixture.width, fixture.is_clip) == ("7", 64, False)
    [fixture] = read(json.dumps(GOOD | {"settings": {"best_of": 2.0}}).encode())
    assert json.dumps(fixture.settings) == '{"best_of": 2}'


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (GOOD | {"step": 4}, "unknown key step (did you mean steps?)"),
        ({"id": "c"}, "prompt is required"),
        (GOOD | {"width": "64"}, "width must be a whole number"),
        (GOOD | {"steps": True}, "steps must be a whole number"),
        (GOOD | {"steps": 4.5}, "steps must be a whole number"),
        (GOOD | {"prompt": " "}, "prompt: it is blank"),
        (GOOD | {"fps": float("nan")}, "NaN is not JSON"),
        (GOOD | {"settings": {"seed": 1}}, "seed is set by the benchmark"),
        (GOOD | {"num_frames": 5, "settings": {"output_format": "gif"}}, "checks clips only as mp4"),
        (GOOD | {"settings": {"steps": 1}}, "steps belongs beside settings"),
        (GOOD, "the id 'a' is that of line 1 too"),
        ([GOOD], "one whole JSON object"),
        (b"{", "one whole JSON object"),
        (b'{"id": "c", "id": "d"}', "the key id is given twice"),
        (b"[" * 100_000, "nested too deeply"),
        (LINES[1].replace("\u2028", " ").encode("cp1252"), "save the file as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_names_its_line(read, line, words):
    with pytest.raises(BadInput, match=r"f\.jsonl, line 3: ") as raised:
        read(
            LINES[0].encode() + b"\r\n\r\n" + (line if isinstance(line, bytes) else json.dumps(line).encode())
        )
    assert words in str(raised.value)


def test_an_empty_file_is_refused(read):
    with pytest.raises(BadInput, match="has 0 fixtures"):
        read(b"\xef\xbb\xbf\r\n")


def test_the_example_uses_both_routes():
    assert {fixture.is_clip for fixture in read_fixtures(EXAMPLE)} == {True, False}
