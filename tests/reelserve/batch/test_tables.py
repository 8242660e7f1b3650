"""A table gives the same requests however a spreadsheet saved it, or a message with the cause."""

import re
from pathlib import Path

import pytest

from reelserve.batch import tables
from reelserve.batch.rows import requests_of
from reelserve.files import BadInput

EXPECTED = [("a cat, café", {"seed": 5, "guidance_scale": 7.5, "audio": False}), ("a dog", {})]
HEADER, CAT = "prompt,seed,guidance_scale,audio", '"a cat, café",5,7.5,false'


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", **defaults):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return requests_of(tables.read_table(path), {"n": 1} | defaults)

    return read


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        (f"{HEADER}\n{CAT}\na dog,,,\n", [2, 3]),
        (f"\ufeff{HEADER}\r\n{CAT}\r\na dog", [2, 3]),
        (f"```csv\n{HEADER}\n{CAT}\na dog\n```", [3, 4]),
        (f"{HEADER}\r{CAT}\ra dog\r", [2, 3]),
        ("prompt;seed;guidance_scale;audio\na cat, café;5,0;7,5;FALSCH\na dog;;;\n", [2, 3]),
        ("prompt\tseed\tguidance_scale\taudio\na cat, café\t5.0\t7.50\tFALSE\na dog\t\t\t\n", [2, 3]),
        ("\ufeffsep=|\r\nprompt|seed|guidance_scale|audio\na cat, café|'5|7.5|0\na dog\n", [2, 3]),
        (' Prompt , SEED ,Guidance Scale,Audio\u00a0\n "a cat, café", 5 , "7,5", no\n a dog , \n', [2, 3]),
        (f"{HEADER},,\n,,,,,\n{CAT},,\n\na dog,,,,,\n,,,,,\n", [3, 5]),
        (f'Prompt\n"Spring; shots,\nday 2",,,\n\n{HEADER}\n{CAT}\na dog,,,\n', [5, 6]),
        (f',{HEADER},notes\n0,{CAT},"two\nlines"\n1,a dog,,,,\n', [2, 3]),
        (f"{HEADER}\n{CAT}\n\ufeff{HEADER}\na dog,,,\n", [2, 4]),
    ],
)
def test_every_export_gives_the_same_requests_and_the_spreadsheets_row_numbers(read, text, numbers):
    requests = read(text)
    assert [(each.prompt, each.fields) for each in requests.valid] == EXPECTED and not requests.faults
    assert [each.row.number for each in requests.valid] == numbers
    assert type(requests.valid[0].fields["seed"]) is int


def test_jsonl_takes_typed_values_and_text_alike(read):
    cat = '{"Prompt": "a cat, café", "seed": 5.0, "guidance_scale": "7,5", "audio": false}'
    requests = read(f'\ufeff{cat}\r\n\r\n{{"prompt": "a dog", "seed": NaN, "audio": null}}', "t.JSONL")
    assert [(each.prompt, each.fields) for each in requests.valid] == EXPECTED
    [row] = read('{"prompt": "a\u2028b", "negative_prompt": ""}', "t.jsonl", negative_prompt="x").valid
    assert (row.prompt, row.fields) == ("a\u2028b", {"negative_prompt": ""})


def test_in_a_table_of_one_column_a_comma_is_text(read):
    requests = read('prompt\na cat, sitting; still\n"a ""dog"",\r\nrunning"\n')
    assert [each.prompt for each in requests.valid] == ["a cat, sitting; still", 'a "dog",\nrunning']


@pytest.mark.parametrize(
    ("column", "cell", "fields"),
    [
        ("size", "832 \u00d7 480", {"width": 832, "height": 480}),
        ("Frames", "81", {"num_frames": 81}),
        ("seed", "9223372036854775807", {"seed": 2**63 - 1}),
        ("seed", "1.234.567", {"seed": 1234567}),
        ("width", "1,024", {"width": 1024}),
        ("seed", "12\u202f000", {"seed": 12000}),
        ("fps", "\uff17\uff0e\uff15", {"fps": 7.5}),
        ("seed", "0", {"seed": 0}),
        ("acceleration", "Fast", {"acceleration": "fast"}),
        ("sigmas", "[1, 0.5]", {"sigmas": [1, 0.5]}),
        ("lora", "ink:0,8, glow", {"lora": {"ink": 0.8, "glow": 1}}),
        ("lora", '{"ink": 2}', {"lora": {"ink": 2}}),
        ("negative prompt", "5", {"negative_prompt": "5"}),
    ],
)
def test_a_cell_is_read_as_its_fields_type(read, column, cell, fields):
    assert read(f"prompt\t{column}\nx\t{cell}").valid[0].fields == fields


@pytest.mark.parametrize(
    ("column", "cell", "words"),
    [
        ("seed", "1.2E+15", "rounded by a spreadsheet; format the column as text"),
        ("seed", "1,23457E+11", "rounded"),
        ("seed", "1.000", "ambiguous"),
        ("seed", "9" * 5000, "at most 19 digits"),
        ("steps", "2.5", "whole number"),
        ("fps", "07. Mai", "if it became a date"),
        ("fps", "nan", "must be a number"),
        ("audio", "maybe", "TRUE or FALSE"),
        ("negative_prompt", "#NAME?", "error value"),
        ("size", "big", "WIDTHxHEIGHT"),
        ("size\twidth", "64x64\t32", "width is 32 but size says 64"),
        ("format", "avi", "one of mp4"),
        ("mask", "none.png", "mask: there is no file"),
        ("video", "https://example.com/a.mp4", "is not fetched"),
        ("video", '{"id": 1', "not valid JSON"),
        ("keyframes", "a.png", "FRAME=FILE"),
        ("reference_images", '["a.png", null]', "names a file"),
        ("n", "1000000000", "from 1 to 16"),
        ("image", "none.png", "there is no file"),
        ("image", ".", "there is no file"),
        ("lora", "ink:much", "as in ink:0.8"),
        ("sigmas", "1 0.5", "must be JSON"),
        ("seed", "1\t2", "3 cells but the header has 2; put double quotes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_cell_is_a_fault_of_its_row_alone(read, column, cell, words):
    requests = read(f"prompt\t{column}\ngood\nx\t{cell}\n\t1")
    assert [each.prompt for each in requests.valid] == ["good"]
    assert words in requests.faults[3] and "the prompt is empty" in requests.faults[4]


def test_a_row_of_totals_is_not_run(read):
    assert "row of totals" in read("prompt,steps\na,2\nTotal,2\n").faults[3]
    assert not read("prompt,steps\nTotal,2\ntotal eclipse,2\n").faults


def test_a_json_array_is_refused_once(read):
    with pytest.raises(BadInput, match="is a JSON array; write one object on each line"):
        read('[\n{"prompt": "a"},\n{"prompt": "b"}\n]', "t.jsonl")


def test_each_bad_line_of_jsonl_is_named(read):
    lines = {
        '{"prompt": "a",}': "not JSON",
        '["a"]': "one JSON object",
        '{"prompt": "a", "prompt": "b"}': "duplicates",
        '{"prompt": "a", "frames": 1, "Num Frames": 2}': "duplicates",
        '{"prompt": "a", "seed": 1.2e15}': "rounded",
        '{"prompt": ["a"]}': "must be text",
        "[" * 200_000: "not JSON",
    }
    faults = read("\n".join(lines), "t.jsonl").faults
    assert [words in faults[number] for number, words in enumerate(lines.values(), 1)] == [True] * len(lines)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            "prompt\ncafé".encode("cp1252"),
            'line 2: this is not UTF-8 text; save it as UTF-8 (in Excel, choose "',
        ),
        ("prompt\nx".encode("utf-16"), "not UTF-8"),
        ("prompt\nx".encode("utf-16-le"), "not UTF-8"),
        (
            "prompt,seed,Seed\nx,1,2",
            "row 1: 'seed' and 'Seed' are duplicates of one column; remove or rename",
        ),
        ("promt,seed\nx,1", "rename the column 'promt'"),
        ("a cat\na dog", "name the file .txt"),
        ("", "is empty"),
        ("prompt,seed\n,\n", "no rows"),
        ('prompt,seed\na,1\n"b,2\nc,3\n', "row 3: a cell starts with a double quote"),
        ("prompt\n" + "x" * 100_001, "row 2: a cell is over the limit of 100,000"),
        ("prompt\n" + "x" * 200_000, "row 2: a cell is over the limit of 100,000"),
        ("prompt" + "," * 1_000_000, "a line over the limit"),
        ("prompt\n" + "x\n" * 100_001, "limit of 100,000 rows"),
        ("prompt" + "\n" * 2_000_001, "limit of 2,000,000 lines"),
        ("prompt," + ",".join(f"c{k}" for k in range(256)) + "\nx" + ",1" * 256, "limit of 256 columns"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_file_that_cannot_be_read_gets_the_cause_and_the_cure(read, content, words):
    with pytest.raises(BadInput, match=re.escape(words)):
        read(content)


def test_options_fill_empty_cells_and_give_way_to_a_cell_that_says_the_same(read):
    defaults = {"steps": 4, "num_frames": 9, "fps": 8.0}
    text = "prompt;steps;sigmas;seconds;format\na\nb;2\nc;;[1];2\nd;;;;PNG"
    assert [each.fields for each in read(text, **defaults).valid] == [
        defaults,
        defaults | {"steps": 2},
        {"sigmas": [1], "seconds": 2, "fps": 8},
        {"steps": 4},
    ]


def test_a_pictures_path_starts_at_the_table(read, tmp_path):
    (tmp_path / "in").mkdir()
    (picture := Path(tmp_path, "in/a b.png")).write_bytes(b"1")
    requests = read(f"prompt,image\nx,in\\a b.png\nx,./in/a b.png\nx,{picture}")
    assert [each.fields["image"] for each in requests.valid] == [picture] * 3


def test_every_input_is_a_column_and_a_changed_file_changes_its_rows_identity(read, tmp_path):
    (a := tmp_path / "a.png").write_bytes(b"a")
    (b := tmp_path / "[b].png").write_bytes(b"b")
    url, result = "data:image/png;base64,AAAA", {"id": "video_1"}
    cells = [
        ("Last Image", "[b].png", {"last_image": b}),
        ("video", "[b].png", {"video": b}),
        ("control_video", "[b].png", {"control_video": b}),
        ("mask", "[b].png", {"mask": b}),
        ("reference_images", f"a.png; {url}; [b].png", {"reference_images": [a, url, b]}),
        ("reference_images", '["[b].png", {"id": "video_1"}]', {"reference_images": [b, result]}),
        ("keyframes", '[{"image": "[b].png", "frame": 2}]', {"keyframes": [{"image": b, "frame": 2}]}),
        (
            "keyframes",
            "0=a.png; 8:0,5=[b].png",
            {"keyframes": [{"image": a, "frame": 0}, {"image": b, "frame": 8, "strength": 0.5}]},
        ),
    ]
    for column, cell, fields in cells:
        text = f"prompt\t{column}\tstrength\tfit\nx\t{cell}\t0,5\tCrop"
        [before] = read(text).valid
        assert before.fields == fields | {"strength": 0.5, "fit": "crop"}
        assert read(text).valid[0].identity == before.identity
        b.write_bytes(b.read_bytes() + b"!")
        assert read(text).valid[0].identity != before.identity


def test_a_rows_webp_is_animated_only_by_its_own_cells(read):
    rows = read("prompt,format,frames\na,webp,\nb,webp,5\nc,gif,", num_frames=9, fps=4).valid
    assert [row.fields for row in rows] == [{}, {"num_frames": 5, "fps": 4}, {"num_frames": 9, "fps": 4}]


def test_what_may_be_a_mistake_gets_a_warning(read):
    text = "Shots\nprompt,stpes,CFG,notes,id,seed\na, b,,,,,\nc,,,,,1234567890123450000\n"
    title, comma, steps, cfg, seed = read(text).warnings
    assert "the header is row 2" in title and "row 3 has more cells" in comma
    assert "'stpes'" in steps and "did you mean steps?" in steps and "guidance_scale" in cfg
    assert seed.startswith("row 4: the seed may have been rounded")
