import contextlib

import httpx

from reelserve.launch import Service
from reelserve.ports import free_port


@contextlib.contextmanager
def running(config, env=None, **ray_options):
    """A healthy `Service` without GPUs, with an httpx client as `.http` and the config's `.args`."""
    if ray_options.get("include_dashboard"):
        ray_options["dashboard_port"] = free_port()
    if "address" not in ray_options:
        ray_options.setdefault("num_gpus", 0)
    service = Service(config, env, **ray_options)
    service.args = config["applications"][0]["args"]
    service.dashboard_port = ray_options.get("dashboard_port")
    service.start()
    try:
        service.wait_until_healthy(600)
        with httpx.Client(base_url=service.url, timeout=300, trust_env=False) as service.http:
            yield service
    finally:
        service.stop()


def processes_named(service, name):
    """The service's Ray workers whose title has `name`, such as "Rank" or "TextEncoder"."""
    found = []
    for process in service.processes():
        with contextlib.suppress(Exception):
            title = process.cmdline()[0]
            if title.startswith("ray::") and name in title:
                found.append(process)
    return found


def make_clip(service, prompt="a red circle moving left", **fields):
    answer = service.http.post("/v1/clips", json={"prompt": prompt, **fields})
    assert answer.status_code == 200, answer.text
    return answer.json()
