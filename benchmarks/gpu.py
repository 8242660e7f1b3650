"""Our stages against stock diffusers at Wan2.1-1.3B's size in bf16: python -m benchmarks.gpu

Needs models/ alone: no Ray and no download. Without a GPU it runs at a tiny size, to show that it works.
"""

import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from diffusers import WanPipeline

from benchmarks.random_wan import NEGATIVE, PROMPT, save_wan
from benchmarks.stock import TimedStock
from models.checkpoint import Checkpoint
from models.families import find_family
from models.local import LocalPipeline
from models.options import LoadOptions
from models.spec import Spec

REQUEST = {"prompt": PROMPT, "negative_prompt": NEGATIVE, "steps": 4, "guidance_scale": 5.0}
FULL = {"width": 832, "height": 480, "num_frames": 81}
SMALL = {"width": 64, "height": 48, "num_frames": 9}


def load_stock(folder: Path, device: str, dtype: torch.dtype) -> TimedStock:
    return TimedStock(
        WanPipeline.from_pretrained(folder, dtype={"default": dtype, "vae": torch.float32}).to(device)
    )


def error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.cpu() - want.cpu()).norm() / want.cpu().norm())


def spec(request: dict[str, Any]) -> Spec:
    return Spec(**request, fps=16, step_dump=True)


def measure(folder: Path, device: str, size: dict[str, int]) -> dict[str, float]:
    family, small = find_family(Checkpoint.open(str(folder))), REQUEST | SMALL
    exact = load_stock(folder, device, torch.float32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact.generate(small, 0)
        ours_exact = LocalPipeline(family, LoadOptions(device)).generate([spec(small)])
    truth = exact.latents
    del exact

    stock = load_stock(folder, device, torch.bfloat16)
    ours = LocalPipeline(family, LoadOptions(device, "bf16", compile=None if device == "cuda" else False))
    for _ in range(2):  # the first warms up
        frames = stock.generate(REQUEST | size, 0)
        output = ours.generate([spec(REQUEST | size)])
    seconds = {
        stage: sum(span.end - span.start for span in output.trace.spans if span.stage == stage)
        for stage in ("denoise", "vae_decode")
    }
    print({key: output.trace.effective[key] for key in ("device", "attention", "compile")}, size)
    figures = {
        "stock step, s": median(stock.step_seconds),
        "our step, s": seconds["denoise"] / len(output.steps),
        "step ratio": stock.seconds["denoise"] / seconds["denoise"],
        "decode ratio": stock.seconds["vae_decode"] / seconds["vae_decode"],
        "mean pixel difference in bf16": float(np.abs(output.frames[0].astype(np.int16) - frames).mean()),
        "float32 error": error(ours_exact.steps[-1], truth),
    }
    stock.generate(small, 0)  # rounding makes any two bf16 runs differ, so both are held against float32
    return figures | {
        "stock bf16 error": error(stock.latents, truth),
        "our bf16 error": error(ours.generate([spec(small)]).steps[-1], truth),
    }


def main() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        if torch.cuda.is_available():
            print(torch.cuda.get_device_name())
            figures = measure(save_wan(Path(name), layers=30, vae_dim=96, dtype=torch.bfloat16), "cuda", FULL)
        else:
            figures = measure(save_wan(Path(name), layers=2, vae_dim=4, shrink=64), "cpu", SMALL)
    for label, value in figures.items():
        print(f"{label}: {value:.3g}")
    if figures["float32 error"] > 1e-4 or figures["our bf16 error"] > 2 * figures["stock bf16 error"]:
        raise SystemExit("the latents differ from stock")
    return figures


if __name__ == "__main__":
    main()
