"""A family written for release 0.1 has none of the optional hooks, and imports from the old paths."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest

from models.demo import FOLDER
from models.families.protocol import DenoiseStage, Sampler, optional_hook
from tests.models.parity import load

PATHS = [
    ("Card", "models.card", "models.spec.card"),
    ("Grid", "models.grid", "models.spec.grid"),
    ("Checkpoint", "models.checkpoint", "models.loading.checkpoint"),
    ("LoadOptions", "models.options", "models.loading.options"),
    ("Loader", "models.loading", "models.loading.loader"),
    ("Noise", "models.noise", "models.sampling.noise"),
]


@pytest.mark.parametrize(("name", "old_path", "new_path"), PATHS)
def test_an_old_import_path_gives_todays_object(name, old_path, new_path):
    found = getattr(importlib.import_module(old_path), name)
    assert found is getattr(importlib.import_module(new_path), name)


class WithoutHooks:
    def __init__(self, sampler):
        self._sampler = sampler

    def __getattr__(self, name):
        if name in ("phase", "close"):
            raise AttributeError(name)
        return getattr(self._sampler, name)


def test_a_sampler_without_the_optional_hooks_gives_the_same_clip():
    pipeline = load(FOLDER)
    spec = pipeline.denoiser.card.default_spec(
        "a red circle", width=32, height=32, num_frames=5, steps=8, acceleration="fast"
    )
    expected, stage = pipeline.generate([spec]), pipeline.denoiser.stage
    pipeline.denoiser.stage = SimpleNamespace(start=lambda batch: WithoutHooks(stage.start(batch)))
    assert np.array_equal(pipeline.generate([spec]).frames, expected.frames)


def test_a_hook_of_its_own_is_called_and_a_missing_one_does_nothing():
    assert optional_hook(SimpleNamespace(phase=lambda step: step // 2), Sampler.phase)(5) == 2
    assert optional_hook(object(), DenoiseStage.warm_up)(None) is None
