"""CFG parallelism: each rank computes some of a step's guidance branches, then broadcasts its results."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from models.parallel.mesh import Axis
from models.tensors import Tensors


def run_cfg_parallel(
    axis: Axis, branches: Sequence[str], predict: Callable[[Sequence[str]], list[Tensors]], even: bool = False
) -> dict[str, Tensors]:
    """Returns every branch's prediction on every rank.

    With `even`, all ranks compute any branch that is left over, so that each runs as many forward passes.
    Ranks that gather weights from each other need that, and the step takes no longer.
    """
    if axis.size == 1 or len(branches) < axis.size:  # then all ranks compute it, instead of waiting
        return dict(zip(branches, predict(branches), strict=True))
    divided = len(branches) - len(branches) % axis.size if even else len(branches)
    mine = (*branches[axis.rank : divided : axis.size], *branches[divided:])
    predictions = dict(zip(mine, predict(mine), strict=True))
    like = predictions[mine[0]]
    for index, branch in enumerate(branches):
        tensors = predictions.get(branch) or {name: torch.empty_like(t) for name, t in like.items()}
        predictions[branch] = {name: tensors[name].contiguous() for name in sorted(tensors)}
        for tensor in predictions[branch].values():
            dist.broadcast(tensor, group=axis.group, group_src=index % axis.size)
    return predictions
