"""Resolves the setting `attention` at start-up. On a GPU, `auto` times the exact kernels that are present."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend

from models.errors import SetupError
from models.families.protocol import Family
from models.loading.device import device_for
from models.loading.options import DTYPES, LoadOptions
from models.memory.denoisers import DenoiserActivations
from models.memory.estimate import PeakOfParts
from models.optimize.attention import ONEDNN, run_attention
from models.optimize.cpu_kernels import has_bf16_vectors
from models.optimize.logsumexp import logsumexp_fault
from models.out_of_memory import is_out_of_memory
from models.parallel.mesh import Mesh

Shape = tuple[int, int, int]  # tokens, heads and head size
SMALL_SHAPE: Shape = (200, 2, 64)
USUAL_SHAPE: Shape = (8192, 16, 128)  # for a model whose config files do not say
MAX_VALUES = 2**25  # in each of q, k and v while they are timed. Fewer heads still keep a GPU busy
# Another kernel must beat `native` clearly, or noise would make replicas choose, and so round, differently.
MIN_GAIN = 1.05
ROUNDS = 5


def is_lossy(backend: str) -> bool:
    """SageAttention's kernels quantise q and k to 8 bits or fewer."""
    return "sage" in backend


def choose_backend(options: LoadOptions, family: Family, mesh: Mesh) -> str:
    """It runs the backend once, so a broken one fails start-up, not a request. Every rank must call it."""
    name, device = options.attention, device_for(options)
    dtype = getattr(torch, DTYPES[options.dtype])
    valid = [backend.value for backend in AttentionBackendName] + [ONEDNN]
    if name == "auto":
        name = _first_ranks_choice(_auto(options, family, mesh, device, dtype), mesh, device)
    elif name not in valid:
        raise SetupError(f"attention {name!r} is unknown; valid: auto, {', '.join(valid)}")
    elif fault := _fault(name, SMALL_SHAPE, device, dtype, exact=False):
        raise SetupError(f"attention {name!r} does not run on this {device.type} in {options.dtype}: {fault}")
    if mesh.layout.ring > 1 and (
        fault := logsumexp_fault(name, attention_shape(family, options, mesh)[2], device, dtype)
    ):
        raise SetupError(
            f"attention {name!r} does not give the log-sum-exp that ring_parallel needs on this "
            f"{device.type} ({fault}); use attention: auto, or sequence_parallel"
        )
    return name


def attention_shape(family: Family, options: LoadOptions, mesh: Mesh) -> Shape:
    """That of one rank's self-attention in the default request."""
    memory = family.memory("denoiser", options)
    parts = memory.activations.parts if memory and isinstance(memory.activations, PeakOfParts) else ()
    if not (model := next((part for part in parts if isinstance(part, DenoiserActivations)), None)):
        return USUAL_SHAPE
    config = {}
    with contextlib.suppress(SetupError):  # MAGI-2 keeps its config elsewhere, and has the usual head size
        config = family.checkpoint.config("transformer")
    tokens = model.tokens(family.card.default_spec()) + model.joint_tokens
    heads = config.get("num_attention_heads", USUAL_SHAPE[1]) // (mesh.layout.sequence * mesh.tensor.size)
    return (
        math.ceil(tokens / mesh.layout.ring),
        max(1, heads),
        config.get("attention_head_dim", USUAL_SHAPE[2]),
    )


def _auto(options: LoadOptions, family: Family, mesh: Mesh, device: torch.device, dtype: torch.dtype) -> str:
    if device.type == "cpu":
        suits = dtype == torch.bfloat16 and has_bf16_vectors() and family.card.onednn_attention
        return ONEDNN if suits and mesh.layout.ring == 1 else "native"
    # Families without sequence parallelism use diffusers' processors, with any head size or mask.
    if dtype == torch.float32 or not family.card.splits_tokens or options.deterministic:
        return "native"
    generation = torch.cuda.get_device_capability(device)[0]
    if options.hub_kernels and not _candidates(generation, hub=True):
        raise SetupError("hub_kernels needs an Ampere GPU or a later one; remove it")
    tokens, heads, size = attention_shape(family, options, mesh)
    names = [
        name
        for name in _candidates(generation, options.hub_kernels)
        if _fault(name, (*SMALL_SHAPE[:2], size), device, dtype, exact=True) is None
        and (mesh.layout.ring == 1 or logsumexp_fault(name, size, device, dtype) is None)
    ]
    if not names:
        return "native"
    shape = tokens, max(1, min(heads, MAX_VALUES // (tokens * size))), size
    seconds = {name: _seconds(name, shape, device, dtype) for name in ("native", *names)}
    logging.getLogger(__name__).info("Seconds for attention at %s: %s", shape, seconds)
    fastest = min(names, key=seconds.__getitem__)
    return fastest if seconds[fastest] * MIN_GAIN < seconds["native"] else "native"


def _candidates(generation: int, hub: bool) -> list[str]:
    """The exact backends beside `native`, for a GPU's major compute capability.

    FlashAttention 2 needs Ampere, and 3 is built for Hopper alone. On Hopper and data-centre Blackwell (9 and
    10) torch itself picks cuDNN wherever it can run; naming it would only lose the fallback.
    """
    if generation < 8:
        return []
    names = ["flash", "_flash_3"] if generation == 9 else ["flash"]
    names += [f"{name}_hub" for name in names] if hub else []
    return names if generation in (9, 10) else [*names, "_native_cudnn"]


def _first_ranks_choice(name: str, mesh: Mesh, device: torch.device) -> str:
    """Ranks that compute the same branch must round alike, but their timings and processors may differ."""
    chosen = [name]
    for axis in mesh.axes:
        dist.broadcast_object_list(chosen, group=axis.group, group_src=0, device=device)
    if chosen[0] != name and (fault := _fault(chosen[0], SMALL_SHAPE, device, torch.bfloat16, exact=False)):
        raise SetupError(f"attention {chosen[0]!r} runs on the first rank but not on all: {fault}")
    return chosen[0]


def _kernel(name: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    q, k, v = torch.randn(3, 1, *shape, generator=torch.Generator().manual_seed(0)).to(dtype).to(device)
    return partial(run_attention, name, q, k, v)


def _fault(name: str, shape: Shape, device: torch.device, dtype: torch.dtype, *, exact: bool) -> str | None:
    try:
        # This checks that the backend's package is installed, or downloads its kernel from the hub.
        with attention_backend("native" if name == ONEDNN else name):
            got = _kernel(name, shape, device, dtype)()
        if exact:
            torch.testing.assert_close(got, _kernel("native", shape, device, dtype)(), atol=0.02, rtol=0.02)
    except Exception as error:
        logging.getLogger(__name__).info("Attention %s cannot be used: %s", name, error)
        return f"{error}; use auto"
    return None


def _seconds(name: str, shape: Shape, device: torch.device, dtype: torch.dtype) -> float:
    """The best of a few calls, since the first one builds the kernel. Infinite if it refuses the shape."""
    times = []
    try:
        kernel = _kernel(name, shape, device, dtype)
        for _ in range(ROUNDS):
            torch.cuda.synchronize(device)
            start = time.perf_counter()
            kernel()
            torch.cuda.synchronize(device)
            times.append(time.perf_counter() - start)
    except RuntimeError as error:
        if isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error):
            raise  # the CUDA context is lost
        return math.inf
    return min(times)
