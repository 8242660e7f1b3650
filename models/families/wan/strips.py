"""Decodes one vertical strip of the frames, so that several VAE replicas can share a clip (`vae_parallel`).

The decoder's middle block attends to the whole frame, but it is cheap, so every replica runs it. The up
blocks are convolutions, so each keeps only the strip and the margin that later convolutions read.
The result equals that part of a whole decode.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch


def strip(width: int, part: int, parts: int) -> tuple[int, int]:
    """The left and right edges of strip `part`, in latent columns."""
    return width * part // parts, width * (part + 1) // parts


@contextlib.contextmanager
def only_columns(decoder: Any, left: int, right: int) -> Iterator[None]:
    """Makes the next call of `decoder` compute only the latent columns from `left` to `right`."""
    origin, scale = 0, 1  # the cropped tensor's first column, and the upsampling so far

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
