"""Decodes a vertical strip of the frame exactly, so that several replicas can share one clip.

The decoder's trunk attends to the whole frame, but it is small. The blocks after it are local, so each
keeps only the strip and the margin that the remaining convolutions will read.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch


def strip(width: int, part: int, parts: int) -> tuple[int, int]:
    """In latent columns."""
    return width * part // parts, width * (part + 1) // parts


@contextlib.contextmanager
def only_columns(decoder: Any, left: int, right: int) -> Iterator[None]:
    """For one call of `decoder`."""
    origin, scale = 0, 1  # where the tensor's first column lies, and its columns per latent one

    def crop(x: torch.Tensor, new_scale: int, margin: int) -> torch.Tensor:
        nonlocal origin, scale
        held = origin * new_scale // scale
        origin, scale = max(held, left * new_scale - margin), new_scale
        return x[..., origin - held : right * scale + margin - held]

    def before(new_scale: int, margin: int, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return crop(args[0], new_scale, margin), *args[1:]

    last = len(decoder.up_blocks) - 1
    hooks = [decoder.conv_out.register_forward_hook(lambda _, __, out: crop(out, 2**last, 0))]
    margin = 1  # conv_out's
    for level in range(last, -1, -1):  # every block but the last ends by doubling the size
        block = decoder.up_blocks[level]
        margin = (margin if level == last else margin // 2 + 1) + 2 * len(block.resnets)
        hooks.append(block.register_forward_pre_hook(partial(before, 2**level, margin)))
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
