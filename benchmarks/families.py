"""Each family's denoiser in bf16 against stock diffusers, alternating: python -m benchmarks.families"""

import argparse
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.arithmetic import count_flops, matmul_rate
from benchmarks.random_wan import NEGATIVE, PROMPT
from benchmarks.slim_models import SLIM_MODELS, Slim
from models.check.stock_arguments import set_scheduler, stock_arguments
from models.check.stock_classes import stock_class
from models.check.timed_pipeline import TimedPipeline
from models.engines.denoise import DenoiseEngine
from models.engines.text import TextEngine
from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.spec import Spec
from models.wire import EncodedText

STEPS = 2
GUIDED = {"guidance_scale": 5.0, "negative_prompt": NEGATIVE}  # FLUX.1-dev takes its scale as an input


def denoise(engine: DenoiseEngine, spec: Spec, text: EncodedText) -> float:
    start = time.perf_counter()
    for _ in range(engine.start([spec], text, None)):
        engine.step()
    engine.finish()
    return time.perf_counter() - start


def compare(name: str, slim: Slim, folder: Path, rounds: int) -> None:
    family = find_family(Checkpoint.open(str(slim.save(folder))), options=slim.options)
    size = dict(zip(("width", "height", "num_frames"), slim.size, strict=True))
    family.card = replace(family.card, defaults={**family.card.defaults, **size})
    spec = family.card.default_spec(PROMPT, steps=STEPS, **GUIDED)
    spec = spec if family.card.guided(spec) else replace(spec, negative_prompt=None)
    options = LoadOptions(dtype="bf16")
    text = TextEngine(family, options).encode([spec])
    eager, compiled = (DenoiseEngine(family, replace(options, compile=on)) for on in (False, True))
    pipeline = stock_class(family, spec.task).from_pretrained(family.checkpoint.source, dtype=torch.bfloat16)
    set_scheduler(pipeline, family, spec)
    timed, arguments = TimedPipeline(pipeline), stock_arguments(pipeline, family, spec)

    def stock() -> float:
        timed.call(arguments, 0, output_type="latent")
        return timed.seconds["denoise"]

    flops, _ = count_flops(partial(denoise, eager, spec, text))  # this warms it up too
    stock()
    rows, rate = [], 0.0
    for _ in range(rounds):
        rows.append((stock(), denoise(eager, spec, text), denoise(compiled, spec, text)))
        rate = max(rate, matmul_rate(torch.bfloat16))  # in each round, since a shared machine's speed drifts
    print(f"{name}: stock {median(row[0] for row in rows):.2f} s; matmuls at {rate / 1e12:.2f} TFLOP/s")
    for index, side in ((1, "eager"), (2, "compiled")):
        seconds, ratios = median(row[index] for row in rows), [row[0] / row[index] for row in rows]
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        share = flops / seconds / rate
        print(f"  {side:9} {seconds:.2f} s  {median(ratios):.2f}x {spread}  {share:.0%} of the matmul rate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(SLIM_MODELS), default=list(SLIM_MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, SLIM_MODELS[name], Path(folder), options.rounds)


if __name__ == "__main__":
    main()
