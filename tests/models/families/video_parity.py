"""Requests and comparisons that the tests of LTX-Video, LTX-2 and CogVideoX share."""

from dataclasses import replace

import numpy as np
import torch

from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.spec import Spec
from tests.models.parity import assert_matches, load, picture, run_stock, shared

TWO_RANKS = [(2, 1), (1, 2)]


def family_of(folder, **options):
    return find_family(Checkpoint.open(str(folder)), options=options)


def requests(task="t2v", count=1, **settings):
    """`count` requests for one batch, each with its own text, seed and picture."""
    base = {"fps": 12.5, "steps": 3, "guidance_scale": 4.0, "negative_prompt": "blue square"}
    first = Spec(" a red circle moving left", task=task, noise_seed=7, step_dump=True, **base | settings)
    second = replace(
        first.item(1), prompt="a green square moving up on a white background", negative_prompt=""
    )
    return [first, second][:count], [picture(), picture(31, 45)][:count] if task == "i2v" else []


def stock_batch(pipeline, specs, pictures, **arguments):
    """Each request run alone, then joined: the steps' latents, the frames and the sound."""
    runs = []
    for index, spec in enumerate(specs):
        own = {name: getattr(spec, name) for name in ("negative_prompt", "num_frames", "guidance_scale")}
        torch.manual_seed(spec.noise_seed)  # for a decoder that draws from the global generator
        runs.append(
            run_stock(pipeline, spec, **own, **arguments, **{"image": pictures[index]} if pictures else {})
        )
    steps = [torch.cat(latents) for latents in zip(*(steps for steps, _ in runs), strict=True)]
    sound = np.concatenate([output.audio for _, output in runs]) if "audio" in runs[0][1] else None
    return steps, np.concatenate([output.frames for _, output in runs]), sound


def assert_matches_stock(want, folder, specs, pictures, ranks=None, layouts=(), **options):
    """On one rank, and on every rank of each layout."""
    steps, frames, sound = want
    pipeline = (load if "device" in options else shared)(folder, **options)
    outputs = [pipeline.generate(specs, pictures)]
    for layout in layouts:
        outputs += ranks.generate(layout, folder, specs, pictures, **options)
    for output in outputs:
        assert_matches(output, steps, frames)
        if sound is not None:
            length = min(sound.shape[2], output.sound.shape[2])
            assert sound.std(axis=2).min() > 1e-3, "silence would match anything"
            assert np.abs(output.sound[..., :length] - sound[..., :length]).max() < 1e-5
            assert not output.sound[..., length:].any()
    return outputs[0]


def assert_tiles_match_stock(stock_pipeline, ours, specs, tiles, **arguments):
    """`ours` was loaded with `vae_tiling`; `tiles` are sizes small enough to divide a tiny clip."""
    whole = stock_batch(stock_pipeline, specs, [], **arguments)[1]
    for vae in (stock_pipeline.vae, ours.vae.loader.modules["vae"]):
        vae.enable_tiling(**tiles)
    steps, frames, _ = stock_batch(stock_pipeline, specs, [], **arguments)
    assert np.abs(frames - whole).max() > 0.01, "no tile had a seam"
    assert_matches(ours.generate(specs), steps, frames)
