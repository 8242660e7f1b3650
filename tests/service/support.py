import contextlib

import psutil

from reelserve.launch import Service
from tests.http.calls import TIMEOUT_S, connected, make_clip  # noqa: F401

RAY_TEST_ENV = {
    # Ray's workers run at a low priority by default, so tests that run beside them would starve them.
    "RAY_worker_niceness": "0",
    # Less bookkeeping while a service is idle.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
    "RAY_task_events_report_interval_ms": "0",
}


@contextlib.contextmanager
def running(config, env=None, api_key=None, **ray_options):
    """A healthy `Service` without GPUs, with the clients `.http` and `.openai` and the config's `.args`."""
    if "address" not in ray_options:
        ray_options.setdefault("num_gpus", 0)
    service = Service(config, RAY_TEST_ENV | (env or {}), **ray_options)
    service.args = config["applications"][0]["args"]
    service.start()
    try:
        service.wait_until_healthy(TIMEOUT_S)
        with connected(service, api_key):
            yield service
    finally:
        service.stop()


class OnDemand(contextlib.ExitStack):
    """A service that tests share. If one of them stops it, the next to need it starts another."""

    def __init__(self, start):
        """`start` gives a context manager for the service."""
        super().__init__()
        self._start, self._service = start, None

    def get(self, **options):
        if self._service is None:
            self._service = self.enter_context(self._start(**options))
        return self._service

    def stop(self):
        self._service = None
        self.close()


def processes_named(service, name):
    """The service's Ray workers whose title has `name`, such as "Rank" or "TextEncoder"."""
    found = []
    for process in service.processes():
        with contextlib.suppress(psutil.Error, IndexError):  # it has just ended
            title = process.cmdline()[0]
            if title.startswith("ray::") and name in title:
                found.append(process)
    return found


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
