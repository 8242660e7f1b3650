"""Counts what stays in host memory: the weights of stages on the CPU, offloaded weights, and paused runs."""

from collections.abc import Sequence

from deployments.planning.hardware import Node
from models.loading.options import LoadOptions
from models.memory.plan import DoesNotFit
from models.memory.stage import GIB, StageMemory
from models.spec import Spec

MARGIN_SHARE = 0.15  # for the system, Ray and each process's libraries
# A run's state is a few copies of its latents: 1 to 2 bytes for each pixel of a clip.
PAUSED_BYTES_PER_PIXEL = 16
MIN_PAUSED_BYTES, MAX_PAUSED_BYTES = GIB // 8, GIB


class HostTooSmall(DoesNotFit):
    """The weights do not fit in host memory."""


def held_on_host(memory: StageMemory | None, options: LoadOptions) -> int:
    """One process's bytes in host memory. Memory-mapped weights can be paged out, so they do not count."""
    if memory is None:
        return 0
    if options.device == "cuda" and options.offload == "none":
        return memory.loras.total
    return memory.loras.total + sum(
        module.copied if module.mapped else module.total for module in memory.modules
    )


def paused_bytes(default: Spec) -> int:
    """What one denoiser replica's paused runs may hold: the state of about ten default requests."""
    wanted = PAUSED_BYTES_PER_PIXEL * default.width * default.height * default.num_frames
    return min(MAX_PAUSED_BYTES, max(MIN_PAUSED_BYTES, wanted))


def spare_host_bytes(held: dict[str, int], nodes: Sequence[Node] | None) -> int | None:
    """What the weights leave of a node's memory; None if unknown. `held` is by deployment, for one node."""
    total = int(max((node.host_gib or 0 for node in nodes or ()), default=0) * GIB)
    if not nodes or not total:
        return None
    # With several nodes the stages may land apart, so refuse only a stage that cannot fit alone.
    needed = sum(held.values()) if len(nodes) == 1 else max(held.values(), default=0)
    usable = int(total * (1 - MARGIN_SHARE))
    if needed > usable:
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in held.items() if size >= GIB / 20)
        raise HostTooSmall(
            f"host memory would hold {needed / GIB:.1f} GiB of weights and paused runs ({parts}), but of its "
            f"{total / GIB:.1f} GiB the margin leaves {usable / GIB:.1f}"
        )
    return usable - needed
