"""Runs a batch undisturbed, and again with an interruption at every step."""

import json
from dataclasses import replace

from models.inputs import Inputs
from models.sampling.state_file import read_state, write_state

# What a run reports about its own time and traffic, which an interruption changes.
VARYING = ("offload_bytes_per_step",)


def inputs_for(pipeline, specs, pictures=()):
    inputs = [Inputs.of(each) for each in pictures]
    if inputs:
        specs = [each.described_in(spec) for each, spec in zip(inputs, specs, strict=True)]
    return specs, pipeline.text.encode(specs, inputs), pipeline.vae.encode(specs, inputs) if inputs else None


def finish(engine, total):
    for _ in range(total - engine.steps_done):
        engine.step()
    return engine.finish()


def undisturbed(engine, inputs):
    return finish(engine, engine.start(*inputs))


def saved_after(engine, inputs, steps):
    engine.start(*inputs)
    for _ in range(steps):
        engine.step()
    saved = engine.save()
    engine.abandon()
    return saved


def through_file(saved, path):
    json.dumps(saved.values, allow_nan=False)
    write_state(saved, path)
    return read_state(path.read_bytes())


def interrupted(engine, inputs, path, other=None):
    """Before each step and before `finish`: saves, takes a step of another batch, and restores."""
    specs, *encoded = inputs
    other = other or ([replace(spec, noise_seed=spec.noise_seed + 99) for spec in specs], *encoded)
    total = engine.start(*inputs)
    for step in range(total + 1):
        saved = through_file(engine.save(), path)
        engine.abandon()
        engine.start(*other)
        engine.step()
        assert engine.start(*inputs, saved) == total
        assert engine.steps_done == saved.step == step
        if step < total:
            assert engine.step().index == step
    return engine.finish()


def essence(result):
    """All of a run's result that an interruption must leave as it is."""
    latents, report = result
    return (
        {name: (array.dtype, array.shape, array.data.tobytes()) for name, array in latents.arrays.items()},
        [state.generator.tobytes() for state in latents.noise],
        report.noise_sha256,
        report.notes,
        {key: value for key, value in report.trace.effective.items() if key not in VARYING},
    )
