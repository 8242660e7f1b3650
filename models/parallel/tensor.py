"""Tensor parallelism: applies a plan to a built model, whose weights may still be on the meta device.

A rank's shares are plain tensors in plain layers, rather than DTensors. So quantisation, offload, LoRAs,
CPU kernels and FSDP treat the result as they would any smaller model.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from models import private_api
from models.errors import SetupError
from models.optimize.eager_calls import EagerCall
from models.parallel.mesh import Axis
from models.parallel.tensor_plan import Colwise, NormAcrossRanks, Rowwise, Shard, Style, TensorPlan


@dataclass(frozen=True)
class Share:
    """This rank's part of one parameter."""

    axis: Axis
    dim: int | None  # None for a rowwise layer's bias: only the first rank adds it, and the others hold zeros
    parts: tuple[int, ...] = (1,)

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """A copy, so that `whole` can be freed."""
        if (dim := self.dim) is None:
            return torch.zeros_like(whole) if self.axis.rank else whole.clone()
        sizes = [whole.shape[dim] * part // sum(self.parts) for part in self.parts]
        if any(size % self.axis.size for size in sizes):
            raise SetupError(f"tensor_parallel: {self.axis.size} does not divide a layer's width of {sizes}")
        pieces = whole.split(sizes, dim)
        return torch.cat([piece.chunk(self.axis.size, dim)[self.axis.rank] for piece in pieces], dim)

    def whole_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size * self.axis.size if dim == self.dim else size for dim, size in enumerate(shape))


def apply_tensor_plan(model: torch.nn.Module, plan: TensorPlan, axis: Axis) -> dict[str, Share]:
    """Shrinks the planned parameters to this rank's shares, and adds the sums over ranks.

    Diffusers' own plan for the model's class applies too. Returns the shares by state dict key: to fill a
    model that is on the meta device, give each of those keys `share.take(stored tensor)`.
    """
    if axis.size == 1:
        return {}
    for layer, name, style in list(_planned(model, {**_diffusers_plan(model), **plan})):
        if isinstance(style, Shard):
            _shrink(layer, {name: Share(axis, style.dim)})
        elif isinstance(style, Colwise):
            _shrink(layer, dict.fromkeys(("weight", "bias"), Share(axis, 0, style.parts)))
        elif isinstance(style, Rowwise):
            _shrink(layer, {"weight": Share(axis, 1, style.parts), "bias": Share(axis, None)})
            if style.whole_input:
                layer.register_forward_pre_hook(partial(_own_inputs, axis.size, axis.rank))
            _sum_output(layer, axis)
        elif isinstance(style, NormAcrossRanks):
            _shrink(layer, {"weight": Share(axis, 0)})
            vars(layer).update(all_reduce=_all_reduce(axis), forward=partial(_rms_norm, layer, axis.size))
        else:
            _sum_output(layer, axis)
    return shares_in(model)


def share_of(layer: torch.nn.Module, parameter: str) -> Share | None:
    """None if every rank holds the whole parameter."""
    return vars(layer).get("tensor_shares", {}).get(parameter)


def shares_in(model: torch.nn.Module) -> dict[str, Share]:
    return {
        f"{path}.{name}": share
        for path, layer in model.named_modules()
        for name, _ in layer.named_parameters(recurse=False)
        if (share := share_of(layer, name))
    }


def _diffusers_plan(model: torch.nn.Module) -> TensorPlan:
    return {
        path: (Rowwise if dim else Colwise)(parts)
        for path, (dim, parts) in private_api.tensor_parallel_layers(model).items()
    }


def _planned(model: torch.nn.Module, plan: TensorPlan) -> Iterator[tuple[torch.nn.Module, str, Style]]:
    """Each planned module with its style. For a `Shard`, also the name of its parameter."""
    for path, layer in model.named_modules():
        for name in ("", *(name for name, _ in layer.named_parameters(recurse=False))):
            full = f"{path}.{name}".rstrip(".")
            if style := plan.get(full) or plan.get(re.sub(r"\.\d+", ".*", full, count=1)):
                yield layer, name, style


def _shrink(layer: torch.nn.Module, shares: dict[str, Share]) -> None:
    vars(layer).setdefault("tensor_shares", {}).update(shares)
    for name, share in shares.items():
        if (whole := getattr(layer, name, None)) is None:
            continue
        if type(whole) is not torch.nn.Parameter or whole.element_size() == 1:
            raise SetupError(
                "tensor_parallel cannot split weights that are stored quantised; "
                "use an unquantised file, and set quant"
            )
        setattr(layer, name, torch.nn.Parameter(share.take(whole.detach()), requires_grad=False))
    if isinstance(layer, torch.nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape


def _own_inputs(ranks: int, rank: int, _layer: Any, args: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
    return (args[0].chunk(ranks, -1)[rank].contiguous(),)


def _all_reduce(axis: Axis) -> EagerCall:
    return EagerCall(lambda _, partial_sum: dist.all_reduce(partial_sum, group=axis.group))


def _sum_output(layer: torch.nn.Module, axis: Axis) -> None:
    """In a hook, so that what a request's LoRAs add to the output is summed with it."""
    vars(layer).update(all_reduce=_all_reduce(axis))
    layer.register_forward_hook(_summed)


def _summed(layer: Any, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
    output = output.contiguous()
    call = layer.all_reduce.update if torch.compiler.is_compiling() else layer.all_reduce.function
    call(args[0], output)
    return output


def _rms_norm(layer: Any, ranks: int, x: torch.Tensor) -> torch.Tensor:
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()
    mean = _summed(layer, (x,), squares) / (ranks * x.shape[-1])
    return (x * (mean + layer.eps).rsqrt()).mul_(layer.weight).to(x.dtype)
