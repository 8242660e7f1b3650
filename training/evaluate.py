"""`python -m training.evaluate FOLDER` scores a demo checkpoint through the stock diffusers pipelines."""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from diffusers import DiffusionPipeline, WanImageToVideoPipeline, WanPipeline
from PIL import Image

from training.clips import FRAMES, SIZE, Scene, draw, every_subject, random_scene
from training.judge import read_clip

SHEET_CLIPS = 24


def subjects() -> list[Scene]:
    """Each combination of colour, shape and direction once, cycling through the backgrounds."""
    scenes = every_subject()
    return [scenes[3 * index + (index + index // 12) % 3] for index in range(len(scenes) // 3)]


def generate(pipeline: DiffusionPipeline, scene: Scene, frames: int, seed: int) -> np.ndarray:
    from_image = isinstance(pipeline, WanImageToVideoPipeline)
    video = pipeline(
        **({"image": Image.fromarray(draw(scene)[0])} if from_image else {}),
        prompt=scene.prompt if scene.background == "black" else scene.full_prompt,
        negative_prompt="",
        width=SIZE,
        height=SIZE,
        num_frames=frames,
        num_inference_steps=8,
        guidance_scale=3.0,
        generator=torch.Generator().manual_seed(seed),
    ).frames[0]
    return (video * 255).round().astype(np.uint8)


def score(scenes: list[Scene], clips: list[np.ndarray]) -> dict[str, float]:
    """Counts the clips with the right colour, shape, background and direction, and averages steadiness."""
    readings = [read_clip(clip) for clip in clips]
    scores: dict[str, float] = {"clips": len(clips)}
    for field in ("colour", "shape", "background", *(["direction"] if len(clips[0]) > 1 else [])):
        pairs = zip(readings, scenes, strict=True)
        scores[field] = sum(getattr(reading, field) == getattr(scene, field) for reading, scene in pairs)
    steadiness = [reading.steadiness for reading in readings]
    return scores | {"steadiness": round(float(np.mean(steadiness)), 3), "worst": round(min(steadiness), 3)}


def contact_sheet(clips: list[np.ndarray]) -> Image.Image:
    """Every fourth frame of each clip, four clips to a row."""
    strips = [np.pad(np.hstack(list(clip[::4])), ((2, 2), (2, 2), (0, 0))) for clip in clips]
    strips += [np.zeros_like(strips[0])] * (-len(strips) % 4)
    return Image.fromarray(np.vstack([np.hstack(strips[i : i + 4]) for i in range(0, len(strips), 4)]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m training.evaluate", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=1000, help="the first clip's seed")
    parser.add_argument(
        "--prompts", type=int, default=72, help="1 to 72; the short-clip and image tasks use a third"
    )
    parser.add_argument("--sheet", type=Path, help="write a contact sheet of the 17-frame clips here")
    args = parser.parse_args(argv)
    if not (args.folder / "model_index.json").is_file():
        parser.error(f"{args.folder} is not a diffusers checkpoint")
    if not 1 <= args.prompts <= len(subjects()) or args.seed < 0:
        parser.error("--prompts must be from 1 to 72 and the seed at least 0")

    from_text = WanPipeline.from_pretrained(args.folder)
    from_image = WanImageToVideoPipeline.from_pretrained(args.folder)
    rng = np.random.default_rng(args.seed)
    scenes = [subjects()[index] for index in rng.permutation(len(subjects()))[: args.prompts]]
    few = scenes[::3]
    # First frames with a random size and path, placed so that the shape stays inside the frame.
    pictured = [
        replace(scene, along=rng.uniform(13, 19), across=place.across, radius=place.radius)
        for scene, place in ((scene, random_scene(rng)) for scene in few)
    ]
    shown = []
    for task, pipeline, asked, frames in [
        ("text-to-video", from_text, scenes, FRAMES),
        ("text-to-video", from_text, few, 9),
        ("text-to-video", from_text, few, 1),
        ("image-to-video", from_image, pictured, FRAMES),
    ]:
        pipeline.set_progress_bar_config(disable=True)
        started = time.process_time()
        clips = [generate(pipeline, scene, frames, args.seed + index) for index, scene in enumerate(asked)]
        seconds = round((time.process_time() - started) / len(clips), 2)
        report = {"task": task, "frames": frames, **score(asked, clips), "cpu_seconds_per_clip": seconds}
        print(json.dumps(report), flush=True)
        shown += clips[:SHEET_CLIPS] if frames == FRAMES else []
    if args.sheet:
        contact_sheet(shown).save(args.sheet)


if __name__ == "__main__":
    main()
