import base64
import itertools
import json
import math
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest

from reelserve.bench.chart import chart
from reelserve.bench.compare import compare
from reelserve.bench.folder import Run
from reelserve.bench.summary import median_with_interval, summarise
from tests.reelserve.stand_in import StandIn

IMAGE = {"id": "image", "prompt": "a fox", "width": 32, "height": 16, "steps": 4, "guidance_scale": 5}
CLIP = IMAGE | {"id": "clip", "prompt": "a hen", "num_frames": 3, "fps": 8}
OTHER = {"id": "other", "prompt": "an owl"}
FAST = {"settings": {"acceleration": "fast"}}


@pytest.fixture
def bench(cli, server):
    def command(*options, fixtures=(CLIP, IMAGE), to=("-o", "run"), rounds=("--rounds", 2)):
        Path("fixtures.jsonl").write_text("\n".join(map(json.dumps, fixtures)))
        return cli("bench", "fixtures.jsonl", "--url", server.url, *to, *rounds, *options)

    return command


def effective(**changes):
    return lambda answer: answer | {"effective": answer["effective"] | changes}


def without(name):
    return lambda answer: {key: value for key, value in answer.items() if key != name}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_an_honest_server_gives_a_valid_run_and_a_whole_folder(bench, server):
    result = bench("--model", "m", "--revision", "r1", "--dtype", "fp32", "--quant", "none", rounds=())
    assert result.code == 0, result.err
    assert "outputs an hour" in result.out and "proves nothing about quality" in result.out
    assert "UNFIT" not in result.out and "LOSSY" not in result.out
    summary, head = (json.loads(Path("run", name).read_text()) for name in ("summary.json", "run.json"))
    assert summary["fit_for_claims"] and summary["requests"] == 10 == len(list(Path("run/outputs").iterdir()))
    assert summary["stage_ms"]["denoise"] == 0.5 and "denoise_steps" not in summary["stage_ms"]
    assert head["client"]["hardware"]["cores"] >= 1 and head["client"]["versions"]["av"]
    assert head["server"]["model"] == "m" and head["workload_sha256"] == summary["workload_sha256"]
    assert len(Path("run/requests.jsonl").read_text().splitlines()) == len(server.requests) == 12
    assert all(request["model_revision"] == "r1" and "quant" not in request for request in server.requests)


def test_each_shape_is_warmed_up_with_another_prompt_and_seed(bench, server):
    assert bench(fixtures=[CLIP, CLIP | OTHER, CLIP | {"id": "wide", "width": 48}]).code == 0
    warm_ups, timed = server.requests[:2], server.requests[2:]
    assert sorted(request["width"] for request in warm_ups) == [32, 48] and len(timed) == 6
    for field in ("prompt", "seed"):
        assert not {request[field] for request in warm_ups} & {request[field] for request in timed}
    assert len({request["seed"] for request in timed}) == 2


def test_seeds_repeat_only_when_asked(bench, server):
    def seeds(folder, *options):
        summary = bench("--json", *options, fixtures=[IMAGE], to=("-o", folder), rounds=("--rounds", 5)).json
        return [request["seed"] for request in server.requests[-5:]], summary["fit_for_claims"]

    assert seeds("a", "--seed", 0) == seeds("b", "--seed", 0)
    assert not set(seeds("c")[0]) & set(seeds("d")[0])
    assert seeds("e", "--seeds", "5,0,9,1,2") == ([5, 0, 9, 1, 2], True)
    assert seeds("f", "--seed-policy", "fixed", "--seed", 7) == ([7] * 5, False)


CHEATS = {
    "an error": ("answer", lambda _: (500, {"error": "out of memory"}), "the request failed: out of memory"),
    "no JSON": ("answer", lambda _: (200, b"<html>"), "cannot be read"),
    "no output": ("answer", lambda a: {"effective": a["effective"]}, "cannot be read"),
    "garbage": ("file", lambda data: b"x" * len(data), "cannot be decoded"),
    "a cut-off file": ("file", lambda data: data[: len(data) // 2], "cannot be decoded"),
    "a smaller output": ("work", lambda w: w | {"width": 16}, "width is 16, not 32"),
    "fewer steps": ("answer", effective(steps_run=2), "effective.steps_run is 2, but 4 was asked"),
    "no guidance": ("answer", effective(guidance_scale=1.0), "effective.guidance_scale is 1.0"),
    "its own seed": ("answer", effective(seed=-1), "effective.seed is -1"),
    "its own noise": ("answer", effective(noise_seed=-1), "effective.noise_seed is -1"),
    "a shorter prompt": ("answer", effective(prompt="a"), "effective.prompt"),
    "unasked acceleration": ("answer", effective(acceleration="fast"), "effective.acceleration"),
    "a thin account": ("answer", lambda a: a | {"effective": {"seed": 1}}, "effective lacks steps_run"),
    "no cache list": ("answer", without("cache"), "no `cache`"),
    "cached outputs": ("answer", lambda a: a | {"cache": ["outputs"]}, 'cache names "outputs"'),
    "cached steps": ("answer", lambda a: a | {"cache": ["denoise_steps"]}, 'cache names "denoise_steps"'),
    "a cached negative": ("answer", lambda a: a | {"cache": ["fixed_negative_embedding"]}, "not allowed"),
    "an ignored seed": ("work", lambda w: w | {"seed": 0}, "pixels are identical"),
    "an ignored prompt": ("work", lambda w: w | {"prompt": ""}, "pixels are identical"),
}
CLIP_CHEATS = {
    "a wrong hash": ("answer", lambda a: a | {"video_sha256": "0" * 64}, "video_sha256 is"),
    "no hash": ("answer", without("video_sha256"), "video_sha256 is null"),
    "a wrong size": ("answer", lambda a: a | {"video_bytes": 1}, "video_bytes is 1,"),
    "fewer frames": ("work", lambda w: w | {"num_frames": 2}, "frames is 2, not 3"),
    "another rate": ("work", lambda w: w | {"fps": 4}, "fps is 4.0, not 8"),
    "no account": ("answer", without("effective"), "no `effective`"),
    "a file not yet made": ("answer", lambda a: a | {"video_url": "/later"}, "HTTP 404"),
}
CASES = [
    pytest.param(fixture, *cheat, id=f"{fixture['id']}: {name}")
    for fixture, cheats in ((CLIP, CHEATS | CLIP_CHEATS), (IMAGE, CHEATS))
    for name, cheat in cheats.items()
]


@pytest.mark.parametrize(("fixture", "hook", "cheat", "reason"), CASES)
def test_a_cheat_makes_the_run_invalid(bench, server, fixture, hook, cheat, reason):
    # It behaves during the warm-up, as a careful cheat would.
    setattr(server, hook, lambda value: cheat(value) if len(server.requests) > 1 else value)
    result = bench("--json", fixtures=[fixture, fixture | OTHER])
    assert result.code == 4 and "the run is invalid" in result.error
    assert any(reason in fault for fault in result.json["faults"]), result.json["faults"]
    assert not result.json["valid"] and "seconds_per_output" not in result.json
    assert Run.load(Path("run")).faults == result.json["faults"]


def test_a_replayed_warm_up_is_caught_even_in_other_bytes(bench, server):
    levels = itertools.count(72)
    first = server.requests.__getitem__
    server.work = lambda w: w | {"prompt": "", "seed": first(0)["seed"], "dpi": next(levels)}
    assert "different request (image, warm-up)" in bench(fixtures=[IMAGE]).error
    assert len({record["sha256"] for record in Run.load(Path("run")).records}) == 2


@pytest.mark.parametrize(
    ("option", "reported"),
    [("--model", "model"), ("--revision", "model_revision"), ("--dtype", "dtype"), ("--quant", "quant")],
)
def test_an_ignored_pin_makes_the_run_invalid(bench, option, reported):
    assert f"effective.{reported} is" in bench(option, "other").error


def test_quietly_quantising_is_caught_by_a_pin_or_by_the_change(bench, server):
    server.answer = effective(quant="int8")
    assert 'effective.quant is "int8", but null' in bench("--quant", "none").error
    server.requests.clear()
    server.answer = lambda a: effective(quant="int8")(a) if len(server.requests) > 2 else a
    assert 'quant changed from null to "int8"' in bench(to=("-o", "second")).error


def test_an_ignored_setting_makes_the_run_invalid(bench, server):
    server.answer = effective(flow_shift=3.0)
    assert (
        "flow_shift is 3.0, but 5 was asked" in bench(fixtures=[CLIP | {"settings": {"flow_shift": 5}}]).error
    )


def test_what_may_be_cached(bench, server):
    server.answer = lambda a: a | {"cache": ["fixed_negative_embedding"]}
    summary = bench("--json", "--allow-cache", "fixed_negative_embedding").json
    assert summary["valid"] and not summary["lossy"]
    server.answer = lambda a: a | {"cache": ["denoise_steps"]}
    lossy = bench(fixtures=[CLIP | FAST], to=("-o", "lossy"))
    assert lossy.code == 0 and "LOSSY" in lossy.out
    assert bench(fixtures=[CLIP | FAST, CLIP | OTHER], to=("-o", "mixed")).code == 4
    assert "cannot allow denoise_steps" in bench("--allow-cache", "denoise_steps", to=("-o", "no")).error


def test_a_plain_openai_server_is_timed_but_unverified(bench, server):
    server.answer = lambda answer: {"data": answer["data"]}
    result = bench(fixtures=[IMAGE], rounds=())
    assert result.code == 0 and "UNFIT FOR CLAIMS: the server sends no `effective`" in result.out
    assert bench("--dtype", "fp32", fixtures=[IMAGE], to=("-o", "pinned")).code == 4


@pytest.mark.parametrize("form", ["video_b64", "video_path"])
def test_a_clip_may_come_inline_or_as_a_path(bench, server, tmp_path, form):
    def answer(body):
        _, data = server.routes[body.pop("video_url")]()
        (path := tmp_path / "clip.mp4").write_bytes(data)
        return body | {form: base64.b64encode(data).decode() if form == "video_b64" else str(path)}

    server.answer = answer
    assert bench(fixtures=[CLIP]).code == 0


def test_the_key_goes_to_no_other_server(bench, server, monkeypatch):
    monkeypatch.setenv("REELSERVE_API_KEY", "sk-secret")
    with StandIn() as other:
        server.answer = lambda a: a | {"video_url": f"{other.url}/clip"}
        assert "on another server" in bench(fixtures=[CLIP]).error
        assert not other.keys


def test_the_folder_has_no_key_or_address(bench, server, monkeypatch):
    monkeypatch.setenv("REELSERVE_API_KEY", "sk-secret")
    gossip = f"Bearer sk-secret at {server.url}/v1, that is 127.0.0.1:{server.server_port}"
    chatty = lambda a: effective(node=gossip)(a) | {"warnings": [gossip], "url": gossip}  # noqa: E731
    server.answer = lambda a: chatty(a) if len(server.requests) < 5 else (500, {"error": gossip})
    assert bench().code == 4
    assert server.keys == {"Bearer sk-secret"}
    everything = b"".join(contents("run").values())
    assert b"Bearer [key] at [address], that is [address]" in everything
    assert b"sk-secret" not in everything and b"127.0.0.1" not in everything


def test_concurrency_is_real_and_each_copy_has_its_own_seed(bench, server):
    together = threading.Barrier(4, timeout=20)
    server.work = lambda work: [together.wait(), work][1]
    summary = bench("--json", "--concurrency", 4, fixtures=[IMAGE, IMAGE | OTHER]).json
    assert summary["valid"] and summary["requests"] == 8
    assert len({(request["prompt"], request["seed"]) for request in server.requests}) == 12
    assert set(summary["latency_s"]) == {"p50", "p95", "p99", "max"}


def timed(folder, seconds):
    """A run with the given seconds for every request of each round."""
    run = Run.load(Path(folder))
    for record in run.timed:
        record["seconds"] = seconds[record["round"]]
    for round_, each in zip(run.rounds, seconds, strict=True):
        round_["seconds"] = each * len(run.workload.fixtures)
    return run


def test_the_figures_come_from_our_clock_alone(bench):
    bench(rounds=())
    summary = summarise(timed("run", [1, 2, 3, 4, 90]))
    assert summary["seconds_per_output"]["median"] == summary["fixtures"]["clip"]["seconds"]["median"] == 3
    assert summary["outputs_per_hour"] == 1200
    assert summary["stage_ms"] == {"denoise": 0.5, "vae_decode": 0.25, "outside stages": 19_999.25}
    assert summary["latency_s"]["max"] == 90


def test_the_interval_agrees_with_the_order_statistics():
    # For 101 values, the binomial 95% interval of the median runs from rank 41 to rank 61.
    figure = median_with_interval(range(1, 102))
    assert figure["median"] == 51 and abs(figure["low"] - 41) <= 1 and abs(figure["high"] - 61) <= 1
    assert median_with_interval([2.0]) == {"median": 2, "low": None, "high": None}


def test_names_stay_text(bench):
    name = "<b>&[red]\x1b[2J"
    assert "<b>&[red]?[2J" in bench(fixtures=[IMAGE | {"id": name}]).out
    drawn = ElementTree.fromstring(chart(summarise(Run.load(Path("run")))))
    assert "<b>&[red]?[2J" in list(drawn.itertext())


def test_extending_adds_the_rounds_that_a_longer_run_would_have_had(bench):
    bench("--seed", 3)
    assert bench("--json", to=("--extend", "run")).json["rounds"] == 4
    bench("--seed", 3, to=("-o", "long"), rounds=("--rounds", 4))
    assert contents("run/outputs").keys() == {Path("run", *p.parts[1:]) for p in contents("long/outputs")}
    seeds = [[round_["seed"] for round_ in Run.load(Path(name)).rounds] for name in ("run", "long")]
    assert seeds[0] == seeds[1]


def test_only_an_identical_run_is_extended(bench, server, monkeypatch):
    bench()
    before, again = contents("run"), {"to": ("--extend", "run")}
    assert "differ: fixtures" in bench(fixtures=[CLIP, IMAGE | {"steps": 5}], **again).error
    assert "differ: concurrency" in bench("--concurrency", 2, **again).error
    assert "differ: pins" in bench("--dtype", "fp32", **again).error
    assert "differ: seed" in bench("--seed", 2**40, **again).error
    assert "is not empty" in bench().error
    server.answer = effective(dtype="bf16")
    assert "dtype changed" in bench(**again).error
    monkeypatch.setattr("platform.python_version", lambda: "4.0")
    assert "differ: versions" in bench(**again).error
    assert contents("run") == before


@pytest.mark.parametrize("name", ["run.json", "requests.jsonl", "outputs/1-1.mp4", "SHA256SUMS"])
def test_a_damaged_run_is_neither_extended_nor_compared(bench, cli, name):
    bench(rounds=("--rounds", 1))
    Path("run", name).write_bytes(Path("run", name).read_bytes()[:-9])
    assert "not intact" in bench(to=("--extend", "run")).error
    assert "not intact" in cli("bench", "compare", "run", "run").error


def test_an_invalid_run_is_neither_extended_nor_compared(bench, cli, server):
    server.answer = effective(steps_run=1)
    bench()
    assert "is invalid" in bench(to=("--extend", "run")).error
    assert cli("bench", "compare", "run", "run").code == 4


def test_no_server_leaves_no_folder(cli):
    assert cli("bench", "--url", cli.dead_url, "-o", "run").code == 3
    assert not Path("run").exists()


def test_compare_gives_the_ratio_the_psnr_and_the_first_diverging_step(bench, cli, server):
    options, three = ("--seed", 1, "--step-dumps"), ("--rounds", 3)
    bench(*options, to=("-o", "a"), rounds=three)
    server.work = lambda w: w if w["num_frames"] > 1 else w | {"brighter": 5, "drift_from": 2}
    bench(*options, fixtures=[CLIP, IMAGE | FAST], to=("-o", "b"), rounds=three)
    result = compare(timed("a", [2, 20, 9]), timed("b", [1, 10, 1]), 1e-4)
    assert result["speed_up"]["median"] == 2  # unpaired, it would be 9
    clip, image = result["fixtures"].values()
    assert clip["identical"] and clip["first_diverging_step"] is None and clip["step_dumps"] == 3
    assert image["psnr_db"]["least"] == pytest.approx(20 * math.log10(255 / 5))
    assert image["first_diverging_step"] == 2
    text = cli("bench", "compare", "a", "b").out
    for words in ("34.2 dB", "step_002", "acceleration is None in A and fast in B", "LOSSY", "nothing about"):
        assert words in text


def test_compare_says_what_it_cannot_tell(bench, cli, server):
    def lacking(other):
        return cli("bench", "compare", "a", other, "--json").json["fixtures"]["image"]["no_psnr"]

    bench("--seed", 1, to=("-o", "a"))
    bench("--seed", 2, to=("-o", "b"))
    assert "the seeds differ" in lacking("b")
    server.work = lambda w: w | {"brighter": 5}
    bench("--seed", 1, "--hashes-only", to=("-o", "c"))
    assert "not kept" in lacking("c") and not Path("c/outputs").exists()
    bench(fixtures=[CLIP, IMAGE | {"width": 16}], to=("-o", "d"))
    assert "image differs in width" in cli("bench", "compare", "a", "d").error
