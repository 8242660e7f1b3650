"""The command line and the client against real services."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
import yaml
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from models import demo as demo_model
from reelserve.bench.fixtures import EXAMPLE
from reelserve.bench.pixels import decode
from reelserve.client import Client, ServiceError
from reelserve.config import DEFAULT
from reelserve.ports import free_port
from tests.cluster.dashboard import series_and_labels
from tests.reelserve.conftest import cli  # noqa: F401
from tests.service.support import make_clip

PROMPT = "a red circle moving left"
BIN = Path(sys.executable).parent
INPUTS = Path(__file__).parents[1] / "data/inputs"


@pytest.fixture
def run(cli):  # noqa: F811
    return cli


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_generate_saves_the_clip_that_the_api_makes(run, demo):
    options = "--seed", 0, "--steps", 2, "--frames", 5, "--set", "flow_shift=5", "--url", demo.url
    result = run("generate", PROMPT, *options)
    assert (result.code, result.out) == (0, "a-red-circle-moving-left.mp4\n")
    assert "vae_decode" in result.err and "5 frames at 8 fps, 2 steps, seed 0" in result.err
    same = make_clip(demo, PROMPT, seed=0, steps=2, num_frames=5, flow_shift=5)
    assert sha256(result.out.strip()) == same["video_sha256"]


def test_generate_makes_images_and_reports_each_ones_seed(run, demo):
    result = run("generate", PROMPT, "-o", "new/a.JPG", "-n", 2, "--seed", 4, "--json", "--url", demo.url)
    lines = [json.loads(line) for line in result.out.splitlines()]
    assert [(line["path"], line["effective"]["seed"]) for line in lines] == [
        ("new/a-1.JPG", 4),
        ("new/a-2.JPG", 5),
    ]
    assert Image.open("new/a-2.JPG").format == "JPEG"


def test_a_refusal_is_the_services_own_line(run, demo):
    for options, words in ((["--size", "65x64"], "width"), (["--set", "stepz=1"], "did you mean steps")):
        result = run("generate", PROMPT, "-o", "a.mp4", *options, "--url", demo.url)
        assert result.code == 2 and words in result.error and not list(Path().iterdir())


def test_a_file_of_prompts_resumes_and_survives_a_bad_line(run, demo):
    def generate(*prompts):
        Path("p.txt").write_text("\r\n\r\n".join(prompts), encoding="utf-8-sig")
        return run("generate", "--prompts", "p.txt", "--steps", 1, "--frames", 1, "--url", demo.url)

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


def test_plan_names_the_stages_that_really_start(run, demo, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    planned = {process["deployment"] for process in run("plan", "--gpus", 0, "--json").json["processes"]}
    assert planned == set(demo.http.get("/health").json()["stages"]) - {"Ingress"}


def test_bench_finds_our_own_service_honest_and_compare_sees_acceleration(run, demo):
    fixtures = [json.loads(line) for line in EXAMPLE.read_text().splitlines()]
    fixtures[0]["settings"] = {"acceleration": "fastest"}
    Path("fast.jsonl").write_text("\n".join(map(json.dumps, fixtures)))
    common = "--url", demo.url, "--rounds", 1, "--seed", 0, "--step-dumps", "--json"
    exact = run("bench", "-o", "a", "--model", "demo", "--dtype", "fp32", "--quant", "none", *common)
    assert exact.code == 0 and exact.json["stage_ms"]["denoise"] > 0, exact.err
    assert run("bench", "fast.jsonl", "-o", "b", *common).json["lossy"]
    fast, *same = run("bench", "compare", "a", "b", "--json").json["fixtures"].values()
    assert not fast["identical"] and fast["psnr_db"] and fast["first_diverging_step"] > 0
    assert all(
        each["identical"] and each["step_dumps"] and each["first_diverging_step"] is None for each in same
    )


@contextlib.contextmanager
def up(folder, source):
    """`reelserve up` in a folder that has a `models` package, for a user whose home is that folder."""
    (folder / "models").mkdir()
    (folder / "models/__init__.py").write_text("raise RuntimeError('this is not the one')")
    config = yaml.safe_load(DEFAULT.read_text())
    config["http_options"]["port"] = free_port()
    application = config["applications"][0]
    application["route_prefix"] = "/video"
    application["args"] = {"models": [{"source": source}], "vlm": {"source": "./vlm", "threads": 1}}
    for block in application["deployments"]:
        block["autoscaling_config"]["max_replicas"] = 1
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "REELSERVE_"))}
    env |= {"HOME": str(folder), "TMPDIR": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    command = [BIN / "reelserve", "up", "config.yaml", "--dashboard-port", str(free_port()), "--json"]
    with (folder / "stderr").open("w") as errors:
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=errors, text=True
        )
    try:
        yield SimpleNamespace(process=process, config=config, env=env, folder=folder)
    finally:
        process.terminate()
        process.communicate(timeout=60)


@pytest.fixture(scope="class")
def service(tmp_path_factory):
    from tests.models.vlm import tiny

    folder = tmp_path_factory.mktemp("up")
    tiny.save("qwen3_vl", folder / "vlm")
    with up(folder, "demo") as service:
        line = service.process.stdout.readline()
        assert line, (folder / "stderr").read_text()
        service.said = json.loads(line)
        service.url = service.said["studio"]
        token = subprocess.run(
            service.said["token_command"], shell=True, env=service.env, capture_output=True
        )
        service.authorised = {"Authorization": f"Bearer {token.stdout.decode()}"}
        yield service


class TestUp:
    """In order: the last test stops the service."""

    def test_it_serves_where_the_config_says_and_keeps_data_in_the_real_home(self, run, service):
        assert service.url == f"http://127.0.0.1:{service.config['http_options']['port']}/video/"
        assert run("generate", PROMPT, "-o", "a.mp4", "--steps", 1, "--url", service.url).code == 0
        assert sha256("a.mp4") in map(sha256, (service.folder / ".local/share/reelserve").rglob("*.mp4"))

    def test_nothing_listens_beyond_loopback(self, service):
        hosts = set()
        for child in psutil.Process(service.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                hosts |= {c.laddr.ip for c in child.net_connections() if c.status == psutil.CONN_LISTEN}
        assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    def test_the_token_that_it_points_to_opens_the_dashboard(self, service):
        url = f"{service.said['dashboard']}/api/serve/applications/"
        assert httpx.get(url, trust_env=False).status_code == 401
        assert "reelserve" in httpx.get(url, headers=service.authorised, trust_env=False, timeout=120).text

    def test_ask_streams_the_same_words_that_json_gives(self, run, service):
        for name, kind in (("reference.mp4", "video"), ("reference.png", "image")):
            shutil.copy(INPUTS / name, "media")
            command = "ask", "media", "What is this?", "--max-tokens", 4, "--url", service.url
            completion = run(*command, "--json").json
            assert completion["effective"]["media"][0]["type"] == kind
            words = completion["choices"][0]["message"]["content"]
            assert [c for c in run(*command).out if c.isalnum()] == [c for c in words if c.isalnum()]
        assert run("ask", INPUTS / "audio_only.m4a", "What?", "--url", service.url).code == 2

    def test_serve_deploy_changes_the_numbers_and_restarts_nothing(self, service):
        def denoiser():
            url = f"{service.said['dashboard']}/api/serve/applications/"
            answer = httpx.get(url, headers=service.authorised, trust_env=False, timeout=120).json()
            details = answer["applications"]["reelserve"]["deployments"]["Denoiser"]
            most = details["deployment_config"]["autoscaling_config"]["max_replicas"]
            return most, [replica["pid"] for replica in details["replicas"]]

        _, pids = denoiser()
        blocks = service.config["applications"][0]["deployments"]
        next(b for b in blocks if b["name"] == "Denoiser")["autoscaling_config"]["max_replicas"] = 3
        (service.folder / "config.yaml").write_text(yaml.safe_dump(service.config))
        command = [BIN / "serve", "deploy", "config.yaml", "-a", service.said["dashboard"]]
        subprocess.run(command, cwd=service.folder, env=service.env, check=True)
        deadline = time.monotonic() + 120
        while denoiser()[0] != 3 and time.monotonic() < deadline:
            time.sleep(0.5)
        assert denoiser() == (3, pids)

    def test_the_dashboards_series_are_exported_with_their_labels(self, service):
        wanted = [
            (name, labels) for name, labels in series_and_labels() if "retries" not in name
        ]  # none died
        deadline = time.monotonic() + 60
        while wanted and time.monotonic() < deadline:
            text = httpx.get(
                service.said["metrics"], headers=service.authorised, trust_env=False, timeout=60
            ).text
            found = {
                s.name: set(s.labels)
                for family in text_string_to_metric_families(text)
                for s in family.samples
            }
            wanted = [(name, labels) for name, labels in wanted if not labels <= found.get(name, set())]
            time.sleep(0.5)
        assert not wanted

    def test_ctrl_c_leaves_no_process_even_if_pressed_twice(self, service):
        children = psutil.Process(service.process.pid).children(recursive=True)
        for _ in range(2):
            service.process.send_signal(signal.SIGINT)
            time.sleep(0.3)
        assert service.process.wait(60) == 0
        assert len(children) > 5 and not [c for c in children if c.is_running() and c.status() != "zombie"]
        assert not Path(service.said["log"]).exists()


def test_up_fails_with_the_cause_if_a_model_cannot_load(tmp_path):
    shutil.copytree(demo_model.FOLDER, tmp_path / "broken")
    (tmp_path / "broken/text_encoder/model.safetensors").write_bytes(b"cut off")
    with up(tmp_path, "./broken") as service:
        assert service.process.wait(600) == 3
    last = (tmp_path / "stderr").read_text().splitlines()[-1]
    assert last.startswith("error: cannot load text_encoder from") and str(tmp_path / "broken") in last
