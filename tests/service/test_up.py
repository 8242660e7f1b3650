"""The shipped config under `reelserve up`: a request of each kind, the dashboard, and Ray's own ports."""

import contextlib
import copy
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest
import yaml
from huggingface_hub import snapshot_download
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from deployments.planning.served_vlms import CPU_MODEL
from models import demo as demo_model
from reelserve.config import application, read_config
from reelserve.ports import free_port
from tests.cluster.dashboard import series_and_labels
from tests.http import test_clips as clips
from tests.http import test_images as images
from tests.http import test_vlm_lifecycle as vlm_lifecycle
from tests.http.browser import generate, studio, wait_for_playing
from tests.http.calls import PROMPT, SMALL, TIMEOUT_S, completed, connected, health_when, submit, until
from tests.http.chatting import ask, media
from tests.service.support import RAY_TEST_ENV, OnDemand, processes_named

BIN = Path(sys.executable).parent
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@contextlib.contextmanager
def up(folder, **args):
    """`reelserve up` in a folder that has a `models` package, for a user whose home is that folder."""
    (folder / "models").mkdir()
    (folder / "models/__init__.py").write_text("raise RuntimeError('this is not the one')")
    config = read_config(None)
    config["http_options"]["port"] = free_port()
    application(config)["route_prefix"] = "/video"
    application(config)["args"] |= args
    for block in application(config)["deployments"]:  # a replica that starts mid-test would starve two cores
        block["autoscaling_config"]["max_replicas"] = 1
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "REELSERVE_"))}
    env.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))  # where the VLM has been downloaded
    env |= RAY_TEST_ENV | {"HOME": str(folder), "TMPDIR": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    env["HF_HUB_OFFLINE"] = "1"  # so that any connection to another machine is a fault
    env["RAY_metrics_report_interval_ms"] = "2000"
    command = [BIN / "reelserve", "up", "config.yaml", "--dashboard-port", str(free_port()), "--json"]
    with (folder / "stderr").open("w") as errors:
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=errors, text=True
        )
    try:
        yield SimpleNamespace(process=process, config=config, env=env, folder=folder)
    finally:
        process.terminate()
        process.communicate(timeout=TIMEOUT_S)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    @contextlib.contextmanager
    def start():
        snapshot_download(CPU_MODEL, allow_patterns=["*.json", "model.safetensors"])
        with up(tmp_path_factory.mktemp("up"), vlm={"source": "auto", "threads": 1}) as service:
            line = service.process.stdout.readline()
            assert line, (service.folder / "stderr").read_text()
            service.said = json.loads(line)
            service.url = service.said["studio"].rstrip("/")
            service.processes = lambda: psutil.Process(service.process.pid).children(recursive=True)
            token = subprocess.check_output(service.said["token_command"], shell=True, env=service.env)
            service.authorised = {"Authorization": f"Bearer {token.decode()}"}
            with connected(service):
                service.first_health = service.http.get("/health").json()
                yield service

    with OnDemand(start) as service:
        yield service


@pytest.fixture
def demo(shared):
    return shared.get()


@pytest.fixture
def vlm_process(demo):
    ask(demo, "Wake up.", max_tokens=1)
    (process,) = processes_named(demo, "Vlm")
    return process


def get_from_ray(service, url):
    return httpx.get(url, headers=service.authorised, trust_env=False, timeout=TIMEOUT_S).raise_for_status()


def deployments(service):
    answer = get_from_ray(service, f"{service.said['dashboard']}/api/serve/applications/")
    return answer.json()["applications"]["reelserve"]["deployments"]


def connections(service):
    found = []
    for process in service.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += process.net_connections()
    return found


def has_pending_signal(process, number):
    mask = re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return int(mask, 16) >> (number - 1) & 1


test_a_prompt_alone_gives_the_clip_and_its_timings = clips.test_a_prompt_alone_gives_the_clip_and_its_timings
test_a_b_a_alone_and_overlapping = clips.test_a_b_a_alone_and_overlapping
test_images_share_a_batch = images.test_the_items_of_n_share_a_batch_and_equal_their_solo_runs
test_a_disconnect_stops_a_chat = vlm_lifecycle.test_a_long_answer_holds_up_nobody_and_a_disconnect_stops_it


def test_a_job_is_served_under_the_route_prefix(demo):
    job = completed(demo, submit(demo))
    url = httpx.URL(demo.url).join(job["video_url"])
    whole, part = demo.http.get(url), demo.http.get(url, headers={"Range": "bytes=4-11"})
    assert hashlib.sha256(whole.content).hexdigest() == job["video_sha256"]
    assert (part.status_code, part.content) == (206, whole.content[4:12])


def test_the_vlm_starts_on_first_use_and_streams_what_it_answers(demo):
    assert demo.first_health["stages"]["Vlm"] == {"status": "idle", "replicas": 0}
    question = media("one_pixel.png"), "What is the capital of France?"
    whole = ask(demo, *question).choices[0].message.content
    chunks = ask(demo, *question, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole != ""
    health_when(demo, 200, lambda health: health["stages"]["Vlm"] == {"status": "ok", "replicas": 1})


@pytest.mark.parametrize("stream", [False, True])
def test_the_vlms_refusal_reaches_the_client(demo, stream):
    with pytest.raises(openai.BadRequestError, match=r"has 90\d\d tokens .* holds 8192") as caught:
        ask(demo, " word" * 9000, stream=stream)
    assert (caught.value.param, caught.value.type) == ("messages", "invalid_request_error")


def test_the_studio_works_under_the_route_prefix_and_links_to_the_dashboard(demo):
    with studio(demo.said["studio"]) as page:
        expect(page.locator("#stages")).to_contain_text("Denoiser \N{MULTIPLICATION SIGN}1")
        expect(page.locator("#dashboard")).to_have_attribute("href", demo.said["dashboard"])
        generate(page, PROMPT, Steps=SMALL["steps"])
        wait_for_playing(page)
        page.get_by_role("link", name="Stages").click()
        expect(page.locator("#loads tr").nth(1)).to_contain_text("iB of")
        expect(page.locator("#timeline tr").last.locator(".denoise")).to_have_count(1)


def test_plan_names_the_stages_that_really_start(cli, demo, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    planned = {process["deployment"] for process in cli("plan", "--gpus", 0, "--json").json["processes"]}
    assert planned == set(demo.http.get("/health").json()["stages"]) - {"Ingress"}


def test_it_serves_where_the_config_says_and_keeps_data_in_the_real_home(cli, demo):
    assert demo.said["studio"] == f"http://127.0.0.1:{demo.config['http_options']['port']}/video/"
    assert cli("generate", PROMPT, "-o", "a.mp4", "--steps", 1, "--url", demo.said["studio"]).code == 0
    stored = (demo.folder / ".local/share/reelserve").rglob("*.mp4")
    assert Path("a.mp4").read_bytes() in map(Path.read_bytes, stored)


def test_nothing_listens_beyond_loopback(demo):
    hosts = {each.laddr.ip for each in connections(demo) if each.status == psutil.CONN_LISTEN}
    assert hosts and hosts <= LOOPBACK


def test_every_connection_stays_on_loopback(demo):
    peers = {each.raddr.ip for each in connections(demo) if each.raddr}
    assert peers and peers <= LOOPBACK


def test_the_token_that_it_points_to_opens_the_dashboard(demo):
    url = f"{demo.said['dashboard']}/api/serve/applications/"
    assert httpx.get(url, trust_env=False, timeout=TIMEOUT_S).status_code == 401
    assert "reelserve" in get_from_ray(demo, url).text


def test_the_dashboard_lists_the_deployments(demo):
    assert set(deployments(demo)) == {"Ingress", "TextEncoder", "Denoiser", "VaeDecoder", "Vlm"}


def test_serve_deploy_changes_the_numbers_and_restarts_nothing(demo):
    def denoiser():
        details = deployments(demo)["Denoiser"]
        most = details["deployment_config"]["autoscaling_config"]["max_replicas"]
        return details["status"], most, [replica["pid"] for replica in details["replicas"]]

    *_, pids = denoiser()
    for max_replicas in (3, 1):  # and back, for the tests that follow
        config = copy.deepcopy(demo.config)
        block = next(block for block in application(config)["deployments"] if block["name"] == "Denoiser")
        block["autoscaling_config"]["max_replicas"] = max_replicas
        (demo.folder / "changed.yaml").write_text(yaml.safe_dump(config))
        command = [BIN / "serve", "deploy", "changed.yaml", "-a", demo.said["dashboard"]]
        subprocess.run(command, cwd=demo.folder, env=demo.env, check=True)
        until(lambda: denoiser()[:2] == ("HEALTHY", max_replicas))  # noqa: B023
        assert denoiser()[2] == pids


def test_the_dashboards_series_are_exported_with_their_labels(demo):
    completed(demo, submit(demo))
    ask(demo, "Hi", max_tokens=1)
    missing = [(name, labels) for name, labels in series_and_labels() if "retries" not in name]  # none died

    def all_found():
        families = text_string_to_metric_families(get_from_ray(demo, demo.said["metrics"]).text)
        found = {sample.name: set(sample.labels) for family in families for sample in family.samples}
        missing[:] = [(name, labels) for name, labels in missing if not labels <= found.get(name, set())]
        return not missing

    with contextlib.suppress(AssertionError):  # the next line names what is missing
        until(all_found)
    assert not missing


def test_ctrl_c_leaves_no_process_even_if_pressed_twice(demo, shared):
    children = demo.processes()
    (host,) = [
        child
        for child in psutil.Process(demo.process.pid).children()
        if "reelserve.ray_driver" in child.cmdline()
    ]
    try:
        host.suspend()  # so that the stop is still under way at the second press
        demo.process.send_signal(signal.SIGINT)
        until(lambda: has_pending_signal(host, signal.SIGINT))
        demo.process.send_signal(signal.SIGINT)
        host.resume()
        assert demo.process.wait(TIMEOUT_S) == 0
        assert len(children) > 5 and not [c for c in children if c.is_running() and c.status() != "zombie"]
        assert not Path(demo.said["log"]).exists()
    finally:
        shared.stop()


def test_up_fails_with_the_cause_if_a_model_cannot_load(tmp_path):
    shutil.copytree(demo_model.FOLDER, tmp_path / "broken")
    (tmp_path / "broken/text_encoder/model.safetensors").write_bytes(b"cut off")
    with up(tmp_path, models=[{"source": "./broken"}]) as service:
        assert service.process.wait(TIMEOUT_S) == 3
    last = (tmp_path / "stderr").read_text().splitlines()[-1]
    assert last.startswith("error: cannot load text_encoder from") and str(tmp_path / "broken") in last
