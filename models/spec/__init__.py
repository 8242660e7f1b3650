"""`Spec`, one request with every default filled in. The modules beside it say which requests are valid.

Nothing in this package imports torch, so the ingress can check a request before any model runs.
"""

from dataclasses import dataclass, field, replace

from models.spec.lora_file import LoraFile
from models.spec.tasks import Condition

GUIDANCE_FIELDS = ("guidance_scale", "guidance_scale_2", "true_cfg_scale", "audio_guidance_scale")
SCHEDULE_FIELDS = ("timesteps", "sigmas")
MAX_SEED = 2**63 - 1


@dataclass(frozen=True)
class Spec:
    """What to generate. An image is a clip of one frame. None stands for a setting that does not apply."""

    prompt: str
    width: int
    height: int
    num_frames: int
    fps: float
    steps: int
    task: str = "t2v"
    negative_prompt: str | None = None
    guidance_scale: float | None = None
    guidance_scale_2: float | None = None
    true_cfg_scale: float | None = None
    audio_guidance_scale: float | None = None
    scheduler: str | None = None  # a diffusers class name; None is the checkpoint's own
    flow_shift: float | None = None
    seed: int = 0
    noise_seed: int = 0
    audio: bool = False
    lora: dict[str, float] = field(default_factory=dict)
    acceleration: str = "exact"
    step_dump: bool = False
    # At most one of these: a descending schedule for the scheduler's `set_timesteps`. `steps` agrees with it.
    timesteps: tuple[float, ...] | None = None
    sigmas: tuple[float, ...] | None = None
    lora_files: tuple[LoraFile, ...] = ()  # for the names in `lora` that come from `lora_dir`
    conditions: tuple[Condition, ...] = ()  # the input pictures and videos; "i2v" may leave its one out
    strength: float | None = None  # how much of the input is redrawn, from 0 to 1
    two_stage: bool | None = None  # denoise at half the size, upsample the latents, and refine them

    def item(self, k: int) -> "Spec":
        """The spec of output k, when one request asks for several. Seeds count up."""
        return replace(self, seed=self.seed + k, noise_seed=self.noise_seed + k)

    def batch_key(self) -> str:
        """Equal for requests that can share forward passes: they differ only in text and seeds."""
        return repr(replace(self, prompt="", negative_prompt=None, seed=0, noise_seed=0))
