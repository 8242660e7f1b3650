"""The demo model as a user's own family, which dawdles, dies or runs out of memory when a prompt says so.

Sleeping holds a job in a chosen stage without using the CPU, and leaves its pixels as they were.
"""

import os
import time
from pathlib import Path

from models import demo
from models.errors import SetupError

PAUSE_S = 2
STEP_PAUSE_S = 0.25


def before(stage, method, stunt):
    original = getattr(stage, method)

    def wrapped(*arguments):
        stunt(*arguments)
        return original(*arguments)

    setattr(stage, method, wrapped)
    return stage


class Stunts(demo.Demo):
    folder: Path  # for notes between the stages and the test

    def note(self, stage):
        with (self.folder / stage).open("a") as file:
            file.write(f"{os.getpid()}\n")

    def load_text(self, loader):
        if (self.folder / "broken").exists():
            raise SetupError("the text encoder's weights are broken")

        def stunt(prompts):
            if any("slowtext" in prompt.text for prompt in prompts):
                self.note("text")
                time.sleep(PAUSE_S)

        return before(super().load_text(loader), "encode", stunt)

    def load_denoiser(self, loader):
        import torch

        stage = super().load_denoiser(loader)
        start = stage.start

        def stunt(prompt):
            if "crash" in prompt:
                os._exit(1)
            if "huge" in prompt:
                torch.empty(2**60, dtype=torch.uint8)
            if "slowstep" in prompt:
                self.note("step")
                time.sleep(STEP_PAUSE_S)

        stage.start = lambda batch: before(start(batch), "advance", lambda *_: stunt(batch.spec.prompt))
        return stage

    def load_vae(self, loader):
        def stunt(batch, *_):
            if "slowdecode" in batch.spec.prompt:
                self.note("decode")
                time.sleep(PAUSE_S)

        return before(super().load_vae(loader), "decode_part", stunt)


def open_family(checkpoint, options):
    family = Stunts(checkpoint, demo.open_family(checkpoint, {}).card)
    family.folder = Path(options["folder"])
    return family
