"""The kinds of Wan checkpoint, told apart by their config files, and the tasks of each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from models.errors import SetupError
from models.loading.checkpoint import INDEX, Checkpoint
from models.spec.tasks import TASKS, TaskInputs

Form = Literal["t2v", "i2v", "flf2v", "ti2v", "vace"]
PLAIN_MODEL, VACE_MODEL = "WanTransformer3DModel", "WanVACETransformer3DModel"
VACE_OVERLAP = 9  # three whole latent frames, so that the model sees the motion as well as the scene

_TASKS: Mapping[Form, tuple[str, ...]] = {
    "t2v": ("t2v", "v2v"),
    "i2v": ("i2v", "flf2v"),
    "flf2v": ("flf2v",),
    "ti2v": ("t2v", "i2v", "v2v"),
    "vace": ("t2v", "i2v", "flf2v", "v2v", "control", "extend"),
}


def form_of(checkpoint: Checkpoint) -> Form:
    dit = checkpoint.config("transformer")
    if dit.get("_class_name") == VACE_MODEL:
        return "vace"
    if dit.get("_class_name") != PLAIN_MODEL:
        raise SetupError(
            f"the wan family needs a {PLAIN_MODEL} or a {VACE_MODEL}, not {dit.get('_class_name')}"
        )
    if checkpoint.json(INDEX).get("expand_timesteps"):
        return "ti2v"
    if dit.get("pos_embed_seq_len"):  # a table of positions for the CLIP tokens of exactly two pictures
        return "flf2v"
    return "i2v" if dit["in_channels"] > checkpoint.config("vae")["z_dim"] else "t2v"


def tasks_of(form: Form, reads_clip: bool) -> tuple[str, ...]:
    """Wan 2.1 I2V reads the CLIP tokens of one picture, so it has no place for a last frame."""
    return ("i2v",) if form == "i2v" and reads_clip else _TASKS[form]


def task_inputs(form: Form) -> dict[str, TaskInputs]:
    if form != "vace":
        return {}
    return {
        "control": replace(TASKS["control"], strength=1.0),
        "extend": replace(TASKS["extend"], overlap=VACE_OVERLAP),
    }
