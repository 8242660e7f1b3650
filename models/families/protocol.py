"""The interface that a model family implements. `wan/` is the example to follow.

A family's `__init__.py` reads config files and must not import torch: the ingress holds the family
to validate requests. Its loaders import the rest.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from models.errors import Refused
from models.loading.checkpoint import Checkpoint
from models.spec import Spec
from models.spec.card import Card

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

    from models.inputs import Inputs
    from models.loading.loader import Loader
    from models.loading.options import LoadOptions
    from models.memory.stage import StageMemory
    from models.sampling.noise import Noise
    from models.tensors import Tensors

Result = TypeVar("Result")


@dataclass
class Family(ABC):
    """One opened checkpoint: its card, its checks on requests, and a loader for each stage."""

    checkpoint: Checkpoint
    card: Card
    FLOAT32_COMPONENTS: ClassVar[tuple[str, ...]] = ()  # components loaded in float32 whatever `dtype` is
    # A class that defines `load_denoiser` sets this if its samplers have `save_state` and `load_state`.
    pausable = False
    # A class that defines `load_vae` sets this if other requests may use the VAE between a decode's chunks.
    pausable_decode = False

    def review(self, spec: Spec) -> list[str]:
        """Extra checks on a request that the card allows. Returns warnings, or raises `Refused`."""
        return []

    def check_picture(self, spec: Spec, size: tuple[int, int]) -> None:
        """Raises `Refused` for an input picture whose width and height the model cannot take."""
        return

    def weight_bytes(self, stage: str, sequence_parallel: int, dtype: str) -> int | None:
        """The weights in one process of "text_encoder", "denoiser" or "vae_decoder"; None if unknown.

        It is before `shard_weights` and `tensor_parallel`. A family that divides weights itself overrides it.
        """
        from models.loading.weight_sizes import component_bytes

        sizes = [
            component_bytes(self.checkpoint, name, "fp32" if name in self.FLOAT32_COMPONENTS else dtype)
            for name in self.checkpoint.components()
            if self.stage_of(name) == stage
        ]
        return None if None in sizes else sum(filter(None, sizes))

    def memory(self, stage: str, options: LoadOptions, cfg: int = 1, sequence: int = 1) -> StageMemory | None:
        """The memory estimate for one process of a stage, from config files. None if they do not say."""
        from models.memory.estimate import estimate

        return estimate(self, stage, options, cfg, sequence)

    def stage_of(self, component: str) -> str:
        """The stage that loads a component of the checkpoint."""
        if component.startswith(("text_encoder", "tokenizer", "connectors")):
            return "text_encoder"
        return "denoiser" if "transformer" in component or "unet" in component else "vae_decoder"

    def decode_parts(self, spec: Spec) -> int:
        """The most parts into which `VaeStage.decode_part` can divide this clip."""
        return 1

    @abstractmethod
    def load_text(self, loader: Loader) -> TextStage: ...

    @abstractmethod
    def load_denoiser(self, loader: Loader) -> DenoiseStage: ...

    @abstractmethod
    def load_vae(self, loader: Loader) -> VaeStage: ...


def can_pause(family: Family) -> bool:
    """Whether a denoising run can be saved between two steps, and go on later to the same result."""
    return _declared_for(family, "pausable", "load_denoiser")


def can_pause_decode(family: Family) -> bool:
    """Whether other decodes and encodes may run between two chunks of a decode."""
    return _declared_for(family, "pausable_decode", "load_vae")


def _declared_for(family: Family, flag: str, loader: str) -> bool:
    """A flag is not inherited past a new `loader`, whose stage may hold state that its parent's does not."""
    for owner in (family, *type(family).__mro__):
        if flag in vars(owner):
            return bool(getattr(family, flag))
        if loader in vars(owner):
            break
    return False


@dataclass(frozen=True)
class Prompt:
    """One text for the text encoder."""

    text: str
    negative: bool
    task: str
    inputs: Inputs | None = None  # only if the card has `text_sees_inputs`


@dataclass(frozen=True)
class Encoding:
    """One prompt's embeddings, under names that the family's denoiser knows."""

    tensors: Tensors
    cut: tuple[int, int] | None = None  # the token count and the limit, if the text was truncated


class TextStage(Protocol):
    """The loaded tokenizers and text encoders."""

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoding]: ...


@dataclass(frozen=True)
class Batch:
    """Requests that differ only in text, input pixels and seeds. Lists have an entry per item."""

    specs: Sequence[Spec]
    noise: Noise
    prompts: Sequence[Tensors] = field(default_factory=list)
    negatives: Sequence[Tensors] = field(default_factory=list)  # empty when guidance is off
    pictures: Sequence[Tensors] = field(default_factory=list)  # from `encode_inputs`; empty without inputs
    warnings: dict[int, list[str]] = field(default_factory=dict)  # by item

    def warn(self, item: int, message: str) -> None:
        """Adds a warning to the response for one item."""
        self.warnings.setdefault(item, []).append(message)

    @property
    def spec(self) -> Spec:
        """The settings that all items share."""
        return self.specs[0]


class Sampler(Protocol):
    """Denoises one batch. It owns all of the batch's state, the scheduler included.

    Every rank has its own sampler, and the engine calls them in lockstep. Tensors are batch first.
    `phase` and `close` are optional: a sampler that lacks them gets the defaults below.
    `save_state` and `load_state` are needed only if the family is `pausable`.
    """

    steps: int
    latents: torch.Tensor  # as the stock pipeline's step callback sees them

    def branches(self, step: int) -> Sequence[str]:
        """The forward passes that this step needs, such as ("cond", "uncond")."""

    def predict(self, step: int, branches: Sequence[str]) -> list[Tensors]:
        """Computes the branches given to this rank. All branches return the same names and shapes."""

    def advance(self, step: int, predictions: Mapping[str, Tensors]) -> None:
        """Combines the predictions of all branches, and takes the scheduler's step."""

    def result(self) -> Tensors:
        """The final latents, and anything else that the VAE stage needs."""

    def phase(self, step: int) -> object:
        """A value that changes when earlier predictions stop being a guide, as when Wan switches experts.

        The step cache never estimates across such a change.
        """
        return None

    def close(self) -> None:
        """Called when the batch ends, whether or not it finished."""
        return

    def save_state(self) -> dict[str, Any]:
        """All that the steps so far have changed, except `batch.noise`. It must be the same on every rank.

        Values are tensors, numpy arrays and plain values, or dicts, lists and tuples of them. The engine
        copies them.
        """
        raise TypeError("a pausable family's sampler needs save_state and load_state")

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Moves a sampler that has just started on the same batch to where `save_state` was called."""
        raise TypeError("a pausable family's sampler needs save_state and load_state")


class DenoiseStage(Protocol):
    """The loaded transformer or UNet. `warm_up` is optional."""

    def start(self, batch: Batch) -> Sampler: ...

    def warm_up(self, spec: Spec) -> None:
        """Runs the model on blank inputs of this size, so that `compile` does its work at start-up."""
        return


def optional_hook(instance: object, default: Callable[..., Result]) -> Callable[..., Result]:
    """`instance`'s own version of an optional method, such as `Sampler.phase`, or else that default.

    A plug-in's classes need not inherit from the protocols, so they may lack the method altogether.
    """
    return getattr(instance, default.__name__, None) or partial(default, instance)


class VaeStage(ABC):
    """The loaded VAE, and any other model that encodes pictures or decodes sound."""

    truncates = False  # True if the reference code truncates pixels to 8 bits instead of rounding them

    @abstractmethod
    def decode(self, batch: Batch, latents: Tensors) -> Iterator[torch.Tensor]:
        """Yields chunks of frames in order: [batch, 3, frames, height, width] from -1 to 1, not clamped."""

    def decode_part(self, batch: Batch, latents: Tensors, part: int, parts: int) -> Iterator[torch.Tensor]:
        """Like `decode`, for one of `parts` consecutive ranges along the card's `decode_axis`."""
        return self.decode(batch, latents)

    def encode_inputs(self, spec: Spec, inputs: Inputs, noise: Noise) -> Tensors:
        """One request's pictures and videos, for the denoiser. `noise` has this item's generator alone."""
        picture = inputs.picture("image")
        if spec.task != "i2v" or picture is None:
            raise Refused(f"this model's family cannot encode the inputs of the task {spec.task}", "task")
        return self.encode_picture(spec, picture, noise)

    def encode_picture(self, spec: Spec, picture: Image, noise: Noise) -> Tensors:
        """Enough in place of `encode_inputs`, if the only task with an input is "i2v"."""
        raise NotImplementedError

    def decode_audio(self, batch: Batch, latents: Tensors) -> torch.Tensor:
        """Needed if the card has a sample rate. Returns [batch, channels, samples] from -1 to 1."""
        raise NotImplementedError
