"""A family written for release 0.1 has none of the optional hooks, and imports from the old paths."""

import importlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from models import demo
from models.demo import FOLDER
from models.engines.denoise import DenoiseEngine
from models.families.protocol import DenoiseStage, Sampler, can_pause, can_pause_decode, optional_hook
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from tests.models.parity import load, shared
from tests.models.pausing import inputs_for, saved_after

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


def test_a_sampler_without_the_optional_hooks_gives_the_same_clip(tolerant_presets):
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


class Wrapping(demo.Demo):
    def load_denoiser(self, loader):
        return super().load_denoiser(loader)


class OptedIn(Wrapping):
    pausable = True


def test_a_plugin_with_a_loader_of_its_own_pauses_only_if_it_says_so():
    family = demo.open_family(Checkpoint.open(str(FOLDER)), {})
    family.card = replace(family.card, family="adjusted")
    assert can_pause(family) and can_pause_decode(family)
    wrapping = Wrapping(family.checkpoint, family.card)
    assert not can_pause(wrapping) and can_pause_decode(wrapping)
    assert can_pause(OptedIn(family.checkpoint, family.card))
    family.load_denoiser, family.load_vae = wrapping.load_denoiser, wrapping.load_vae
    assert not can_pause(family) and not can_pause_decode(family)
    family.pausable = family.pausable_decode = True
    assert can_pause(family) and can_pause_decode(family)


def test_a_family_that_cannot_pause_neither_saves_nor_restores():
    pipeline = shared(FOLDER)
    family = pipeline.denoiser.family
    inputs = inputs_for(pipeline, [family.card.default_spec("a red circle", width=32, height=32, steps=1)])
    engine = DenoiseEngine(Wrapping(family.checkpoint, family.card), LoadOptions(threads=1))
    engine.start(*inputs, saved_after(pipeline.denoiser, inputs, 1))
    with pytest.raises(RuntimeError, match="cannot save a run"):
        engine.save()
    assert engine.step().index == 0
    assert "started over" in engine.finish()[1].notes[0].warnings[0]
