import functools

import pytest

from models.vlm.engine import VlmEngine
from models.vlm.loading import load
from tests.models.vlm import tiny
from tests.models.vlm.reference import Reference


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda kind: tiny.save(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def reference(checkpoint):
    return functools.cache(lambda kind: Reference(checkpoint(kind)))


@pytest.fixture
def start(checkpoint):
    """Gives an engine and its model."""
    engines = []

    def start(kind, dtype="fp32", **bounds):
        model, processor = load(checkpoint(kind), dtype=dtype)
        engines.append(VlmEngine(model, processor, **bounds))
        return engines[-1], model

    yield start
    for engine in engines:
        assert engine.alive
        engine.close()
