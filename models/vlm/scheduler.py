"""Continuous batching for a VLM: requests can enter or leave a batch between any two decode steps."""

import logging
import queue
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from models.errors import GenerationError, OutOfMemory, Stopped
from models.out_of_memory import RecoveringLimit, is_out_of_memory
from models.vlm.batch import RunningBatch
from models.vlm.chat_sequence import ChatSequence
from models.vlm.cpu_decoder import CpuDecoder
from models.vlm.prefill import Prefiller
from models.vlm.prefix_cache import PrefixCache
from models.vlm.sequences import VlmSequence
from models.vlm.token_sampler import sample

log = logging.getLogger(__name__)

# After prefilling this many tokens, by device type, give the running requests a decode step.
PREFILL_CHUNK = {"cpu": 256, "cuda": 2048}
ENCODER_SLICE_S = 0.1  # likewise, after the vision encoder has run for this long
_MAX_OVERTAKES = 32  # how many shorter requests may be admitted ahead of one that waits for cache space
# Tokens of padding that are always allowed; beyond them, padding may at most double a batch.
_FREE_PADDING = 4096
# The waits before retrying a request that ran out of memory alone. Another process on the GPU may free some
# meanwhile.
RETRY_AFTER_S = (0.5, 2.0, 8.0)


@dataclass(eq=False)
class _BatchGroup:
    batch: RunningBatch
    sequences: list[ChatSequence]


@dataclass(eq=False)
class _Prefill:
    sequence: VlmSequence
    batch: RunningBatch
    chunks: Iterator[None]


class BatchScheduler:
    """Admits, batches and preempts sequences, on the model's thread.

    `max_batch` limits the rows of one forward pass, and `max_tokens` the KV cache of all batches. Sequences
    that do not fit one batch form another, and the batches are stepped round-robin. A preempted sequence
    loses its KV cache, and recomputes it when it is admitted again.
    """

    def __init__(
        self,
        model: Any,
        max_batch: int,
        max_tokens: int,
        prefix_cache: PrefixCache,
        decoder: CpuDecoder | None,
    ) -> None:
        self._model, self._decoder = model, decoder
        self._prefiller = Prefiller(
            model, prefix_cache, PREFILL_CHUNK[model.device.type], self._decode_if_due
        )
        self._prefills: deque[_Prefill] = deque()
        self._decoded_at = 0.0
        self._max_batch, self._max_tokens = RecoveringLimit(max_batch), RecoveringLimit(max_tokens)
        self.broken = False
        self._inbox: queue.SimpleQueue[VlmSequence | None] = queue.SimpleQueue()
        self._waiting: deque[VlmSequence] = deque()
        self._groups: list[_BatchGroup] = []

    @property
    def max_batch(self) -> int:
        return self._max_batch.value

    @property
    def max_tokens(self) -> int:
        return self._max_tokens.value

    def submit(self, sequence: VlmSequence | None) -> None:
        """Queues a sequence, from any thread. None makes `run` return."""
        self._inbox.put(sequence)

    @torch.inference_mode()
    def run(self) -> None:
        while self._receive():
            self._prefill()
            self._decode()
            if self._idle_s() != 0:
                self._release_memory_and_check_device()
        for sequence in [*self._waiting, *self._running, *(each.sequence for each in self._prefills)]:
            sequence.finish(Stopped("the VLM has shut down"))

    @property
    def _running(self) -> list[ChatSequence]:
        return [sequence for group in self._groups for sequence in group.sequences]

    @property
    def _cached_tokens(self) -> int:
        reserved = sum(prefill.sequence.length for prefill in self._prefills)
        return reserved + sum(group.batch.cached_tokens for group in self._groups)

    @property
    def _busy(self) -> bool:
        return bool(self._groups or self._prefills)

    def _idle_s(self) -> float | None:
        """Seconds until there is work. None means until a request arrives."""
        if self._busy:
            return 0
        due = min((sequence.retry_at for sequence in self._waiting), default=None)
        return None if due is None else max(0, due - time.monotonic())

    def _receive(self) -> bool:
        """Moves new requests to the waiting queue, blocking while idle. False means shut down."""
        try:
            while (sequence := self._inbox.get(timeout=self._idle_s())) is not None:
                self._waiting.append(sequence)
        except queue.Empty:
            return True
        return False

    def _release_memory_and_check_device(self) -> None:
        try:
            torch.cuda.empty_cache()  # other stages may share this GPU
            torch.zeros(1, device=self._model.device).item()
        except RuntimeError as error:
            # After some CUDA errors every call fails, so the process must be replaced.
            self.broken = not is_out_of_memory(error)

    def _prefill(self) -> None:
        """Reads about one chunk's worth of tokens. Prompts take turns, so a long one holds up no other."""
        budget = self._prefiller.chunk_tokens
        while budget > 0:
            if sequence := self._next_to_admit():
                batch = RunningBatch(self._model, self._decoder)
                self._prefills.append(_Prefill(sequence, batch, sequence.start(batch, self._prefiller)))
            if not self._prefills:
                return
            prefill = self._prefills[0]
            sequence = prefill.sequence
            try:
                with VlmSequence.timed([sequence]):
                    unfinished = next(prefill.chunks, False) is None
            except Exception as error:
                self._prefills.popleft()
                self._recover([sequence], sequence.length, error)
                return
            self._prefills.popleft()
            budget -= sequence.length - (sequence.cached_tokens or 0)
            if unfinished:
                self._prefills.append(prefill)
            elif not sequence.done:
                self._groups.append(_BatchGroup(prefill.batch, [cast(ChatSequence, sequence)]))

    def _next_to_admit(self) -> VlmSequence | None:
        self._waiting = deque(sequence for sequence in self._waiting if not sequence.done)
        # Leave an eighth of the cache for growth, or a preempted sequence would be readmitted at once.
        room = self.max_tokens * 7 // 8 - self._cached_tokens
        now = time.monotonic()
        # A request's other choices wait for the one that is reading its prompt, and then find it cached.
        being_read = {id(prefill.sequence.prompt) for prefill in self._prefills}
        due = [each for each in self._waiting if each.retry_at <= now and id(each.prompt) not in being_read]
        for sequence in due:
            if not self._busy or sequence.length <= room:
                due[0].times_overtaken += sequence is not due[0]
                self._waiting.remove(sequence)
                return sequence
            if sequence.times_overtaken >= _MAX_OVERTAKES:
                break
        return None

    def _merge(self) -> None:
        for group in self._groups[1:]:
            earlier = self._groups[: self._groups.index(group)]
            if target := next((other for other in earlier if self._fit_together(other, group)), None):
                self._groups.remove(group)
                target.sequences += group.sequences
                try:
                    target.batch.merge(group.batch)
                except Exception as error:
                    self._drop(target, error)

    def _fit_together(self, one: _BatchGroup, other: _BatchGroup) -> bool:
        lengths = one.batch.lengths + other.batch.lengths
        size = len(lengths) * max(lengths)
        return (
            len(lengths) <= self.max_batch
            and size <= 2 * sum(lengths) + _FREE_PADDING
            and self._cached_tokens - one.batch.cached_tokens - other.batch.cached_tokens + size
            <= self.max_tokens * 7 // 8
            and not any(sequence.must_run_alone for sequence in one.sequences + other.sequences)
            and one.batch.can_merge
        )

    def _decode(self) -> None:
        self._merge()
        for group in list(self._groups):
            with VlmSequence.timed(tuple(group.sequences)):
                self._step(group)
        self._preempt()
        self._decoded_at = time.monotonic()

    def _decode_if_due(self) -> None:
        """Runs between two layers of the vision encoder, which shares no state with the decoder."""
        if self._groups and time.monotonic() - self._decoded_at >= ENCODER_SLICE_S:
            with self._prefills[0].sequence.untimed():
                self._decode()

    def _step(self, group: _BatchGroup) -> None:
        try:
            logits = group.batch.decode([sequence.tokens[-1:] for sequence in group.sequences])
            drawn = sample([sequence.sampler for sequence in group.sequences], logits[:, -1])
            for sequence, sampled in zip(group.sequences, drawn, strict=True):
                try:
                    sequence.advance(sampled)
                except Exception as error:
                    _fail(sequence, error)
            for row, each in enumerate(group.sequences):
                if each.answered:
                    self._prefiller.keep_answer(group.batch, row, each.prompt, each.tokens, each.tenant)
            self._keep(group, [row for row, sequence in enumerate(group.sequences) if not sequence.done])
        except Exception as error:
            self._drop(group, error)

    def _keep(self, group: _BatchGroup, rows: list[int]) -> None:
        if not rows:
            self._groups.remove(group)
        elif len(rows) < len(group.sequences):
            group.sequences = [group.sequences[row] for row in rows]
            group.batch.keep_rows(rows)

    def _preempt(self) -> None:
        """Preempts the newest sequences while the KV cache, which grows with each step, is over its limit."""
        while self._cached_tokens > self.max_tokens and len(self._running) > 1:
            group = self._groups[-1]
            self._waiting.appendleft(group.sequences[-1])
            try:
                self._keep(group, list(range(len(group.sequences) - 1)))
            except Exception as error:
                self._drop(group, error)

    def _drop(self, group: _BatchGroup, error: Exception) -> None:
        self._groups.remove(group)
        self._recover(group.sequences, group.batch.cached_tokens, error)

    def _recover(self, sequences: Sequence[VlmSequence], size: int, error: Exception) -> None:
        """Handles a failed forward pass, and fails a request only when no other can be the cause.

        Out of memory, it lowers the batch limits, or retries a lone request after a wait. After any other
        error, the batch's requests are run one by one.
        """
        out_of_memory = is_out_of_memory(error)
        if out_of_memory and (len(sequences) > 1 or self._busy):
            if len(sequences) > 1:
                self._max_batch.lower_to(len(sequences) // 2)
            self._max_tokens.lower_to((self._cached_tokens + size) // 2)
            log.warning(
                "out of memory; limits lowered for now to %d sequences per batch and %d cached tokens",
                self.max_batch,
                self.max_tokens,
            )
        elif out_of_memory and sequences[0].oom_retries < len(RETRY_AFTER_S):
            wait = RETRY_AFTER_S[sequences[0].oom_retries]
            sequences[0].oom_retries += 1
            sequences[0].retry_at = time.monotonic() + wait
            log.warning("out of memory with one request; trying it again in %g s", wait)
        elif len(sequences) > 1:
            log.warning("a batch failed, so its requests now run alone", exc_info=error)
            for sequence in sequences:
                sequence.must_run_alone = True
        else:
            _fail(sequences[0], error)
        self._waiting.extendleft(reversed(sequences))  # `_next_to_admit` discards those that have finished


def _fail(sequence: VlmSequence, error: Exception) -> None:
    if is_out_of_memory(error):
        sequence.finish(
            OutOfMemory(f"the VLM ran out of memory at {sequence.length} tokens; send less at a time")
        )
    elif not sequence.done:
        log.error("a request failed", exc_info=error)
        sequence.finish(GenerationError(f"the VLM failed: {error}"))
