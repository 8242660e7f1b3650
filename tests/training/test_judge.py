from dataclasses import replace

import numpy as np
import pytest

from training.clips import Scene, draw, every_subject, random_scene
from training.judge import Reading, read_clip

SCENE = Scene("red", "square", "right", "white")


def test_reads_drawn_clips_of_any_size_and_position_through_noise():
    rng = np.random.default_rng(0)
    for subject in every_subject()[::5]:
        placed = random_scene(rng)
        scene = replace(subject, along=rng.uniform(13, 19), across=placed.across, radius=placed.radius)
        clip = draw(scene)
        reading = read_clip((clip + rng.integers(-10, 11, clip.shape)).clip(0, 255).astype(np.uint8))
        for field in ("colour", "shape", "direction", "background"):
            assert getattr(reading, field) == getattr(scene, field), scene
        assert reading.steadiness > 0.9, scene


@pytest.mark.parametrize("change", [{"radius": 9}, {"across": 36}, {"shape": "triangle"}, {"along": 16}])
def test_a_flickering_shape_is_less_steady(change):
    clip = draw(SCENE)
    assert read_clip(clip).steadiness == 1
    clip[::2] = draw(replace(SCENE, **change))[::2]
    assert read_clip(clip).steadiness < 0.9


@pytest.mark.parametrize("frames", [1, 9])
def test_a_still_shape_has_no_direction(frames):
    reading = read_clip(draw(SCENE)[:1].repeat(frames, 0))
    assert (reading.colour, reading.shape, reading.direction) == ("red", "square", None)


def test_a_blank_clip_and_noise_show_no_shape():
    assert read_clip(np.zeros((5, 64, 64, 3), np.uint8)) == Reading("black")
    noise = read_clip(np.random.default_rng(0).integers(256, size=(17, 64, 64, 3), dtype=np.uint8))
    assert (noise.shape, noise.direction) == (None, None)


def test_refuses_frames_that_are_not_uint8():
    with pytest.raises(ValueError, match="expected uint8"):
        read_clip(draw(SCENE) / 255)
