"""The service against stock diffusers plus x264, alternating: python -m benchmarks.wan_slim"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import safetensors.torch
from diffusers import WanPipeline

from benchmarks.random_wan import SLIM_REQUEST, save_wan_slim
from benchmarks.serving import serving, timed
from deployments.media.mp4 import Mp4Writer
from models.check.timed_pipeline import TimedPipeline

STAGES = ("text_encode", "denoise", "vae_decode", "mux")


def run_stock(stock: TimedPipeline, request: dict[str, Any], seed: int, path: Path) -> dict[str, float]:
    start = time.perf_counter()
    frames = stock.generate(request, seed)
    decoded = time.perf_counter()
    writer = Mp4Writer(path, (request["width"], request["height"]), 16)
    writer.add_frames(frames)
    writer.finish()
    end = time.perf_counter()
    return {**stock.seconds, "mux": end - decoded, "total": end - start}


def compare(client: httpx.Client, stock: TimedPipeline, side: int, rounds: int, folder: Path) -> None:
    request = SLIM_REQUEST | {"width": side, "height": side}
    run_stock(stock, request, 0, folder / "stock.mp4")  # warms both up, and shows that they agree
    _, clip = timed(client, **request, seed=0, step_dump=True)
    ours = safetensors.torch.load(client.get(f"/v1/clips/{clip['id']}/steps").content)["step_003"]
    error = float((ours - stock.latents).norm() / stock.latents.norm())
    if error > 1e-4:
        raise SystemExit(f"the latents differ from stock by {error:.1e}")

    pairs = defaultdict(list)
    for seed in range(1, rounds + 1):
        theirs = run_stock(stock, request, seed, folder / "stock.mp4")
        seconds, clip = timed(client, **request, seed=seed)
        pairs["total"].append((theirs["total"], seconds))
        for stage in STAGES:
            pairs[stage].append((theirs[stage], clip["stage_ms"][stage] / 1000))
    print(f"\n{side}x{side}, median of {rounds} rounds, latents within {error:.1e}")
    print(f"{'':12} {'stock s':>8} {'ours s':>8} {'ratio':>6}")
    for stage in (*STAGES, "total"):
        a, b = zip(*pairs[stage], strict=True)
        ratios = [x / y for x, y in pairs[stage]]
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{stage:12} {median(a):8.2f} {median(b):8.2f} {median(ratios):6.2f} {spread}")


def vae_memory(client: httpx.Client) -> None:
    """The process's peak resident memory. The shortest clip goes first, and shows the fixed part."""
    for frames in (1, 17, 173):
        _, clip = timed(client, **SLIM_REQUEST | {"num_frames": frames, "steps": 1, "guidance_scale": 1})
        peak = clip["effective"]["peak_memory_mb_by_stage"]["vae_decoder"]
        print(f"VAE peak at {frames} frames: {peak:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--sides", type=int, nargs="+", default=[128, 256], help="256 has four times the tokens"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        source = save_wan_slim(Path(name))
        stock = TimedPipeline(WanPipeline.from_pretrained(source))
        with serving(Path(name), [{"source": str(source)}]) as (_, client):
            vae_memory(client)
            for side in options.sides:
                compare(client, stock, side, options.rounds, Path(name))


if __name__ == "__main__":
    main()
