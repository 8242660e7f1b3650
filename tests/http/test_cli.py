"""The command line and the client against the real app."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from reelserve.bench.fixtures import EXAMPLE
from reelserve.bench.pixels import decode
from reelserve.client import Client, ServiceError
from tests.http.calls import PROMPT, make_clip

INPUTS = Path(__file__).parents[1] / "data/inputs"


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_generate_saves_the_clip_that_the_api_makes(cli, demo):
    options = "--seed", 0, "--steps", 2, "--frames", 5, "--set", "flow_shift=5", "--url", demo.url
    result = cli("generate", PROMPT, *options)
    assert (result.code, result.out) == (0, "a-red-circle-moving-left.mp4\n")
    assert "vae_decode" in result.err and "5 frames at 8 fps, 2 steps, seed 0" in result.err
    same = make_clip(demo, PROMPT, seed=0, steps=2, num_frames=5, flow_shift=5)
    assert sha256(result.out.strip()) == same["video_sha256"]


def test_generate_makes_images_and_reports_each_ones_seed(cli, demo):
    result = cli("generate", PROMPT, "-o", "new/a.JPG", "-n", 2, "--seed", 4, "--json", "--url", demo.url)
    lines = [json.loads(line) for line in result.out.splitlines()]
    assert [(line["path"], line["effective"]["seed"]) for line in lines] == [
        ("new/a-1.JPG", 4),
        ("new/a-2.JPG", 5),
    ]
    assert Image.open("new/a-2.JPG").format == "JPEG"


def test_a_refusal_is_the_services_own_line(cli, demo):
    for options, words in ((["--size", "65x64"], "width"), (["--set", "stepz=1"], "did you mean steps")):
        result = cli("generate", PROMPT, "-o", "a.mp4", *options, "--url", demo.url)
        assert result.code == 2 and words in result.error and not list(Path().iterdir())


def test_a_file_of_prompts_resumes_and_survives_a_bad_line(cli, demo):
    def generate(*prompts):
        Path("p.txt").write_text("\r\n\r\n".join(prompts), encoding="utf-8-sig")
        return cli("generate", "--prompts", "p.txt", "--steps", 1, "--frames", 1, "--url", demo.url)

    def jobs():
        return {job["id"] for job in demo.http.get("/v1/videos?limit=100").json()["data"]}

    before = jobs()
    first = generate(PROMPT, "red " * 30_000, "a blue square moving up")
    assert first.code == 1 and "1 of 3 prompts failed" in first.error
    made = {path: sha256(path) for path in first.out.split()}
    second = generate("a green circle moving up", PROMPT, "a blue square moving up")
    assert second.code == 0 and "2 of 3 prompts are already done" in second.err
    assert {str(path) for path in Path("p-outputs").iterdir()} == {*made, second.out.strip()}
    assert made == {path: sha256(path) for path in made} and len(made) == 2
    assert jobs() <= before


def test_the_client_follows_a_job(demo):
    with Client(demo.url) as client:
        seen = []
        job = client.wait(client.submit(PROMPT, n=2, key="client", seed=1, steps=2), seen.append)
        assert all(each.finished or each.queue_position is not None for each in seen)
        assert (
            seen[-1].progress == 100
            and client.submit(PROMPT, n=2, key="client", seed=1, steps=2).id == job.id
        )
        second = client.download(job)[1]
        assert second.data == client.clip(PROMPT, seed=2, steps=2).data
        assert decode(second.data, is_clip=True).frames == second.report.effective["frames"]
        client.delete(job.id)
        with pytest.raises(ServiceError) as raised:
            client.job(job.id)
        assert raised.value.status == 404


def test_bench_finds_our_own_service_honest_and_compare_sees_acceleration(cli, demo):
    fixtures = [json.loads(line) for line in EXAMPLE.read_text().splitlines()]
    fixtures[0]["settings"] = {"acceleration": "fastest"}
    Path("fast.jsonl").write_text("\n".join(map(json.dumps, fixtures)))
    common = "--url", demo.url, "--rounds", 1, "--seed", 0, "--step-dumps", "--json"
    exact = cli("bench", "-o", "a", "--model", "demo", "--dtype", "fp32", "--quant", "none", *common)
    assert exact.code == 0 and exact.json["stage_ms"]["denoise"] > 0, exact.err
    assert cli("bench", "fast.jsonl", "-o", "b", *common).json["lossy"]
    fast, *same = cli("bench", "compare", "a", "b", "--json").json["fixtures"].values()
    assert not fast["identical"] and fast["psnr_db"] and fast["first_diverging_step"] > 0
    assert all(
        each["identical"] and each["step_dumps"] and each["first_diverging_step"] is None for each in same
    )


def test_ask_streams_the_same_words_that_json_gives(cli, tiny_vlm):
    for name, kind in (("reference.mp4", "video"), ("reference.png", "image")):
        shutil.copy(INPUTS / name, "media")
        command = "ask", "media", "What is this?", "--max-tokens", 4, "--url", tiny_vlm.url
        completion = cli(*command, "--json").json
        assert completion["effective"]["media"][0]["type"] == kind
        words = completion["choices"][0]["message"]["content"]
        assert [c for c in cli(*command).out if c.isalnum()] == [c for c in words if c.isalnum()]
    assert cli("ask", INPUTS / "audio_only.m4a", "What?", "--url", tiny_vlm.url).code == 2
