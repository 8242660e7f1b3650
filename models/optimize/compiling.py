"""torch.compile, applied block by block: a transformer's identical blocks share one compiled graph."""

import logging
from collections.abc import Callable

import torch

from models import private_api
from models.errors import OutOfMemory, SetupError
from models.loading.loader import Loader
from models.optimize.packed import PackedWeight


def compile_blocks(loader: Loader, warm_up: Callable[[], None]) -> bool:
    """Returns whether the blocks are now compiled. With `compile: auto`, a failure leaves them eager."""
    if any(isinstance(w, PackedWeight) for module in loader.modules.values() for w in module.parameters()):
        return False  # this is `auto`: `compile: true` with a quantised file has been refused
    blocks = [
        block
        for module in loader.modules.values()
        for block in module.modules()
        if type(block).__name__ in private_api.repeated_block_names(module)
    ]
    # Each new shape or task needs new graphs, and past the limit torch silently stops compiling.
    private_api.set_recompile_limit(64)
    for block in blocks:  # `forward` alone, so that hooks stay outside the graph
        block.forward = torch.compile(block.forward)
    try:
        warm_up()
    except OutOfMemory as error:
        # Other ranks may be waiting for this one in a collective. Raising makes the group stop them all.
        if loader.mesh.size > 1:
            raise SetupError(
                "a rank ran out of memory while warming up on the default clip; "
                "set smaller `defaults`, raise sequence_parallel, or set compile: false and offload"
            ) from error
        # Smaller clips may well fit, and are compiled when they come.
        logging.getLogger(__name__).warning("The default clip does not fit; set smaller `defaults`")
    except private_api.compile_error() as error:
        # A rank that went on alone would be out of step with the others.
        if loader.options.compile or loader.mesh.size > 1:
            raise SetupError(f"compile failed: {str(error)[:500]}; set it to false") from error
        logging.getLogger(__name__).warning("Running uncompiled, because compiling failed: %s", error)
        for block in blocks:
            del block.forward
        return False
    return True
