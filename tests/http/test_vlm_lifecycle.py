"""How a VLM starts, fails to load, and drops a request. tests/service runs some of these on Ray too."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.http.calls import health_when, raw_post, until
from tests.http.chatting import REAL, ask, body
from tests.http.server import serving
from tests.models.vlm import tiny

pytestmark = pytest.mark.slow
ENDLESS = body("Count.") | {"max_tokens": 8000, "ignore_eos": True}


@pytest.fixture
def service(tmp_path):
    """No VLM has been used yet, and the folder of "tiny" does not exist."""
    vlms = [{"threads": 1}, {"source": str(tmp_path / "tiny"), "threads": 1}]
    args = {"models": [{"source": "demo"}], "vlm": vlms, "data_dir": str(tmp_path / "data"), "max_queue": 8}
    with serving(args) as service:
        yield service


@pytest.fixture
def demo(service):
    """The shared service of this name has too short a context for a long answer."""
    return service


@pytest.fixture
def vlm_process():
    return psutil.Process()


def test_vlms_are_listed_and_start_on_first_use(service):
    assert [model.id for model in service.openai.models.list()] == ["demo", REAL, "tiny"]
    assert service.http.get("/health").json()["stages"][f"Vlm-{REAL}"] == {"status": "idle", "replicas": 0}


def test_a_failed_load_is_reported_and_tried_again(service):
    def wait_for_status(status):  # with a 200 either way, because clips can still start
        health_when(service, 200, lambda health: health["stages"]["Vlm-tiny"]["status"] == status)

    failed = service.http.post("/v1/score", json=body("Hi", model="tiny") | {"target": "a"})
    assert failed.status_code == 500
    assert "cannot load the VLM" in failed.json()["error"]["message"]
    wait_for_status("failed")
    tiny.save("qwen3_5", service.args["vlm"][1]["source"])
    assert ask(service, "Hi", model="tiny").usage.completion_tokens > 0
    wait_for_status("ok")


@pytest.mark.parametrize("stream", [True, False])
def test_a_long_answer_holds_up_nobody_and_a_disconnect_stops_it(demo, vlm_process, stream):
    """Work is measured in the VLM's CPU time, with the time of ten tokens as the unit."""

    def cpu_s():
        return sum(vlm_process.cpu_times()[:2])

    def is_idle():
        before = cpu_s()
        time.sleep(0.5)
        return cpu_s() - before < 0.05

    ask(demo, "Wake up.", max_tokens=1)
    start = cpu_s()
    ask(demo, "Count.", max_tokens=10, extra_body={"ignore_eos": True})
    unit = cpu_s() - start

    with raw_post(demo, "/v1/chat/completions", json.dumps(ENDLESS | {"stream": stream})):
        until(lambda: cpu_s() > start + 2 * unit)
        assert ask(demo, "Hi", max_tokens=2).usage.completion_tokens == 2
        assert demo.http.post("/v1/score", json=body("Hi") | {"target": " Hello"}).json()["logprob"] < 0
        others_done = cpu_s()
        until(lambda: cpu_s() > others_done + unit)  # the long answer goes on
    until(is_idle)
    assert cpu_s() - start < 100 * unit  # all of it would take over 800


def test_a_full_queue_is_a_429_and_leaving_frees_it(service):
    def open_stream():
        with contextlib.suppress(openai.RateLimitError):
            return ask(service, "Count.", stream=True, max_tokens=8000, extra_body={"ignore_eos": True})

    def short_answer():
        with contextlib.suppress(openai.RateLimitError):
            return ask(service, "Hi", max_tokens=1)

    streams = [open_stream() for _ in range(8)]
    assert all(streams) and not short_answer()
    for stream in streams:
        stream.close()
    for stream in [until(open_stream) for _ in range(8)]:  # so every place has been freed
        stream.close()
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda _: until(short_answer), range(8))
        assert [answer.usage.completion_tokens for answer in answers] == [1] * 8
