"""Each family's denoiser in bf16 against stock diffusers, alternating: python -m benchmarks.families

On a GPU the requests have each model's default size, and stock diffusers is also timed compiled.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.arithmetic import count_flops, matmul_rate
from benchmarks.random_wan import NEGATIVE, PROMPT
from benchmarks.slim_models import SLIM_MODELS, Slim
from models.check.measuring import release_memory, synchronized_time
from models.check.stock_arguments import set_scheduler, stock_arguments
from models.check.stock_classes import stock_class
from models.check.timed_pipeline import TimedPipeline
from models.engines.denoise import DenoiseEngine
from models.engines.text import TextEngine
from models.families import find_family
from models.families.protocol import Family
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.optimize.compiling import repeated_blocks
from models.spec import Spec
from models.wire import EncodedText

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = {"cpu": 2, "cuda": 8}[DEVICE]
GUIDED = {"guidance_scale": 5.0, "negative_prompt": NEGATIVE}  # FLUX.1-dev takes its scale as an input
Side = Callable[[], float]  # denoises, and returns the seconds that it took


@dataclass(frozen=True)
class Comparison:
    spec: Spec
    flops: int
    stock: dict[str, Side]
    ours: dict[str, Side]


def denoise(engine: DenoiseEngine, spec: Spec, text: EncodedText) -> float:
    start = synchronized_time()
    for _ in range(engine.start([spec], text, None)):
        engine.step()
    engine.finish()
    return synchronized_time() - start


def stock_side(family: Family, spec: Spec, *, compiled: bool) -> Side:
    pipeline = stock_class(family, spec.task).from_pretrained(family.checkpoint.source, dtype=torch.bfloat16)
    set_scheduler(pipeline.to(DEVICE), family, spec)
    denoiser = pipeline.components.get("transformer") or pipeline.unet
    for block in repeated_blocks(denoiser) if compiled else ():
        block.compile(dynamic=False)  # as `compile_repeated_blocks` does, for this one size
    timed, arguments = TimedPipeline(pipeline), stock_arguments(pipeline, family, spec)

    def run() -> float:
        timed.call(arguments, 0, output_type="latent")
        return timed.seconds["denoise"]

    return run


def prepare(slim: Slim, folder: Path, quant: str | None = None) -> Comparison:
    """Loads every side, and runs each once."""
    family = find_family(Checkpoint.open(str(slim.save(folder, DEVICE))), options=slim.options)
    if DEVICE == "cpu":
        size = dict(zip(("width", "height", "num_frames"), slim.size, strict=True))
        family.card = replace(family.card, defaults={**family.card.defaults, **size})
    spec = family.card.default_spec(PROMPT, steps=STEPS, **GUIDED)
    spec = spec if family.card.guided(spec) else replace(spec, negative_prompt=None)
    options = LoadOptions(device=DEVICE, dtype="bf16")
    text = TextEngine(family, options).encode([spec])
    variants = {"eager": options, "compiled": replace(options, compile=True)}
    variants |= {quant: replace(options, compile=True, quant=quant)} if quant else {}
    ours: dict[str, Side] = {
        name: partial(denoise, DenoiseEngine(family, each), spec, text) for name, each in variants.items()
    }
    stock = {"stock": stock_side(family, spec, compiled=False)}
    stock |= {"compiled stock": stock_side(family, spec, compiled=True)} if DEVICE == "cuda" else {}
    for side in (*ours.values(), *stock.values()):
        side()
    return Comparison(spec, count_flops(ours["eager"])[0], stock, ours)


def report(name: str, comparison: Comparison, rounds: int) -> None:
    rows, rate, spec = [], 0.0, comparison.spec
    for _ in range(rounds):
        rows.append({side: run() for side, run in (comparison.stock | comparison.ours).items()})
        # In each round, since a shared machine's speed drifts.
        rate = max(rate, matmul_rate(torch.bfloat16, DEVICE))
    step = {side: median(row[side] for row in rows) / spec.steps for side in rows[0]}
    print(f"{name}, {spec.width}x{spec.height}x{spec.num_frames}; matmuls at {rate / 1e12:.2f} TFLOP/s")
    for side, seconds in step.items():
        line = f"  {side:14} {seconds * 1000:7.1f} ms a step"
        if side in comparison.ours:
            line += f", {comparison.flops / spec.steps / seconds / rate:.0%} of the matmul rate"
            for peer in comparison.stock:
                ratios = [row[peer] / row[side] for row in rows]
                line += f" | over {peer} {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(SLIM_MODELS), default=list(SLIM_MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quant", choices=["fp8-dynamic", "int8-dynamic"], help="time this too, compiled")
    options = parser.parse_args()
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            report(name, prepare(SLIM_MODELS[name], Path(folder), options.quant), options.rounds)
        torch.compiler.reset()  # compiled graphs may hold on to weights
        release_memory(DEVICE)


if __name__ == "__main__":
    main()
