"""What the image families' tests share."""

import inspect
from dataclasses import replace

import numpy as np
import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.spec import Spec
from tests.models.parity import TOLERANCE, relative_error, run_stock

FIELDS = "negative_prompt", "guidance_scale", "true_cfg_scale", "num_frames"


def open_family(folder, name="auto", **options):
    return find_family(Checkpoint.open(str(folder)), name, options)


def request(**fields):
    defaults = {"prompt": "a red circle", "num_frames": 1, "fps": 1, "steps": 3, "noise_seed": 7}
    return Spec(**defaults | fields, step_dump=True)


def stock(pipeline, spec, **arguments):
    """The stock pipeline's steps and clips, given the request's fields that it has."""
    known = inspect.signature(pipeline.__call__).parameters
    sent = {name: getattr(spec, name) for name in FIELDS if name in known and getattr(spec, name) is not None}
    steps, output = run_stock(pipeline, spec, **sent | arguments)
    return steps, output[0][:, None] if output[0].ndim == 4 else output[0]


def assert_items_equal_solo_runs(pipeline, first):
    specs = [first, replace(first.item(1), prompt="a green square moving up", negative_prompt="white")]
    together = pipeline.generate(specs)
    for index, spec in enumerate(specs):
        solo = pipeline.generate([spec])
        assert relative_error(together.steps[-1][index], solo.steps[-1][0]) < TOLERANCE
        assert np.abs(together.frames[index].astype(int) - solo.frames[0]).max() <= 1
        assert together.report.noise_sha256[index] == solo.report.noise_sha256[0]


def count_kernel_calls(monkeypatch, backend):
    """A list that grows by one whenever the real kernel runs."""
    calls, name = [], AttentionBackendName(backend)
    kernel = _AttentionBackendRegistry._backends[name]
    monkeypatch.setitem(
        _AttentionBackendRegistry._backends, name, lambda **kw: calls.append(1) or kernel(**kw)
    )
    return calls


def first_draw(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).numpy().tobytes()
