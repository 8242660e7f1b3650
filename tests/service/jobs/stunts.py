"""The demo model as a user's own family, which a test can pause, slow down or crash.

The stages and the test talk through files in a folder. A stage that reaches a hold point, such as
"step-2", waits there while the file `hold-step-2` exists. None of this changes a clip's pixels.

| Word in the prompt | What each denoising step does |
|---|---|
| slowstep | Adds its process id to the file `step`, and sleeps |
| quickstep | Adds its process id to the file `step` |
| crash | Ends its process |
| huge | Runs out of memory |
"""

import json
import os
import time
from pathlib import Path

from models import demo
from models.errors import SetupError
from models.families import wan

STEP_PAUSE_S = 0.25


def before(stage, method, stunt):
    original = getattr(stage, method)

    def wrapped(*arguments):
        stunt(*arguments)
        return original(*arguments)

    setattr(stage, method, wrapped)
    return stage


class Stunts(demo.Demo):
    folder: Path
    pausable = pausable_decode = True  # its wrappers hold no state

    def note(self, name):
        with (self.folder / name).open("a") as file:
            file.write(f"{os.getpid()}\n")

    def hold_point(self, name):
        if (hold := self.folder / f"hold-{name}").exists():
            self.note(name)
        while hold.exists():
            time.sleep(0.02)

    def note_modules(self, loader):
        with (self.folder / f"modules-{os.getpid()}.jsonl").open("a") as file:
            file.write(json.dumps(list(loader.modules)) + "\n")

    def load_text(self, loader):
        self.hold_point("load")
        if (self.folder / "broken").exists():
            raise SetupError("the text encoder's weights are broken")
        stage = super().load_text(loader)
        self.note_modules(loader)
        return before(stage, "encode", lambda *_: self.hold_point("text"))

    def load_denoiser(self, loader):
        import torch

        self.hold_point("load")
        stage = super().load_denoiser(loader)
        self.note_modules(loader)
        start = stage.start

        def stunt(prompt, step):
            if "crash" in prompt:
                os._exit(1)
            if "huge" in prompt:
                torch.empty(2**60, dtype=torch.uint8)
            if "slowstep" in prompt or "quickstep" in prompt:
                self.note("step")
            if "slowstep" in prompt:
                time.sleep(STEP_PAUSE_S)
            self.hold_point(f"step-{step}")

        stage.start = lambda batch: before(
            start(batch), "advance", lambda step, _: stunt(batch.spec.prompt, step)
        )
        return stage

    def load_vae(self, loader):
        stage = super().load_vae(loader)
        self.note_modules(loader)
        decode_part = stage.decode_part

        def chunks(*arguments):
            self.hold_point("decode")
            for index, chunk in enumerate(decode_part(*arguments)):
                self.hold_point(f"chunk-{index}")
                yield chunk

        stage.decode_part = chunks
        return stage


def open_family(checkpoint, options, base=demo):
    family = Stunts(checkpoint, base.open_family(checkpoint, {}).card)
    family.folder = Path(options["folder"])
    return family


def open_any_wan(checkpoint, options):
    return open_family(checkpoint, options, wan)
