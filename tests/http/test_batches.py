"""`generate --prompts TABLE` and `ask FOLDER` against the real app."""

import csv
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load

from reelserve.batch.manifest import as_inert_text
from reelserve.cli.making import Maker
from reelserve.client import Client, ServiceError
from tests.http.calls import PROMPT, until
from tests.service.jobs.helpers import holding

INPUTS = Path(__file__).parents[1] / "data/inputs"
OUT = Path("t-outputs")


@pytest.fixture
def service(start_stunts):
    return start_stunts()


@pytest.fixture
def generate(cli):
    def generate(service, text, *options, name="t.csv"):
        Path(name).write_text(text)
        return cli("generate", "--prompts", name, "--steps", 1, "--url", service.url, *options)

    return generate


def manifest():
    return [json.loads(line) for line in (OUT / "manifest.jsonl").read_text().splitlines()]


def spreadsheet(name="manifest.csv", delimiter=","):
    with (OUT / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def test_each_row_makes_what_its_own_request_would(generate, service):
    Path("sheets/in").mkdir(parents=True)
    picture = Path(shutil.copy(INPUTS / "reference.png", "sheets/in/a.png"))
    text = (
        "\ufeffSpring shots;;\r\n\r\nPrompt;Seed;Size;Guidance Scale;Image;Format;N;Client\r\n"
        f"{PROMPT};7;32x48;2,5;;;;Ann\r\n;;;;;;;\r\n{PROMPT};;;;in\\a.png;;;\r\na square;3,0;;;;JPG;2;Bob\r\n"
    )
    result = generate(service, text, "--frames", 5, name="sheets/t.csv")
    assert result.code == 0 and "only copied to the manifest: 'Client'" in result.err, result.err
    sized, from_picture, *images = entries = manifest()
    assert [(each["row"], each["status"]) for each in entries] == [(row, "done") for row in (4, 6, 7, 7)]
    assert sorted(result.out.split()) == sorted(str(OUT / each["file"]) for each in entries)
    with Client(service.url) as client:
        same = client.clip(PROMPT, seed=7, width=32, height=48, guidance_scale=2.5, steps=1, num_frames=5)
        assert (OUT / sized["file"]).read_bytes() == same.data
        same = client.clip(PROMPT, seed=from_picture["seed"], image=picture, steps=1, num_frames=5)
        assert (OUT / from_picture["file"]).read_bytes() == same.data
    assert [(each["seed"], Image.open(OUT / each["file"]).format) for each in images] == [
        (3, "JPEG"),
        (4, "JPEG"),
    ]
    header, first, *_ = spreadsheet()
    assert (first[:4], header[-1], first[-1]) == (["4", "done", sized["file"], "7"], "Client", "Ann")
    assert service.http.get("/v1/videos").json()["data"] == []


def test_a_rows_step_dump_is_saved_beside_its_file(generate, service):
    text = f"prompt,format,n,step_dump\n{PROMPT},mp4,2,yes\n{PROMPT},png,2,yes\n{PROMPT},mp4,1,no\n"
    result = generate(service, text, "--seed", 3)
    assert result.code == 0, result.err
    *dumped, _ = manifest()
    dumps = [OUT / f"{each['file']}.steps.safetensors" for each in dumped]
    assert len(dumps) == 4 and sorted(OUT.glob("*.safetensors")) == sorted(dumps)
    with Client(service.url) as client:
        same = [client.clip(PROMPT, seed=seed, steps=1, step_dump=True) for seed in (3, 4)]
        same += client.images(PROMPT, 2, seed=3, steps=1, step_dump=True)
        for path, output in zip(dumps, same, strict=True):
            torch.testing.assert_close(load(path.read_bytes()), load(client.step_dump(output)))
        assert len({path.read_bytes() for path in dumps}) == 4
        for plain in (client.clip(PROMPT, steps=1), *client.images(PROMPT, steps=1)):
            with pytest.raises(ServiceError, match="no step dump"):
                client.step_dump(plain)


def test_every_row_at_fault_is_named_and_none_runs(generate, service):
    shutil.copy(INPUTS / "truncated.jpg", "cut.jpg")
    rows = {
        "quickstep,,,,,,": None,
        "x,65x64,,,,,": "width",
        "x,,6,,,,": "num_frames",
        "x,,,i2v,,,": "needs an image",
        "x,,,,ink,,": "'ink'",
        "x,,,,,cut.jpg,": "truncated",
        "x,,,,,,other": "no model 'other'",
        "x,,many,,,,": "whole number",
        "x,65x64,,,,,,png": "width",
    }
    result = generate(service, "\n".join(["prompt,size,frames,task,lora,image,model,format", *rows]))
    assert result.code == 2 and "no row was run, because of rows 3, 4, 5, 6, 7, 8, 9, 10;" in result.error
    lines = [line.partition(": ") for line in result.err.splitlines() if line.startswith("row")]
    causes = {int(n.strip(",")): cause for names, _, cause in lines for n in names.split()[1:]}
    assert all(words in causes[number] for number, words in enumerate(rows.values(), 2) if words), causes
    assert not list(OUT.iterdir()) and not (service.notes / "step").exists()


def test_a_failed_row_loses_nothing_and_an_edited_table_resumes(generate, service, cli):
    first = generate(service, "prompt,note\na,\nhuge,\nb,\n", "--frames", 1)
    assert first.code == 1 and "1 of 3 rows failed" in first.error and "failed: row 3:" in first.err
    a, failed, b = manifest()
    assert (failed["status"], failed["file"]) == ("failed", None) and "memory" in failed["error"]
    old_manifest = spreadsheet()

    text = "prompt,note\nb,edited\nnew,\na,\n"
    second = generate(service, text, "--frames", 1)
    assert second.code == 0 and "2 of 3 rows are already done" in second.err and len(second.out.split()) == 1
    entries = manifest()
    assert [(each["file"], each["seed"]) for each in entries[::2]] == [
        (b["file"], b["seed"]),
        (a["file"], a["seed"]),
    ]
    assert spreadsheet("earlier-manifest-1.csv") == old_manifest and "earlier-manifest-1.csv" in second.err

    # With every row done, no service is needed, and a lost manifest comes back.
    (OUT / "manifest.jsonl").unlink()
    third = cli("generate", "--prompts", "t.csv", "--steps", 1, "--frames", 1, "--url", cli.dead_url)
    assert third.code == 0 and manifest() == entries and not list(OUT.glob("earlier-manifest-2*"))


def test_only_the_missing_file_of_a_row_is_made_again(generate, service):
    generate(service, "prompt,n,format\na,2,png")
    kept, lost = manifest()
    data = (OUT / kept["file"]).read_bytes()
    (OUT / lost["file"]).unlink()
    assert generate(service, "prompt,n,format\na,2,png").out == f"{OUT / lost['file']}\n"
    assert manifest()[0] == kept and (OUT / kept["file"]).read_bytes() == data


def test_an_interrupted_run_has_a_true_manifest(generate, service, monkeypatch):
    wait, calls = Client.wait, []

    def interrupt_the_second(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return wait(*arguments)

    monkeypatch.setattr(Client, "wait", interrupt_the_second)
    assert generate(service, "prompt,frames\na,1\nb,1\nc,1").code == 130
    before = manifest()
    assert [each["status"] for each in before] == ["done", "pending", "pending"]
    assert service.http.get("/v1/videos").json()["data"] == []
    with (OUT / ".journal.jsonl").open("a") as journal:
        journal.write('\n{"file": "cut sh')
    assert generate(service, "prompt,frames\na,1\nb,1\nc,1").code == 0
    assert manifest()[0] == before[0] and all(each["seed"] is not None for each in manifest())


def test_the_manifest_is_up_to_date_while_a_slow_row_runs(generate, service):
    held, seen = threading.Event(), []

    def hold_the_clip():
        with holding(service, "step-1"):  # the images take one step, so they pass
            held.set()
            until(lambda: (OUT / "manifest.jsonl").exists() and manifest()[-1]["status"] == "done")
            seen.extend(each["status"] for each in manifest())

    (thread := threading.Thread(target=hold_the_clip)).start()
    held.wait()
    result = generate(service, "prompt,format,steps\na,mp4,2\nb,png,\nc,png,\nd,png,", "--frames", 1)
    thread.join()
    assert result.code == 0 and seen == ["pending", "done", "done", "done"]


def test_a_picture_that_goes_after_the_check_fails_its_row_alone(generate, service, monkeypatch):
    picture, make = Path(shutil.copy(INPUTS / "reference.png", "a.png")), Maker.make
    monkeypatch.setattr(Maker, "make", lambda *arguments: (picture.unlink(), make(*arguments)))
    assert generate(service, "prompt,image\na,\nb,a.png\nc,", "--frames", 5).code == 1
    assert [each["status"] for each in manifest()] == ["done", "failed", "done"]


@pytest.mark.parametrize("name", ["t.csv", "t.txt"])
def test_images_are_batched_within_the_queue_limit(generate, start_stunts, name):
    service = start_stunts(max_queue=8)

    def is_full():
        # A request with a picture is refused at once while the queue is full, and this one never runs.
        return (
            service.http.post("/v1/images/validate", json={"prompt": "a", "image": "AAAA"}).status_code == 429
        )

    held = threading.Event()

    def hold_until_full():
        with holding(service, "text"):
            held.set()
            until(is_full)

    refusals, init = [], ServiceError.__init__
    (thread := threading.Thread(target=hold_until_full)).start()
    held.wait()
    prompts = [f"square {k}" for k in range(12)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ServiceError, "__init__", lambda *all: (refusals.append(all), init(*all))[1])
        text = "\n".join(["prompt"] * name.endswith("csv") + prompts)
        result = generate(service, text, "--format", "png", "--json", name=name)
    thread.join()
    lines = [json.loads(line) for line in result.out.splitlines()]
    assert [line["prompt"] for line in lines] == prompts and not refusals
    assert max(line["effective"]["batch_size"] for line in lines) > 1


def test_text_stays_text_in_the_manifest(generate, service):
    cells = {
        "prompt": '=HYPERLINK("x")',
        "=note": "a;=1+1\n@b",
        "status": " -2",
        "id": 2**60,
        "tags": ["\ud800"],
    }
    result = generate(service, json.dumps(cells | {"seed": 2**62}), "--format", "png", name="t.jsonl")
    [entry] = manifest()
    assert result.code == 0 and entry["cells"] == cells | {"seed": 2**62} and entry["seed"] == 2**62
    header, row = spreadsheet()
    assert header[6:] == ["prompt", "'=note", "input_status", "id", "tags"]
    assert row[3] == f"'{2**62}" and row[6:10] == ['\'=HYPERLINK("x")', "a;'=1+1\n'@b", "' -2", f"'{2**60}"]
    for delimiter in ",;\t":
        assert not [c for row in spreadsheet(delimiter=delimiter) for c in row if c.startswith(tuple("=+-@"))]
    assert as_inert_text("a well-lit room; 2+2") == "a well-lit room; 2+2"


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("t.xlsx", [], 'export its sheet as "CSV UTF-8"'),
        ("manifest.csv", ["-o", "."], "would replace manifest.csv"),
        ("t.csv", ["--format", "avi"], "--format must be one of"),
        ("t.csv", ["-o", "a.mp4"], "names a folder"),
    ],
)
def test_a_bad_command_needs_no_service(cli, name, options, words):
    Path(name).write_text("prompt\nx")
    result = cli("generate", "--prompts", name, *options, "--url", cli.dead_url)
    assert result.code == 2 and words in result.error


def test_ask_with_a_schema_writes_json_answers_however_the_file_was_saved(cli, tiny_vlm):
    Path("in").mkdir()
    shutil.copy(INPUTS / "reference.png", "in/a.png")
    text = json.dumps({"properties": {"é": {"const": 1}}, "required": ["é"], "type": "object"}, indent=2)
    text = text.replace("\\u00e9", "é")
    options = "What is this?", "--schema", "s.json", "--url", tiny_vlm.url
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        Path("s.json").write_text(text, encoding, newline="\r\n")
        assert cli("ask", "in", *options).json["answer"] == {"é": 1}
    assert cli("ask", "in/a.png", *options).json == {"é": 1}
    assert cli("ask", "in", *options[1:]).json["answer"] == {"é": 1}
    unasked = cli("ask", "in", *options[3:])
    assert unasked.code == 2 and "give a question" in unasked.error
    cut = cli("ask", "in", *options, "--max-tokens", 2)
    assert (cut.code, cut.json["answer"]) == (1, None) and "raise --max-tokens" in cut.json["error"]
    bad = {
        text.encode("cp1252"): "UTF-8",
        b"{,}": "line 1 column 2",
        b"[]": "object",
        b'{"if": {}}': "keyword if",
    }
    for data, words in bad.items():
        Path("s.json").write_bytes(data)
        result = cli("ask", "in", *options)
        assert result.code == 2 and words in result.error


def test_ask_writes_a_line_for_each_file_of_a_folder(cli, tiny_vlm):
    Path("in/sub").mkdir(parents=True)
    copies = {"b.PNG": "reference.png", "sub/c.mp4": "three_frames.mp4", "a.jpg": "truncated.jpg"}
    for name, source in (copies | {"._b.PNG": "reference.png", "b.txt": "README.md"}).items():
        shutil.copy(INPUTS / source, f"in/{name}")
    Path("in/empty.png").touch()
    os.mkfifo("in/pipe.mp4")
    question = "What is this?", "--max-tokens", 4, "--url", tiny_vlm.url

    result = cli("ask", "in", *question)
    lines = [json.loads(line) for line in result.out.splitlines()]
    assert result.code == 1 and "3 of 5 files failed" in result.error and "b.txt" in result.err
    assert [line["file"] for line in lines] == ["a.jpg", "b.PNG", "empty.png", "pipe.mp4", "sub/c.mp4"]
    assert [line["error"] is None for line in lines] == [False, True, False, False, True]
    for line in lines[1], lines[4]:
        alone = cli("ask", f"in/{line['file']}", *question, "--json").json
        assert line["answer"] == alone["choices"][0]["message"]["content"].strip()

    assert cli("ask", "in/sub", *question, "-o", "out/a.jsonl", "--json").code == 0
    saved = Path("out/a.jsonl").read_text()
    assert json.loads(saved)["completion"]["effective"]["media"][0]["type"] == "video"
    again = cli("ask", "in/sub", *question, "-o", "out/a.jsonl")
    assert again.code == 2 and "exists" in again.error and Path("out/a.jsonl").read_text() == saved
    unknown = cli("ask", "in/sub", *question, "--model", "other")
    assert (unknown.code, unknown.out) == (2, "")
