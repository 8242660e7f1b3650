"""Copies host tensors to the GPU on a second CUDA stream, so that copies overlap with compute."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

STAGING_BUFFERS, STAGING_BYTES = 4, 2**25


class Uploader:
    """GPU memory is allocated and freed on the compute stream, and only filled on the copy stream.

    torch's allocator has a pool for each stream, so this lets weights and activations reuse each other's
    memory at once. `record_stream` would instead hold freed blocks back for an unknown time.
    """

    def __init__(self, device: torch.device) -> None:
        self.bytes_moved = 0
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._thread: ThreadPoolExecutor | None = None
        self._staging: deque[tuple[torch.Tensor, torch.cuda.Event]] = deque()

    def start(self, sources: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Future[torch.cuda.Event]]:
        """Returns the GPU copies, and the event to wait for before using or freeing them."""
        copies = [torch.empty_like(source, device=self._device) for source in sources]
        # Kernels that are already queued may still be using the memory that was just allocated.
        memory_free = torch.cuda.current_stream(self._device).record_event()
        pairs = deque(zip(sources, copies, strict=True))
        self.bytes_moved += sum(copy.nbytes for copy in copies)
        if self._thread is None and any(map(_pageable, sources)):
            # Staging keeps a thread busy, and the caller's thread has kernels to launch meanwhile.
            self._thread = ThreadPoolExecutor(1, "offload")
        if self._thread:
            return copies, self._thread.submit(self._copy, pairs, memory_free)
        issued: Future[torch.cuda.Event] = Future()
        issued.set_result(self._copy(pairs, memory_free))
        return copies, issued

    def wait_for(self, issued: Future[torch.cuda.Event]) -> None:
        """The compute stream waits for the copies. The host waits only until they have been queued."""
        torch.cuda.current_stream(self._device).wait_event(issued.result())

    def _copy(
        self, pairs: deque[tuple[torch.Tensor, torch.Tensor]], after: torch.cuda.Event
    ) -> torch.cuda.Event:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._stream.wait_event(after)
            while pairs:  # emptied, so that a finished job keeps no GPU memory alive
                source, copy = pairs.popleft()
                if _pageable(source):
                    self._copy_through_staging(source, copy)
                else:
                    copy.copy_(source, non_blocking=True)
            return self._stream.record_event()

    def _copy_through_staging(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        """Only pinned memory can be copied asynchronously, so the bytes pass through a ring of buffers."""
        for piece, target in zip(_pieces(source), _pieces(copy), strict=True):
            if len(self._staging) < STAGING_BUFFERS:
                buffer = torch.empty(STAGING_BYTES, dtype=torch.uint8, pin_memory=True)
            else:
                buffer, last_copy = self._staging.popleft()
                last_copy.synchronize()
            target.copy_(buffer[: len(piece)].copy_(piece), non_blocking=True)
            self._staging.append((buffer, self._stream.record_event()))


def _pageable(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.numel() > 0 and not tensor.is_pinned()


def _pieces(dense: torch.Tensor) -> Sequence[torch.Tensor]:
    """Its bytes in memory order, whatever its memory format."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).split(STAGING_BYTES)
