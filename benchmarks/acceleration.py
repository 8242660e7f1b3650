"""`acceleration` on the demo at 30 steps, beside the alternatives: python -m benchmarks.acceleration"""

import argparse
import contextlib
import io
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import mean, median

import numpy as np
import torch
from diffusers import FirstBlockCacheConfig, MagCacheConfig, TaylorSeerCacheConfig, WanPipeline

from models import demo
from models.check.timed_pipeline import TimedPipeline
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.local import LocalPipeline
from models.spec import Spec
from training.clips import COLOURS, DIRECTIONS, SHAPES
from training.judge import read_clip

STEPS, GOOD_DB = 30, 25
ASKED = list(itertools.product(COLOURS, SHAPES, DIRECTIONS))
# Our presets and the settings below were chosen on seeds from TUNING_SEED, and never on those reported.
TUNING_SEED, REPORTED_SEED = 1000, 5000


@dataclass(frozen=True)
class Clip:
    frames: np.ndarray
    seconds: float  # in denoising
    passes: float  # the work of the transformer's blocks, in whole steps


Method = Callable[[Spec], Clip]


def request(index: int, first_seed: int) -> Spec:
    prompt = "a {} {} moving {}".format(*ASKED[index % len(ASKED)])
    return Spec(prompt, 64, 64, 17, 8, STEPS, guidance_scale=3.0, noise_seed=first_seed + index)


def ours(pipeline: LocalPipeline, acceleration: str = "exact", steps: int = STEPS) -> Method:
    def run(spec: Spec) -> Clip:
        output = pipeline.generate([replace(spec, acceleration=acceleration, steps=steps)])
        seconds = next(s.end - s.start for s in output.trace.spans if s.stage == "denoise")
        skipped = output.trace.effective.get("skipped_steps", [])
        assert isinstance(skipped, list)
        return Clip(output.frames[0], seconds, steps - len(skipped))

    return run


def stock(cache: object = None) -> Method:
    timed, calls = TimedPipeline(WanPipeline.from_pretrained(demo.FOLDER)), list[None]()
    transformer = timed.pipeline.transformer
    for block in transformer.blocks:  # a layer that no cache replaces, so it runs only if its block does
        block.ffn.net[0].register_forward_hook(lambda *_: calls.append(None))
    if cache:
        transformer.enable_cache(cache)

    def run(spec: Spec) -> Clip:
        calls.clear()
        names = "prompt", "width", "height", "num_frames", "steps", "guidance_scale"
        frames = timed.generate({name: getattr(spec, name) for name in names}, spec.noise_seed)
        return Clip(frames, timed.seconds["denoise"], len(calls) / (2 * len(transformer.blocks)))

    return run


def magnitude_ratios() -> list[float]:
    """MagCache's calibration, which it gives only by printing: a list for each guidance branch."""
    calibrating = stock(MagCacheConfig(calibrate=True, num_inference_steps=STEPS))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for index in range(0, len(ASKED), 19):
            calibrating(request(index, TUNING_SEED))
    lists = [json.loads(line) for line in printed.getvalue().splitlines() if line.startswith("[1.0")]
    return np.mean(lists, axis=0).tolist()


def taylor_seer(interval: int) -> Method:
    """The lite mode extrapolates the output. On the demo it is faster than caching each layer."""
    return stock(TaylorSeerCacheConfig(interval, use_lite_mode=True))


def our_methods() -> dict[str, Method]:
    family = demo.open_family(Checkpoint.open(str(demo.FOLDER)), {})
    pipeline = LocalPipeline(family, LoadOptions(threads=1))
    return {
        **{name: ours(pipeline, name) for name in ("exact", "fast", "fastest")},
        **{f"{steps} steps": ours(pipeline, steps=steps) for steps in (12, 10)},
        # These two show how small a change can move a clip.
        "29 steps": ours(pipeline, steps=29),
        "exact in bf16": ours(LocalPipeline(family, LoadOptions(threads=1, dtype="bf16"))),
    }


def diffusers_methods() -> dict[str, Method]:
    """Each cache at about the speed of `fast`, and where it gets that far, of `fastest`."""
    ratios = magnitude_ratios()
    return {
        "stock diffusers": stock(),
        "MagCache 0.5": stock(MagCacheConfig(0.5, 5, 0.1, STEPS, ratios)),
        "MagCache 2": stock(MagCacheConfig(2.0, 5, 0.1, STEPS, ratios)),
        "TaylorSeer 4": taylor_seer(4),
        "TaylorSeer 6": taylor_seer(6),
        "first-block cache 0.5": stock(FirstBlockCacheConfig(threshold=0.5)),
    }


def compare(methods: dict[str, Method], indices: Sequence[int], first_seed: int) -> None:
    """The first method is the exact one. They take turns, so that a slow moment hits all alike."""
    rows: dict[str, list[tuple[float, float, float, bool]]] = {name: [] for name in methods}
    for index in indices:
        clips = {name: method(request(index, first_seed)) for name, method in methods.items()}
        exact = next(iter(clips.values()))
        for name, clip in clips.items():
            seen, squared = read_clip(clip.frames), np.mean((clip.frames.astype(float) - exact.frames) ** 2)
            psnr = 10 * np.log10(255**2 / squared) if squared else np.inf
            right = (seen.colour, seen.shape, seen.direction) == ASKED[index % len(ASKED)]
            rows[name].append((exact.seconds / clip.seconds, clip.passes, psnr, right))
    print(f"{'':26}speed-up  passes  median dB  worst dB  under {GOOD_DB}  right, of {len(indices)}")
    for name, row in rows.items():
        speed, passes, psnrs, rights = zip(*row, strict=True)
        fidelity = f"{median(psnrs):11.1f}{min(psnrs):10.1f}{sum(psnr < GOOD_DB for psnr in psnrs):10}"
        print(f"{name:26}{median(speed):7.2f}x{mean(passes):8.1f}{fidelity}{sum(rights):7}", flush=True)


def main() -> None:
    groups = {"ours": our_methods, "diffusers": diffusers_methods}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=groups)
    parser.add_argument("--clips", type=int, default=len(ASKED))
    parser.add_argument("--first-seed", type=int, default=REPORTED_SEED)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # as the service runs the demo
    for name in [arguments.only] if arguments.only else groups:
        compare(groups[name](), range(arguments.clips), arguments.first_seed)


if __name__ == "__main__":
    main()
