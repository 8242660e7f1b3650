"""`acceleration` on the demo at 30 steps, beside the alternatives: python -m benchmarks.acceleration"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import numpy as np
from diffusers import FirstBlockCacheConfig, TaylorSeerCacheConfig, WanPipeline

from models import demo
from models.check.timed_pipeline import TimedPipeline
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.local import LocalPipeline
from models.spec import Spec
from training.clips import COLOURS, DIRECTIONS, SHAPES
from training.judge import read_clip

STEPS = 30
WAN_LAYERS = r"blocks\.\d+\.(attn1|attn2|ffn)"  # TaylorSeer's default patterns match none of them
ASKED = [(c, s, d) for (c, d), s in zip(itertools.product(COLOURS, DIRECTIONS), itertools.cycle(SHAPES))]
Method = Callable[[Spec], tuple[np.ndarray, float]]  # returns the frames and the seconds spent denoising


def ours(pipeline: LocalPipeline, acceleration: str = "exact", steps: int = STEPS) -> Method:
    def run(spec: Spec) -> tuple[np.ndarray, float]:
        output = pipeline.generate([replace(spec, acceleration=acceleration, steps=steps)])
        return output.frames[0], next(s.end - s.start for s in output.trace.spans if s.stage == "denoise")

    return run


def stock(cache: object = None) -> Method:
    timed = TimedPipeline(WanPipeline.from_pretrained(demo.FOLDER))
    if cache:
        timed.pipeline.transformer.enable_cache(cache)

    def run(spec: Spec) -> tuple[np.ndarray, float]:
        names = "prompt", "width", "height", "num_frames", "steps", "guidance_scale"
        return timed.generate({name: getattr(spec, name) for name in names}, spec.noise_seed), timed.seconds[
            "denoise"
        ]

    return run


def compare(methods: dict[str, Method]) -> None:
    """The first method is the exact one."""
    rows: dict[str, list[tuple[float, float, bool]]] = {name: [] for name in methods}
    for seed, asked in enumerate(ASKED):
        spec = Spec(
            "a {} {} moving {}".format(*asked), 64, 64, 17, 8, STEPS, guidance_scale=3.0, noise_seed=seed
        )
        results = {name: method(spec) for name, method in methods.items()}
        exact, exact_seconds = next(iter(results.values()))
        for name, (frames, seconds) in results.items():
            seen, squared = read_clip(frames), np.mean((frames.astype(float) - exact) ** 2)
            psnr = 10 * np.log10(255**2 / squared) if squared else np.inf
            rows[name].append(
                (exact_seconds / seconds, psnr, (seen.colour, seen.shape, seen.direction) == asked)
            )
    for name, row in rows.items():
        speed, psnr, right = zip(*row, strict=True)
        fidelity = f"{np.mean(psnr):.1f} dB (least {min(psnr):.1f})"
        print(f"{name:24} {median(speed):.2f}x  {fidelity}  {sum(right)}/{len(right)} right")


def main() -> None:
    pipeline = LocalPipeline(demo.open_family(Checkpoint.open(str(demo.FOLDER)), {}), LoadOptions())
    presets = {name: ours(pipeline, name) for name in ("exact", "fast", "fastest")}
    compare(presets | {f"{steps} steps": ours(pipeline, steps=steps) for steps in (13, 10)})
    hooks = {
        "first-block cache": FirstBlockCacheConfig(threshold=0.2),
        "TaylorSeer cache": TaylorSeerCacheConfig(cache_interval=4, cache_identifiers=[WAN_LAYERS]),
    }
    compare({"stock diffusers": stock()} | {name: stock(config) for name, config in hooks.items()})


if __name__ == "__main__":
    main()
