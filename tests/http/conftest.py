"""The HTTP app on in-process engines. No test here starts Ray."""

import contextlib

import pytest

from reelserve.config import application, read_config
from tests.http.calls import make_idle
from tests.http.server import QUICK_VLM, serving
from tests.models.vlm import tiny
from tests.reelserve.conftest import cli  # noqa: F401
from tests.service.jobs.helpers import MAX_QUEUE, clear_notes, stunt_config


@pytest.fixture(scope="package")
def shared_demo(tmp_path_factory):
    args = application(read_config(None))["args"] | {"data_dir": str(tmp_path_factory.mktemp("data"))}
    args["vlm"] |= QUICK_VLM
    with serving(args) as service:
        yield service


@pytest.fixture
def demo(shared_demo):
    """The shipped config, which serves the demo model and SmolVLM2. It may hold other tests' results."""
    make_idle(shared_demo)
    return shared_demo


@pytest.fixture
def tiny_vlm(tmp_path):
    """The demo model beside a VLM with random weights, for tests in which its answers may be nonsense."""
    vlm = {"source": str(tiny.save("qwen3_vl", tmp_path / "vlm")), "threads": 1}
    with serving({"models": [{"source": "demo"}], "vlm": vlm, "data_dir": str(tmp_path / "data")}) as service:
        yield service


@pytest.fixture
def start_stunts(tmp_path):
    """Starts a service of this test's own, with the model "stunts" and the given `args`."""

    def start(api_keys=(), **args):
        config = stunt_config(tmp_path, **args)
        service = cleanup.enter_context(serving(application(config)["args"], api_keys))
        service.notes, service.ingress_replicas = tmp_path, 1
        cleanup.callback(clear_notes, service)  # a stage that is still held could not stop
        return service

    with contextlib.ExitStack() as cleanup:
        yield start


@pytest.fixture
def stunts(start_stunts):
    """Like the fixture of this name in tests/service/jobs, so that a test can run on both."""
    return start_stunts(["ann", "bob"], max_queue=MAX_QUEUE)
