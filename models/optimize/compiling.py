"""torch.compile, applied block by block: a transformer's identical blocks share one compiled graph.

The graphs have dynamic shapes, so another size or prompt length uses the same ones.
"""

import contextlib
import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from huggingface_hub import cached_assets_path

from models import private_api
from models.errors import SetupError
from models.loading.loader import Loader
from models.optimize.packed import PackedWeight

# Tasks, batches and guidance each need a few graphs, and past the limit torch silently stops compiling.
MAX_GRAPHS = 64


def compilable_blocks(loader: Loader) -> list[torch.nn.Module]:
    modules = loader.modules.values()
    if any(isinstance(weight, PackedWeight) for module in modules for weight in module.parameters()):
        return []  # this is `auto`: `compile: true` with a quantised file has been refused
    return [block for module in modules for block in repeated_blocks(module)]


def compile_blocks(loader: Loader, blocks: list[torch.nn.Module], warm_up: Callable[[], object]) -> bool:
    """Returns whether they are now compiled. `warm_up` must call them."""
    for block in blocks:  # `forward` alone, so that hooks stay outside the graph
        block.forward = _compiled(block.forward)
    if _succeeds(loader, warm_up):
        return True
    for block in blocks:
        del block.forward
    return False


def compile_function(
    loader: Loader, function: Callable[..., torch.Tensor], *example: torch.Tensor
) -> Callable[..., torch.Tensor] | None:
    """None if the compiler fails under `compile: auto`."""
    compiled = _compiled(function)
    with torch.no_grad():
        return compiled if _succeeds(loader, partial(compiled, *example)) else None


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    _keep_cache_beside_models()
    private_api.configure_compiler(MAX_GRAPHS)
    compiled = torch.compile(function, dynamic=True)

    def with_plain_tensors(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = private_api.tree_map_only(torch.Tensor, _plain, (args, kwargs))
        return compiled(*args, **kwargs)

    return with_plain_tensors


def _plain(x: torch.Tensor) -> torch.Tensor:
    """A graph is specific to its inputs' strides, and to the tensors that they are views of."""
    return x.contiguous().view(-1).view(x.shape).detach()


def _succeeds(loader: Loader, first_call: Callable[[], object]) -> bool:
    """With `compile: auto`, a failure of the compiler is only a warning."""
    try:
        first_call()
    except private_api.compile_error() as error:
        # A rank that went on alone would be out of step with the others.
        if loader.options.compile or loader.mesh.size > 1:
            raise SetupError(f"compile failed: {str(error)[:500]}; set it to false") from error
        logging.getLogger(__name__).warning("Running uncompiled, because compiling failed: %s", error)
        return False
    return True


def repeated_blocks(model: torch.nn.Module) -> list[torch.nn.Module]:
    if names := private_api.repeated_block_names(model):
        return [block for block in model.modules() if type(block).__name__ in names]
    return list(getattr(model, "transformer_blocks", ()))  # CogVideoX names none


def _keep_cache_beside_models() -> None:
    """torch's own default is a temporary folder, which a reboot or a new container empties."""
    if private_api.compiler_cache_is_default():
        with contextlib.suppress(OSError):  # the model cache may be mounted read-only
            folder = cached_assets_path("reelserve", "compiled", "inductor")
            if os.access(folder, os.W_OK):
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
