"""Sequential offload: splits a module into blocks, and decides which are on the GPU at each moment."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from models.optimize.offload.transfer import Uploader
from models.optimize.offload.weights import Weight, WeightGroup
from models.parallel.weight_shards import block_name


class OffloadedModule:
    """The GPU holds its weights outside any block, its resident blocks, and a window of streamed blocks.

    The window has room for two of the largest block: the one that is running, and the one being prefetched.
    """

    def __init__(self, module: torch.nn.Module, uploader: Uploader, streamed: bool) -> None:
        # A submodule or a tied weight that is shared between blocks belongs to none of them.
        owners: dict[torch.nn.Module, set[str | None]] = defaultdict(set)
        for path, part in module.named_modules(remove_duplicate=False):
            owners[part].add(block_name(path) if streamed else None)
        self.weights = Weight.all_in(module)
        members: dict[str | None, list[Weight]] = defaultdict(list)
        for weight in self.weights:
            members[_sole({name for part, _ in weight.places for name in owners[part]})].append(weight)
        self._rest = WeightGroup(members.pop(None, []), uploader)
        blocks = {name: WeightGroup(weights, uploader) for name, weights in members.items()}
        self.block_of = {part: blocks.get(_sole(names)) for part, names in owners.items()}
        self.resident: set[WeightGroup] = set()
        self._blocks = list(blocks.values())
        self._window = 2 * max((block.size for block in self._blocks), default=0)
        # The order of definition is a first guess at the order of execution, which `require` corrects.
        self._next = dict(zip(self._blocks, self._blocks[1:] + self._blocks[:1], strict=True))
        self._running: WeightGroup | None = None

    def keep_resident(self, room: int) -> None:
        chosen = {self._blocks[i] for i in spread([block.size for block in self._blocks], room)}
        for block in self.resident - chosen:
            block.unload()
        self.resident = chosen

    def require(self, block: WeightGroup | None) -> None:
        """Ensures that `block` and the weights outside any block are on the GPU, and prefetches ahead."""
        self._rest.require()
        if block is None or (block is self._running and block.ready):
            return
        if self._running not in (None, block):
            self._next[self._running] = block
        self._running = block
        upcoming = self._upcoming(block)
        for other in self._blocks:  # freed first, so that the new blocks reuse their memory
            if other not in upcoming and other not in self.resident:
                other.unload()
        for other in upcoming:
            other.prefetch()
        block.require()

    def finish_prefetch(self) -> None:
        for block in self._blocks:
            block.finish_prefetch()

    def unload(self) -> None:
        self._running = None
        for group in (self._rest, *self._blocks):
            group.unload()

    def _upcoming(self, block: WeightGroup) -> list[WeightGroup]:
        """`block` and those that follow it, into the next forward pass, until the window is full."""
        upcoming, room = [], self._window
        while block not in upcoming:
            room -= 0 if block in self.resident else block.size
            if room < 0:
                break
            upcoming.append(block)
            block = self._next[block]
        return upcoming


def spread(sizes: Sequence[int], room: int) -> set[int]:
    """As many blocks as fit in `room`, evenly spaced, so that their compute hides the others' copies."""
    total, chosen, seen, used = sum(sizes), set(), 0, 0
    for index, size in enumerate(sizes):
        seen += size
        if (used + size) * total <= seen * room:  # the resident share so far stays within room / total
            chosen.add(index)
            used += size
    for index, size in enumerate(sizes):  # blocks of unequal sizes can leave a gap
        if index not in chosen and used + size <= room:
            chosen.add(index)
            used += size
    return chosen


def _sole(names: set[str | None]) -> str | None:
    return next(iter(names)) if len(names) == 1 else None
