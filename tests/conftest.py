"""`--shuffle`, and the device fixtures. They import torch only when used, since many tests need none."""

import gc
import hashlib
from dataclasses import replace

import pytest


def pytest_addoption(parser):
    parser.addoption("--shuffle", metavar="SEED", help="run the tests in an order that the seed decides")


def shuffled_position(item, seed):
    """Shuffles at each level. A folder's or a module's tests stay together, since they share fixtures."""
    path, _, name = item.nodeid.partition("::")
    parts = [*path.split("/"), name]
    return [hashlib.sha256(repr((seed, parts[: end + 1])).encode()).digest() for end in range(len(parts))]


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    if seed := config.getoption("shuffle"):
        items.sort(key=lambda item: shuffled_position(item, seed))
    for item in items:
        if "gpu" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.cuda)


@pytest.fixture
def standin():
    """The stand-in for `cuda:0`, even where there is a GPU. Yields its counters."""
    from tests.gpu.standin import standin_gpu

    with standin_gpu() as device:
        yield device


@pytest.fixture
def gpu(request):
    """Makes "cuda" work: a real GPU if there is one, and otherwise the stand-in."""
    import torch

    from tests.gpu.devices import Gpu
    from tests.gpu.standin import state

    real = state.device is None and torch.cuda.is_available()
    if not real:
        request.getfixturevalue("standin")
    # A full collection is slow with these libraries loaded. This limits it to what the test creates.
    gc.freeze()
    return Gpu(real)


@pytest.fixture
def tolerant_presets(monkeypatch):
    """`acceleration` skips all that its gaps allow. Otherwise random weights are too erratic for it."""
    from models.sampling.step_cache import PRESETS

    for name in ("fast", "fastest"):
        monkeypatch.setitem(PRESETS, name, replace(PRESETS[name], early_tolerance=1e3, late_tolerance=1e3))
