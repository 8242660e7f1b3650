"""The sample inputs, and how a decoded picture is compared with them."""

import json
from pathlib import Path

import numpy as np

INPUTS = Path(__file__).parents[2] / "data" / "inputs"
EXPECTED = json.loads((INPUTS / "expected.json").read_text())
FILES = EXPECTED["files"]
REFERENCE = FILES["reference.png"]


def named(kind, outcome):
    return [name for name, case in FILES.items() if (case["send_as"], case["expect"]) == (kind, outcome)]


def read(name):
    return (INPUTS / name).read_bytes()


def quadrants(picture):
    pixels = np.asarray(picture)
    height, width, _ = pixels.shape
    return np.array([pixels[height * y // 4, width * x // 4] for y in (1, 3) for x in (1, 3)], dtype=int)


def assert_shows(picture, case):
    assert np.asarray(picture).shape == (case["height"], case["width"], 3)
    wanted = list(case["quadrants"].values())
    np.testing.assert_allclose(quadrants(picture), wanted, atol=EXPECTED["colour_tolerance"])


def cause(name):
    return "(?i)" + "|".join(FILES[name]["message_has_one_of"])
