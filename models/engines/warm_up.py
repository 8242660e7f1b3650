"""Compiles a denoiser and warms it up at start-up, so that no request waits for the compiler."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from models.errors import OutOfMemory, SetupError
from models.loading.loader import Loader
from models.loading.options import LoadOptions
from models.optimize.compiling import compilable_blocks, compile_blocks
from models.optimize.lora.adapters import LoraAdapters
from models.spec import Spec
from models.spec.card import Card


def compile_and_warm_up(
    loader: Loader, card: Card, adapters: LoraAdapters, run_blank: Callable[[Spec], None]
) -> bool:
    """Returns whether the blocks are now compiled. With `compile: auto`, a failure leaves them eager."""
    options = loader.options
    warm_up = partial(_warm_up, loader, card, run_blank)
    if options.compile is not False and (blocks := compilable_blocks(loader)):
        adapters.prepare_to_compile(blocks)
        if compile_blocks(loader, blocks, warm_up):
            return True
    if options.warm_sizes or options.cuda_graphs:
        warm_up()
    return False


def _warm_up(loader: Loader, card: Card, run_blank: Callable[[Spec], None]) -> None:
    default, *listed = (
        _fitting(spec, card, loader.options) for spec in card.sized_specs(loader.options.warm_sizes)
    )
    try:
        run_blank(default)
    except OutOfMemory as error:
        # Other ranks may be waiting for this one in a collective. Raising makes the group stop them all.
        if loader.mesh.size > 1:
            raise SetupError(
                "a rank ran out of memory while warming up on the default clip; "
                "set smaller `defaults`, raise sequence_parallel, or set compile: false and offload"
            ) from error
        # Smaller clips may well fit, and are compiled when they come.
        logging.getLogger(__name__).warning("The default clip does not fit; set smaller `defaults`")
    for spec in listed:
        try:
            run_blank(spec)
        except OutOfMemory as error:
            size = f"{spec.width}x{spec.height}x{spec.num_frames}"
            raise SetupError(f"warm_sizes: warming up on {size} ran out of memory; remove it") from error


def _fitting(spec: Spec, card: Card, options: LoadOptions) -> Spec:
    """The memory plan is for the default request alone, but a warm-up also runs its heavier forms.

    Where those do not fit, a smaller size compiles the same graphs. Every rank has the same budget.
    """
    budget, batch = options.budget, 2 if spec.num_frames == 1 else 1
    heavier: dict[str, Any] = dict.fromkeys(card.guided_by, 2.0)
    heavier["task"] = "i2v" if "i2v" in card.tasks else spec.task
    for share in (1, 0.75, 0.5, 0.25):
        size: dict[str, Any] = card.grid.nearest(width=spec.width * share, height=spec.height * share)
        if not budget or budget.fits(replace(spec, **size, **heavier), options.offload, False, batch):
            return replace(spec, **size)
    return spec
