"""An all-to-all of uneven parts, which runs in the background until its result is needed."""

from math import prod

import torch
import torch.distributed as dist

from models.parallel.mesh import Axis


class Exchange:
    """Sends `sent[r]` of the rows to rank r, and receives `received[r]` rows from it."""

    def __init__(self, axis: Axis, rows: torch.Tensor, sent: list[int], received: list[int]) -> None:
        width = prod(rows.shape[1:])
        self._out = rows.new_empty(sum(received), *rows.shape[1:])
        work = dist.all_to_all_single(
            self._out.view(-1),
            rows.contiguous().view(-1),
            [count * width for count in received],
            [count * width for count in sent],
            group=axis.group,
            async_op=True,
        )
        assert work is not None
        self._work = work

    def wait(self) -> torch.Tensor:
        """The received rows, in rank order. Call it once. On a GPU the stream waits, and the host goes on."""
        self._work.wait()
        out = self._out
        del self._work, self._out  # the work holds on to both buffers
        return out
