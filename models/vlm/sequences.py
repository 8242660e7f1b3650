"""A request's state inside the scheduler, and the two kinds that need no decoding: scores and yes/no.

Each class turns the model's logits into its kind of result, and sends that to the caller.
"""

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from models.errors import GenerationError, Refused, Stopped
from models.vlm.batch import RunningBatch, upload
from models.vlm.chat import ScoreOutput, TokenLogprob
from models.vlm.input_processor import ModelInputs
from models.vlm.prefill import Prefiller
from models.vlm.token_sampler import log_probabilities
from models.vlm.vocabulary import Vocabulary

NOT_FINITE = "its logits are NaN or infinite; try dtype bf16 or fp32"
_CHUNK_TOKENS = 256  # per forward pass over known tokens; this limits the memory of their logits


class VlmSequence:
    def __init__(self, prompt: ModelInputs, tokens: list[int], tenant: str | None = None) -> None:
        self.prompt, self.tenant = prompt, tenant
        self.cached_tokens: int | None = None  # of the prompt, when it was first read
        self.tokens = tokens  # the tokens that follow the prompt
        self.send: Callable[[Any], None]  # delivers a result or an exception; the engine sets it
        self.done = False  # the engine also sets this, to cancel
        self.must_run_alone = False  # set after its batch failed, to find which request was at fault
        # How often a shorter request was admitted ahead of this one.
        self.times_overtaken = 0
        self.oom_retries = 0  # times that it ran out of memory with nothing else running
        self.retry_at = 0.0  # the earliest time.monotonic() of the next retry
        self._model_s = self._pass_start = self._pass_share = 0.0

    @property
    def model_s(self) -> float:
        """Its share of the model's time so far, the pass in progress included."""
        return self._model_s + (time.monotonic() - self._pass_start) * self._pass_share

    @staticmethod
    @contextlib.contextmanager
    def timed(sequences: Sequence["VlmSequence"]) -> Iterator[None]:
        """Divides the block's time equally among the sequences."""
        for sequence in sequences:
            sequence._pass_start, sequence._pass_share = time.monotonic(), 1 / len(sequences)
        try:
            yield
        finally:
            for sequence in sequences:
                sequence._model_s, sequence._pass_share = sequence.model_s, 0

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        """Leaves the block, which does others' work, out of the pass in progress."""
        start = time.monotonic()
        try:
            yield
        finally:
            self._pass_start += time.monotonic() - start

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.tokens)

    def start(self, batch: RunningBatch, prefiller: Prefiller) -> Iterator[None]:
        """Prefills an empty batch, yielding between chunks. Called again after preemption or a failure."""
        raise NotImplementedError

    def finish(self, result: Any) -> None:
        if not self.done:
            self.done = True
            self.send(result)

    def raise_if_cancelled(self) -> None:
        if self.done:
            raise Stopped

    def _prefill(self, batch: RunningBatch, prefiller: Prefiller) -> Generator[None, None, torch.Tensor]:
        logits, cached = yield from prefiller.run(batch, self.prompt, self.tenant, self.raise_if_cancelled)
        if self.cached_tokens is None:
            self.cached_tokens = cached
        return logits

    def _chunks(self, tokens: list[int]) -> list[list[int]]:
        return [tokens[at : at + _CHUNK_TOKENS] for at in range(0, len(tokens), _CHUNK_TOKENS)]


class ScoreSequence(VlmSequence):
    """Computes the log-probability of each token of a given reply."""

    def __init__(
        self, prompt: ModelInputs, target: list[int], vocabulary: Vocabulary, tenant: str | None
    ) -> None:
        super().__init__(prompt, target, tenant)
        self._vocabulary = vocabulary

    def start(self, batch: RunningBatch, prefiller: Prefiller) -> Iterator[None]:
        logits = yield from self._prefill(batch, prefiller)
        scored = self._scored(logits[None], 0)
        for chunk in self._chunks(self.tokens[:-1]):
            self.raise_if_cancelled()
            scored += self._scored(batch.decode([chunk])[0], len(scored))
            yield
        self.finish(ScoreOutput(scored, len(self.prompt.ids), self.model_s))

    def _scored(self, logits: torch.Tensor, start: int) -> list[TokenLogprob]:
        tokens = self.tokens[start : start + len(logits)]
        logprobs = log_probabilities(_require_finite(logits)).gather(
            1, upload(tokens, logits.device)[:, None]
        )
        return list(map(TokenLogprob, map(self._vocabulary.bytes_of, tokens), logprobs[:, 0].tolist()))


class YesNoSequence(VlmSequence):
    """Computes the probability of "yes", given that the reply starts with "yes" or "no"."""

    def __init__(self, prompt: ModelInputs, vocabulary: Vocabulary) -> None:
        super().__init__(prompt, [])
        yes, no = (
            {vocabulary.encode(form)[0] for form in (word, word.lower(), f" {word}", f" {word.lower()}")}
            for word in ("Yes", "No")
        )
        # " Yes" and " No" may both start with a token for the space.
        self._yes, self._no = list(yes - no), list(no - yes)
        if not (self._yes and self._no):
            raise Refused("its tokenizer starts Yes and No with the same token")

    def start(self, batch: RunningBatch, prefiller: Prefiller) -> Iterator[None]:
        logits = _require_finite((yield from self._prefill(batch, prefiller)))
        self.finish(float((logits[self._yes].logsumexp(0) - logits[self._no].logsumexp(0)).sigmoid()))


def _require_finite(logits: torch.Tensor) -> torch.Tensor:
    if not logits.max().isfinite():
        raise GenerationError(NOT_FINITE)
    return logits
