"""A 5 MB Wan model that draws moving shapes, so the service runs anywhere without a download."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from models.families import check_options
from models.families.protocol import Family
from models.families.wan import Wan, read_card
from models.loading.checkpoint import Checkpoint
from models.spec import Spec

FOLDER = Path(__file__).parent / "checkpoint"
RECOMMENDED = {"width": 64, "height": 64, "num_frames": 17, "fps": 8, "steps": 8, "guidance_scale": 3.0}
GRAMMAR = (
    "a {red|green|blue|yellow|purple|cyan} {circle|square|triangle} moving {left|right|up|down}"
    " [on a {black|white|gray} background]"
)
EXAMPLES = (
    "a red circle moving left",
    "a blue square moving up on a white background",
    "a yellow triangle moving right",
)
WORDS = frozenset(json.loads((FOLDER / "tokenizer/tokenizer.json").read_bytes())["model"]["vocab"])


class Demo(Wan):
    def review(self, spec: Spec) -> list[str]:
        warnings = super().review(spec)
        words = re.findall(r"\w+", f"{spec.prompt} {spec.negative_prompt or ''}".lower())
        if unknown := [word[:40] for word in dict.fromkeys(words) if word not in WORDS]:
            listed = ", ".join(unknown[:20]) + (", ..." if len(unknown) > 20 else "")
            warnings.append(f"the demo model does not know these words: {listed}. It knows: {GRAMMAR}")
        if (spec.width, spec.height) != (64, 64) or spec.num_frames > 17:
            warnings.append("the demo model was trained at 64x64 and up to 17 frames; other shapes look poor")
        return warnings


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Family:
    check_options("demo", options)
    card = read_card(checkpoint)
    defaults = {**card.defaults, **RECOMMENDED}
    del defaults["negative_prompt"]  # the demo knows none of the words in Wan's
    return Demo(checkpoint, replace(card, defaults=defaults, examples=EXAMPLES, cpu_threads=1))
