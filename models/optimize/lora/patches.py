"""What a LoRA adds to one parameter. Every weight is treated as a matrix, with a row for each output."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import torch.distributed as dist

from models.parallel.tensor import Share

Product = tuple[torch.Tensor, ...]  # matrices to multiply: (up, down), or a single one
Tensors = dict[str, torch.Tensor]  # a layer's, by role
_MAX_FOLDED_VALUES = 2**26  # far above any real kernel's; a damaged file must not exhaust memory


@dataclass(frozen=True)
class Patch:
    """`scale` times one product, or times two that `combine` joins."""

    products: tuple[Product, ...]
    scale: float = 1.0
    combine: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = torch.mul
    rows: tuple[slice, ...] | None = None  # this parameter's, if the file has it fused or reordered
    # DoRA: the norm of each output (a column vector) or of each input (a row vector) once patched.
    magnitude: torch.Tensor | None = None
    share: Share | None = None  # this tensor-parallel rank's, if it is still to be taken from the change

    @property
    def shape(self) -> tuple[int, int] | None:
        """That of the whole matrix, before `rows` are taken. None if the factors do not fit together."""
        if any(a.shape[1] != b.shape[0] for product in self.products for a, b in pairwise(product)):
            return None
        sides = [(product[0].shape[0], product[-1].shape[1]) for product in self.products]
        if self.combine is torch.kron:
            return sides[0][0] * sides[1][0], sides[0][1] * sides[1][1]
        return sides[0] if len(set(sides)) == 1 else None

    @property
    def is_plain(self) -> bool:
        """Whether a layer's input can go through the factors one by one, with no full matrix made."""
        return len(self.products) == 1 and self.magnitude is None

    def take_rows(self, rows: tuple[slice, ...]) -> "Patch":
        magnitude = self.magnitude if self.magnitude is None else _take(self.magnitude, rows)
        if self.combine is torch.kron:
            return replace(self, rows=rows, magnitude=magnitude)
        products = tuple((_take(first, rows), *rest) for first, *rest in self.products)
        return replace(self, products=products, magnitude=magnitude)

    def take_share(self, share: Share) -> "Patch":
        """The patch for a tensor-parallel rank's share of the parameter."""
        if self.is_plain:
            factors, outer = list(self.products[0]), -1 if share.dim == 1 else 0
            factors[outer] = share.take(factors[outer])
            return replace(self, products=(tuple(factors),))
        if self.magnitude is not None and self.magnitude.shape[share.dim or 0] > 1:
            return replace(self, share=share, magnitude=share.take(self.magnitude))
        return replace(self, share=share)

    def moved(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "Patch":
        products = tuple(tuple(map(move, product)) for product in self.products)
        return replace(
            self,
            products=products,
            magnitude=self.magnitude if self.magnitude is None else move(self.magnitude),
        )

    def delta(self, weight: Callable[[], torch.Tensor]) -> torch.Tensor:
        """The change at strength 1, as a float32 matrix. Only DoRA asks for the `weight`."""
        matrices = [functools.reduce(torch.matmul, [m.float() for m in p]) for p in self.products]
        delta = functools.reduce(self.combine, matrices)
        delta = self.scale * (_take(delta, self.rows) if self.rows else delta)
        delta = self.share.take(delta) if self.share else delta
        if self.magnitude is None:
            return delta
        base = weight().float().reshape(len(delta), -1)
        # [outputs, inputs, kernel], so that either kind of norm is over two of the axes.
        inputs = self.magnitude.shape[1]
        patched = (base + delta).reshape(len(delta), inputs, -1)
        norm = torch.linalg.vector_norm(patched, dim=(0, 2) if inputs > 1 else (1, 2), keepdim=True)
        summed_dim = 0 if inputs > 1 else 1
        if self.share and self.share.dim == summed_dim:  # other ranks hold the rest of each norm
            dist.all_reduce(norm.square_(), group=self.share.axis.group)
            norm.sqrt_()
        return (patched * (self.magnitude[..., None] / norm.clamp_min(1e-12))).flatten(1) - base


def take_weight_patch(tensors: Tensors, scale_for_rank: Callable[[int], float]) -> Patch | None:
    """Removes from `tensors` those that make a LoRA, DoRA, LoHa or LoKr. None if they make none."""
    roles = set(tensors)
    if {"up", "down"} <= roles:
        products = [_low_rank(tensors.pop("up"), tensors.pop("down"), tensors.pop("mid", None))]
    elif {"embedding_up", "embedding_down"} <= roles:
        products = [(_matrix(tensors.pop("embedding_down")).T, _matrix(tensors.pop("embedding_up")).T)]
    elif {"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"} <= roles:
        products = [_lycoris(tensors, f"hada_w{n}", f"hada_t{n}") for n in (1, 2)]
    elif all(f"lokr_w{n}" in roles or {f"lokr_w{n}_a", f"lokr_w{n}_b"} <= roles for n in (1, 2)):
        products = [_lycoris(tensors, f"lokr_w{n}", f"lokr_t{n}") for n in (1, 2)]
    else:
        return None
    kronecker = len(products) == 2 and "hada_w1_a" not in roles
    # A LoKr whose two factors are stored whole has no rank, and LyCORIS does not scale it.
    rank = next((len(product[1]) for product in reversed(products) if len(product) == 2), None)
    alpha = tensors.pop("alpha") if "alpha" in tensors and tensors["alpha"].numel() == 1 else None
    scale = 1.0 if rank is None else scale_for_rank(rank) if alpha is None else float(alpha) / rank
    magnitude = None
    if "magnitude" in tensors:
        magnitude = tensors.pop("magnitude").reshape(-1, 1)
    elif "dora_scale" in tensors:
        magnitude = _matrix(tensors.pop("dora_scale"))
    return Patch(tuple(products), scale, torch.kron if kronecker else torch.mul, None, magnitude)


def difference(tensor: torch.Tensor, scale: float = 1.0) -> Patch:
    return Patch(((_matrix(tensor),),), scale)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """A leading axis of 1, as modulation tables have, is not counted as the rows."""
    rows = shape[1] if len(shape) == 3 and shape[0] == 1 else shape[0] if shape else 1
    return rows, math.prod(shape) // rows


def _matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(matrix_shape(tuple(tensor.shape)))


def _low_rank(up: torch.Tensor, down: torch.Tensor, core: torch.Tensor | None) -> Product:
    """`core` is the [rank, rank, *kernel] tensor of a Tucker-decomposed convolution."""
    if core is not None:
        if core.numel() // len(_matrix(down)) * _matrix(down).shape[1] > _MAX_FOLDED_VALUES:
            raise RuntimeError("the core is too large for a convolution's")
        down = torch.einsum("ij...,jc->ic...", core.float(), _matrix(down).float()).to(down.dtype)
    return _matrix(up), _matrix(down)


def _lycoris(tensors: Tensors, factor: str, core: str) -> Product:
    if factor in tensors:
        return (_matrix(tensors.pop(factor)),)
    up, down = tensors.pop(f"{factor}_a"), tensors.pop(f"{factor}_b")
    # With a core, LyCORIS stores the first matrix transposed.
    return _low_rank(_matrix(up).T, down, tensors.pop(core)) if core in tensors else _low_rank(up, down, None)


def _take(matrix: torch.Tensor, rows: tuple[slice, ...]) -> torch.Tensor:
    return matrix[rows[0]] if len(rows) == 1 else torch.cat([matrix[part] for part in rows])
