"""Does the VLM's pick beat a random one on the demo model?

python -m benchmarks.vlm_judging

At its recommended settings the demo model is nearly always right, which leaves a judge nothing to win.
So this weakens it, and finds for each prompt one seed whose clip is right and one whose clip is wrong, as
read from the pixels. Only such pairs tell a judge from a coin, which picks the right clip half the time.
"""

import argparse
import asyncio
import itertools
import math
import random
import tempfile
from pathlib import Path

from deployments.generation.resolve import resolve
from deployments.media.mp4 import Mp4Writer
from deployments.media.videos import sample_video
from deployments.planning.served_models import open_models
from deployments.planning.served_vlms import CPU_MODEL
from deployments.settings.model import ModelSettings
from models.loading.options import LoadOptions, cores
from models.local import LocalPipeline
from models.vlm import assist_prompts
from models.vlm.chat import FRAME_SIDE, VideoPart
from models.vlm.engine import VlmEngine
from models.vlm.loading import load
from training.clips import Scene, every_subject
from training.judge import read_clip

WEAKENED = {"steps": 3}
SEEDS_A_PROMPT = 8


class Demo:
    def __init__(self, frames: int) -> None:
        (self._model,) = open_models([ModelSettings.model_validate({"source": "demo"})], [])
        self._pipeline, self._frames = LocalPipeline(self._model.family, LoadOptions()), frames
        self._seeds = itertools.count()

    def pair(self, scene: Scene) -> dict[bool, VideoPart]:
        """A right and a wrong clip, if a few seeds give both, as the service would show them to the VLM."""
        clips: dict[bool, VideoPart] = {}
        for seed in itertools.islice(self._seeds, SEEDS_A_PROMPT):
            spec = resolve(self._model, {"prompt": scene.prompt, "seed": seed, **WEAKENED}).spec
            pixels = self._pipeline.generate([spec]).frames[0]
            seen = read_clip(pixels)
            right = (seen.colour, seen.shape, seen.direction) == (scene.colour, scene.shape, scene.direction)
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "clip.mp4")
                writer = Mp4Writer(path, (spec.width, spec.height), spec.fps)
                writer.add_frames(pixels)
                writer.finish()
                clips.setdefault(
                    right, sample_video(path.read_bytes(), spec.fps, self._frames, FRAME_SIDE["auto"])
                )
            if len(clips) == 2:
                break
        return clips


def wilson(hits: int, trials: int, z: float = 1.96) -> tuple[float, float]:
    centre = (hits + z * z / 2) / (trials + z * z)
    half = z * math.sqrt(hits * (trials - hits) / trials + z * z / 4) / (trials + z * z)
    return centre - half, centre + half


def main() -> None:
    parser = argparse.ArgumentParser(description="Does the VLM's pick beat a random one on the demo model?")
    parser.add_argument("--source", default=CPU_MODEL)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--frames", type=int, default=2)
    parser.add_argument("--threads", type=int, default=cores())
    options = parser.parse_args()
    demo = Demo(options.frames)
    engine = VlmEngine(*load(options.source, gpu=True), threads=options.threads)
    scenes = list({scene.prompt: scene for scene in every_subject()}.values())
    random.Random(0).shuffle(scenes)
    hits = pairs = 0
    for scene in scenes:
        if len(clips := demo.pair(scene)) == 2:
            right, wrong = (
                asyncio.run(engine.judge(assist_prompts.judge_messages(scene.prompt, clips[k])))
                for k in (True, False)
            )
            hits, pairs = hits + (right > wrong), pairs + 1
            print(f"{scene.prompt}: right {right:.3f}, wrong {wrong:.3f}", flush=True)
        if pairs == options.pairs:
            break
    engine.close()
    low, high = wilson(hits, pairs)
    print(f"right in {hits} of {pairs} pairs: {hits / pairs:.0%} (95%: {low:.0%} to {high:.0%})")


if __name__ == "__main__":
    main()
