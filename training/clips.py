"""Draws the demo's training clips: one coloured shape moving across a plain background."""

import itertools
from dataclasses import dataclass

import numpy as np

SIZE = 64
FRAMES = 17
# Pixels per frame. That is one latent cell (8 pixels) per latent frame (4 frames), so a shape's latents stay
# the same as it moves.
SPEED = 2
RADIUS = 11.0
STARTS = (12, 20)
# The paths are a whole token apart. With closer ones, 8 denoising steps would smear a shape over two.
LANES = (16, 32, 48)

COLOURS = {
    "red": (230, 30, 30),
    "green": (30, 190, 40),
    "blue": (35, 60, 235),
    "yellow": (240, 215, 30),
    "purple": (170, 40, 210),
    "cyan": (30, 205, 220),
}
BACKGROUNDS = {"black": (16, 16, 16), "white": (240, 240, 240), "gray": (128, 128, 128)}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
SHAPES = ("circle", "square", "triangle")


@dataclass(frozen=True)
class Scene:
    colour: str
    shape: str
    direction: str
    background: str
    along: float = 12  # the centre's initial distance from the edge that the shape moves away from
    across: float = 32  # the centre's coordinate across the direction of motion
    radius: float = RADIUS

    @property
    def prompt(self) -> str:
        return f"a {self.colour} {self.shape} moving {self.direction}"

    @property
    def full_prompt(self) -> str:
        return f"{self.prompt} on a {self.background} background"


def every_subject() -> list[Scene]:
    """One scene for each thing that a prompt can ask for."""
    return [Scene(*words) for words in itertools.product(COLOURS, SHAPES, DIRECTIONS, BACKGROUNDS)]


def grid_aligned_scenes() -> list[Scene]:
    """Scenes with one shape size and paths aligned to the latent grid, so that their latents repeat."""
    paths = itertools.product(COLOURS, SHAPES, DIRECTIONS, BACKGROUNDS, STARTS, LANES)
    return [Scene(*path) for path in paths]


def random_scene(rng: np.random.Generator) -> Scene:
    """A scene with a random shape size and position, as a user's first frame may have."""
    return Scene(
        colour=str(rng.choice(list(COLOURS))),
        shape=str(rng.choice(SHAPES)),
        direction=str(rng.choice(list(DIRECTIONS))),
        background=str(rng.choice(list(BACKGROUNDS))),
        along=rng.triangular(10, 14, 40),
        across=rng.uniform(14, SIZE - 14),
        radius=rng.uniform(8.5, 13),
    )


def centres(scene: Scene) -> np.ndarray:
    """The shape's (x, y) in each frame."""
    dx, dy = DIRECTIONS[scene.direction]
    travelled = scene.along + SPEED * np.arange(FRAMES)
    moving = travelled if dx + dy > 0 else SIZE - travelled
    fixed = np.full(FRAMES, scene.across)
    return np.stack([moving, fixed] if dx else [fixed, moving], axis=1).astype(np.float32)


def coverage(shape: str, x: np.ndarray, y: np.ndarray, radius: float | np.ndarray) -> np.ndarray:
    """The fraction of the pixel at offset (x, y) from the shape's centre that the shape covers."""
    if shape == "circle":
        outside = np.sqrt(x * x + y * y) - radius
    elif shape == "square":
        outside = np.maximum(abs(x), abs(y)) - radius * 10 / 11
    else:  # apex up, as wide as it is high
        outside = np.maximum((2 * abs(x) - y - radius) / 5**0.5, y - radius)
    return np.clip(0.5 - outside, 0, 1)


def draw(scene: Scene) -> np.ndarray:
    """The clip as uint8 [frames, height, width, 3], with anti-aliased edges."""
    pixels = np.arange(SIZE, dtype=np.float32) + 0.5
    x, y = centres(scene).T[:, :, None, None]
    cover = coverage(scene.shape, pixels - x, pixels[:, None] - y, scene.radius)
    blends = np.linspace(BACKGROUNDS[scene.background], COLOURS[scene.colour], 256).round().astype(np.uint8)
    return blends.take((cover * 255).round().astype(np.intp), axis=0)
