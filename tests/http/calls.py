"""Requests to a service, and waits for its states. A `service` has an httpx client as `.http`."""

import contextlib
import json
import os
import socket
import time
from pathlib import Path

import httpx
import openai

PROMPT = "a red circle moving left"
SMALL = {"width": 32, "height": 32, "num_frames": 5, "steps": 2, "seed": 7}
# Only a hang may reach this limit, so it is far above what a slow, busy machine needs.
TIMEOUT_S = 600


@contextlib.contextmanager
def connected(service, api_key=None):
    """Gives `service`, which has a `.url`, the clients `.http` and `.openai`."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    # A server may close an idle connection just as it is reused, so none is kept.
    options = {"timeout": TIMEOUT_S, "trust_env": False}
    limits = httpx.Limits(max_keepalive_connections=0)
    with (
        httpx.Client(base_url=service.url, headers=headers, limits=limits, **options) as service.http,
        openai.OpenAI(
            base_url=f"{service.url}/v1",
            api_key=api_key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(**options),
        ) as service.openai,
    ):
        yield service


def until(condition, seconds=TIMEOUT_S):
    """The first truthy value of `condition()`. The service may refuse connections meanwhile."""
    end, pause = time.monotonic() + seconds, 0.01
    while time.monotonic() < end:
        with contextlib.suppress(httpx.TransportError):
            if value := condition():
                return value
        time.sleep(pause)
        pause = min(1.5 * pause, 0.5)  # a long wait must not take the CPU from what it waits for
    raise AssertionError(f"not within {seconds} s")


def health_when(service, status_code, condition=lambda health: True):
    """/health may answer from a state that is a second old, so wait for the state that you need."""

    def look():
        answer = service.http.get("/health")
        return answer.status_code == status_code and condition(answer.json()) and answer.json()

    return until(look)


def make_clip(service, prompt=PROMPT, **fields):
    answer = service.http.post("/v1/clips", json={"prompt": prompt, **fields})
    assert answer.status_code == 200, answer.text
    return answer.json()


def submit(service, prompt=PROMPT, headers=None, **fields):
    answer = service.http.post("/v1/videos", json={"prompt": prompt, **SMALL, **fields}, headers=headers)
    assert answer.status_code == 200, answer.text
    return answer.json()


def job_when(service, job, condition):
    def look():
        answer = service.http.get(f"/v1/videos/{job['id']}")
        assert answer.status_code != 404, "the job is lost"
        return answer.status_code == 200 and condition(answer.json()) and answer.json()

    return until(look)


def ended(service, job):
    return job_when(service, job, lambda now: now["status"] in ("completed", "failed"))


def completed(service, job):
    job = ended(service, job)
    assert job["status"] == "completed", job["error"]
    return job


def events(service, job):
    with service.http.stream("GET", f"/v1/videos/{job['id']}/events") as stream:
        assert stream.headers["content-type"].startswith("text/event-stream")
        yield from (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: "))


@contextlib.contextmanager
def raw_post(service, route, body="", length=None):
    """The socket of a POST whose answer has not been read. Leaving the block hangs up."""
    url = httpx.URL(service.url + route)
    head = [f"POST {url.path} HTTP/1.1", "Host: a", f"Content-Length: {length or len(body)}"]
    if key := service.http.headers.get("Authorization"):
        head.append(f"Authorization: {key}")
    with socket.create_connection((url.host, url.port), timeout=TIMEOUT_S) as client:
        client.sendall("\r\n".join([*head, "", body]).encode())
        yield client


def files_under(folder):
    """Unlike `rglob`, `os.walk` passes over a folder that the service removes meanwhile."""
    return sorted(Path(top, name) for top, _, names in os.walk(folder) for name in names if name != "lock")


def clips_in_progress(service):
    """Each clip or job that an ingress is working on has a folder in that ingress's scratch folder."""
    scratch = Path(service.args["data_dir"], "scratch")
    return [Path(top) for top, _, _ in os.walk(scratch) if Path(top).parent.parent == scratch]


def make_idle(service):
    """Cancels the jobs that an earlier test has left, and waits until nothing is in progress."""
    for job in service.http.get("/v1/videos", params={"limit": 100, "kind": "all"}).json()["data"]:
        if job["completed_at"] is None:
            service.http.delete(f"/v1/videos/{job['id']}")
    until(lambda: not clips_in_progress(service))


def post_job(service, route, prompt=PROMPT, **fields):
    """Unlike `submit`, it leaves the size to the service."""
    answer = service.http.post(route, json={"prompt": prompt, "steps": 2, "seed": 7, **fields})
    assert answer.status_code == 200, answer.text
    return answer.json()


def download(service, job, **query):
    """Waits for the job first."""
    url = f"/v1/videos/{completed(service, job)['id']}/content"
    return service.http.get(url, params=query).raise_for_status().content


def refusal(service, route, status=400, **fields):
    answer = service.http.post(route, json={"prompt": PROMPT, **fields})
    assert answer.status_code == status, answer.text
    error = answer.json()["error"]
    return error if isinstance(error, str) else error["message"]
