"""The service in bf16 against stock diffusers and SGLang, alternating: python -m benchmarks.wan_slim"""

import argparse
import contextlib
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil
import safetensors.torch
import torch
from diffusers import WanPipeline

from benchmarks import sglang_peer
from benchmarks.arithmetic import count_flops, matmul_rate
from benchmarks.random_wan import SLIM_REQUEST, save_wan_slim
from benchmarks.serving import serving, timed
from deployments.media.mp4 import Mp4Writer
from models.check.timed_pipeline import TimedPipeline
from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.local import LocalPipeline

STAGES = ("text_encode", "denoise", "vae_decode")
BF16: dict[str, Any] = {"dtype": "bf16", "vae_dtype": "bf16"}
Request = Mapping[str, Any]
Seconds = dict[str, float]


@dataclass(frozen=True)
class Side:
    generate: Callable[[Request, int], Seconds]
    processes: Callable[[], Sequence[psutil.Process]] = list


def run_ours(client: httpx.Client, request: Request, seed: int) -> Seconds:
    seconds, clip = timed(client, **request, seed=seed)
    return {stage: clip["stage_ms"][stage] / 1000 for stage in STAGES} | {"total": seconds}


def run_stock(stock: TimedPipeline, path: Path, request: Request, seed: int) -> Seconds:
    start = time.perf_counter()
    frames = stock.generate(request, seed)
    writer = Mp4Writer(path, (request["width"], request["height"]), 16)
    writer.add_frames(frames)
    writer.finish()
    return {**stock.seconds, "total": time.perf_counter() - start}


@contextlib.contextmanager
def suspended(processes: Sequence[psutil.Process]) -> Iterator[None]:
    """A server uses some CPU even at rest, which must not count against the side that is being timed."""
    try:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        time.sleep(0.5)  # for the periodic work that they missed


def alone(sides: Mapping[str, Side], name: str, request: Request, seed: int) -> Seconds:
    # Each round has a prompt of its own, because SGLang keeps the embeddings of those that it has seen.
    words = request["prompt"].split()
    request = {**request, "prompt": " ".join(random.Random(f"{request}{seed}").sample(words, len(words)))}
    with suspended([p for other, side in sides.items() if other != name for p in side.processes()]):
        return sides[name].generate(request, seed)


def stage_flops(pipeline: LocalPipeline, request: Request) -> dict[str, int]:
    specs, denoiser = [pipeline.text.card.default_spec(**request)], pipeline.denoiser
    encoding, text = count_flops(lambda: pipeline.text.encode(specs))
    denoising, _ = count_flops(lambda: [denoiser.step() for _ in range(denoiser.start(specs, text, None))])
    decoding, _ = count_flops(lambda: list(pipeline.vae.decode(specs, denoiser.finish()[0])))
    return dict(zip(STAGES, (encoding, denoising, decoding), strict=True))


def compare(sides: Mapping[str, Side], request: Request, rounds: int, flops: Mapping[str, int]) -> None:
    rows, rate = [], 0.0
    for seed in range(rounds + 1):
        rows.append({name: alone(sides, name, request, seed) for name in sides})
        with suspended([process for side in sides.values() for process in side.processes()]):
            rate = max(rate, matmul_rate(torch.bfloat16))
    del rows[0]  # the warm-up
    print(f"\n{request['width']}x{request['height']}, {rounds} rounds; matmuls at {rate / 1e12:.2f} TFLOP/s")
    for stage in (*STAGES, "total"):
        ours = median(row["ours"][stage] for row in rows)
        line = (
            f"{stage:12} ours {ours:5.2f} s, {flops.get(stage, sum(flops.values())) / ours / rate:4.0%} of it"
        )
        for peer in sorted(sides.keys() - {"ours"}):
            ratios = [row[peer][stage] / row["ours"][stage] for row in rows]
            line += f" | {peer} {median(row[peer][stage] for row in rows):5.2f} s, {median(ratios):5.2f}x"
            line += f" ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line, flush=True)


def check_error(client: httpx.Client, stock: TimedPipeline, source: Path) -> None:
    """Speed counts only if our latents are about as near to float32's as stock bf16's are."""
    exact = TimedPipeline(WanPipeline.from_pretrained(source))
    for pipeline in (exact, stock):
        pipeline.generate(SLIM_REQUEST, 0)
    _, clip = timed(client, **SLIM_REQUEST, seed=0, step_dump=True)
    latents = safetensors.torch.load(client.get(f"/v1/clips/{clip['id']}/steps").content)["step_003"]
    ours, theirs = (
        float((x - exact.latents).norm() / exact.latents.norm()) for x in (latents, stock.latents)
    )
    print(f"Error against float32: ours {ours:.1e}, stock bf16 {theirs:.1e}")
    if ours > 1.5 * theirs:
        raise SystemExit("ours is over 1.5 times stock's")


def vae_memory(client: httpx.Client) -> None:
    """The process's peak resident memory. The shortest clip goes first, and shows the fixed part."""
    for frames in (1, 17, 173):
        _, clip = timed(client, **SLIM_REQUEST | {"num_frames": frames, "steps": 1, "guidance_scale": 1})
        peak = clip["effective"]["peak_memory_mb_by_stage"]["vae_decoder"]
        print(f"VAE peak at {frames} frames: {peak:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sides", type=int, nargs="+", default=[128, 256], help="of the square frames")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--sglang", type=Path, metavar="FOLDER", help="install SGLang here, and time it too")
    parser.add_argument("--vae-memory", action="store_true", help="also show the VAE's peak memory")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        source = save_wan_slim(folder)
        stock = TimedPipeline(WanPipeline.from_pretrained(source, dtype=torch.bfloat16))
        counted = LocalPipeline(find_family(Checkpoint.open(str(source))), LoadOptions(**BF16))
        sides = {"stock": Side(partial(run_stock, stock, folder / "stock.mp4"))}
        if options.sglang:
            python = sglang_peer.install(options.sglang.absolute())
            peer = stack.enter_context(sglang_peer.running(python, source, folder))
            sides["SGLang"] = Side(peer.generate, peer.processes)
        size = {name: SLIM_REQUEST[name] for name in ("width", "height", "num_frames")}
        model = {"source": str(source), "compile": options.compile, "defaults": size, **BF16}
        service, client = stack.enter_context(serving(folder, [model]))
        sides["ours"] = Side(partial(run_ours, client), service.processes)
        if options.vae_memory:
            vae_memory(client)
        check_error(client, stock, source)
        for side in options.sides:
            request = SLIM_REQUEST | {"width": side, "height": side}
            compare(sides, request, options.rounds, stage_flops(counted, request))


if __name__ == "__main__":
    main()
