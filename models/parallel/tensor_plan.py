"""Tensor-parallel plans: which of a model's layers are split among ranks, and how. It does not import torch.

A plan maps paths to styles, as DTensor's `parallelize_module` takes it. A `*` stands for a block's number,
and a path that a model lacks is skipped, so one plan can serve several variants.
"""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Colwise:
    """A linear layer of whose outputs each rank computes a share."""

    parts: tuple[int, ...] = (1,)  # the proportions of a fused layer's outputs. Each is split by itself


@dataclass(frozen=True)
class Rowwise:
    """A linear layer that reads a rank's share of its inputs. The ranks' outputs are then summed."""

    parts: tuple[int, ...] = (1,)  # the same for its inputs
    whole_input: bool = False  # True if no colwise layer comes before it, so that it takes its share itself


@dataclass(frozen=True)
class NormAcrossRanks:
    """An RMS norm over all the outputs of a colwise layer."""


@dataclass(frozen=True)
class Shard:
    """A single parameter, split along `dim`."""

    dim: int


@dataclass(frozen=True)
class SumOutput:
    """A module whose output is summed over the ranks, once for all the `Shard`s in it."""


Style = Colwise | Rowwise | NormAcrossRanks | Shard | SumOutput
TensorPlan = Mapping[str, Style]
