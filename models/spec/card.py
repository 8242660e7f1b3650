"""A model's card: its tasks, valid sizes, defaults and parallel layouts, known from config files alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from models.spec import Spec
from models.spec.grid import Grid
from models.spec.tasks import TASKS, TaskInputs


@dataclass(frozen=True)
class Card:
    family: str
    tasks: tuple[str, ...]  # names in `TASKS`. A request gets the first that fits its inputs
    grid: Grid
    # Recommended values by `Spec` field. Needs width, height, num_frames, fps and steps.
    defaults: Mapping[str, Any]
    # The optional request fields that it applies: guidance scales, "flow_shift", schedules, "two_stage".
    settings: frozenset[str] = frozenset({"guidance_scale"})
    # The negative prompt is used when any of these fields is above `guided_above`. Empty: it is never used.
    guided_by: tuple[str, ...] = ("guidance_scale",)
    guided_above: float = 1
    schedulers: tuple[str, ...] = ()  # class names a request may choose, the checkpoint's own first
    sequence_degrees: tuple[int, ...] = (1,)  # the valid values of `sequence_parallel`
    cfg_degrees: tuple[int, ...] = (1, 2)  # the valid values of `cfg_parallel`
    dtype: str = "bf16"  # what `dtype: auto` means on a GPU
    sample_rate: int | None = None  # of the sound, if there is any
    decode_axis: str | None = None  # "time" or "width", if replicas can share one decode
    accelerates: bool = True  # False if the step cache cannot see the sampler's predictions
    compiles: bool = False  # True if the denoiser has `warm_up(spec)` and its blocks suit torch.compile
    records_graphs: bool = False  # True if its forward pass never waits for the GPU, as `cuda_graphs` needs
    onednn_attention: bool = False  # True if `attention: auto` may choose our own kernel on a CPU
    fixed_weights: bool = False  # True if neither `quant` nor LoRAs apply
    # Width and height by name, the default first, if the model makes no other sizes.
    resolutions: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    examples: tuple[str, ...] = ()  # prompts for the studio to offer
    max_batch: int = 16  # images in one forward pass
    cpu_threads: int | None = None  # a default for a model too small to gain from more threads
    # The checkpoint's scheduler file, against which `timesteps` and `sigmas` are checked.
    scheduler_config: Mapping[str, Any] = field(default_factory=dict)
    boundary_ratio: float | None = None  # the noise level at which a second expert takes over, if it has one
    task_inputs: Mapping[str, TaskInputs] = field(default_factory=dict)  # where they differ from `TASKS`
    text_sees_inputs: bool = False  # True if the text encoder reads the request's pictures too
    tensor_degrees: tuple[int, ...] = (1,)  # the valid values of `tensor_parallel`

    @property
    def splits_tokens(self) -> bool:
        """Whether it has sequence parallelism. A ring then works with any number of ranks."""
        return self.sequence_degrees != (1,)

    def inputs_of(self, task: str) -> TaskInputs:
        return self.task_inputs.get(task) or TASKS[task]

    def default_spec(self, prompt: str = "", **fields: Any) -> Spec:
        """The model's default request, with `fields` changed."""
        inputs = self.inputs_of(task := fields.get("task", self.tasks[0]))
        values = {"task": task, "strength": inputs.strength, **self.defaults, **inputs.defaults}
        return Spec(prompt, **values | fields)

    def sized_specs(self, sizes: Iterable[tuple[int, int, int]]) -> list[Spec]:
        """The default request, and then the same at each width, height and number of frames."""
        others = [self.default_spec(width=w, height=h, num_frames=frames) for w, h, frames in sizes]
        return [self.default_spec(), *others]

    def guided(self, spec: Spec) -> bool:
        """Whether this request uses classifier-free guidance, and so needs its negative prompt encoded."""
        return any((getattr(spec, name) or 0) > self.guided_above for name in self.guided_by)


def divisors(heads: int) -> tuple[int, ...]:
    """The valid `sequence_parallel` values for this many attention heads: each rank takes whole heads."""
    return tuple(degree for degree in range(1, heads + 1) if heads % degree == 0)
