import contextlib
import json
import time
from pathlib import Path

import httpx

from reelserve.launch import serve_config

ROOT = Path(__file__).parents[3]
SMALL = {"width": 32, "height": 32, "num_frames": 5, "steps": 2, "seed": 7}
MAX_QUEUE = 4
STUNTS_ENV = {"PYTHONPATH": str(ROOT)}


def stunt_config(folder, deployments=None, model=None, **args):
    """The model "stunts", which writes its notes to `folder`."""
    family = {"family": "tests.service.jobs.stunts:open_family", "options": {"folder": str(folder)}}
    models = [{"source": "demo", "name": "stunts", **family, **(model or {})}]
    return serve_config(
        {"models": models, "vlm": None, "data_dir": str(folder / "data"), **args}, deployments
    )


def until(condition, seconds=240):
    """The first truthy value. A service may refuse connections meanwhile."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        with contextlib.suppress(httpx.TransportError):
            if value := condition():
                return value
        time.sleep(0.1)
    raise AssertionError(f"not within {seconds} s")


def submit(service, prompt="a red circle moving left", headers=None, **fields):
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


def notes(folder, stage):
    """The process id of each slow call that a stage has begun."""
    path = folder / stage
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


def metric(service, series, *labels):
    """The sum over the replicas, or None before the first export."""
    url, token = f"http://127.0.0.1:{service.metrics_port}/metrics", f"Bearer {service.ray_token}"
    lines = (
        httpx.get(url, headers={"Authorization": token}, trust_env=False).raise_for_status().text.splitlines()
    )
    found = [
        line for line in lines if line.startswith(series + "{") and all(label in line for label in labels)
    ]
    return sum(float(line.rpartition(" ")[2]) for line in found) if found else None


def files_under(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file() and path.name != "lock")
