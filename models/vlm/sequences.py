"""A request's state inside the scheduler: one class each for chat, scoring and yes/no questions.

Each class turns the model's logits into its kind of result, and sends that to the caller.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch

from models.errors import GenerationError, Refused, Stopped
from models.vlm.batch import RunningBatch
from models.vlm.chat import ChatOutput, ChatRequest, FinishInfo, ScoreOutput, TokenLogprob
from models.vlm.detokenizer import IncrementalDetokenizer
from models.vlm.input_processor import ModelInputs
from models.vlm.token_sampler import TokenSampler
from models.vlm.vocabulary import Vocabulary

_CHUNK_TOKENS = 256  # per forward pass over known tokens; this limits the memory of their logits


class VlmSequence:
    def __init__(self, prompt: ModelInputs, tokens: list[int]) -> None:
        self.prompt = prompt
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

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.tokens)

    def start(self, batch: RunningBatch) -> None:
        """Prefills an empty batch. Called again to recompute the KV cache after preemption or a failure."""
        raise NotImplementedError

    def advance(self, logits: torch.Tensor) -> None:
        """Handles the logits of the next token, after a decode step."""
        raise NotImplementedError

    def finish(self, result: Any) -> None:
        if not self.done:
            self.done = True
            self.send(result)

    def raise_if_cancelled(self) -> None:
        if self.done:
            raise Stopped

    def _chunks(self, tokens: list[int]) -> list[list[int]]:
        return [tokens[at : at + _CHUNK_TOKENS] for at in range(0, len(tokens), _CHUNK_TOKENS)]


class ChatSequence(VlmSequence):
    """Generates a completion, and sends a chunk for each token."""

    def __init__(
        self, prompt: ModelInputs, chat: ChatRequest, vocabulary: Vocabulary, eos_ids: set[int], model: Any
    ) -> None:
        super().__init__(prompt, [])
        self._chat, self._vocabulary = chat, vocabulary
        self._eos_ids = set() if chat.ignore_eos else eos_ids
        self._dtype = str(model.dtype).removeprefix("torch.")
        self._sampler = TokenSampler(chat.sampling, prompt.ids, model.device)
        self._detokenizer = IncrementalDetokenizer(vocabulary, chat.stop, prompt.thinking)
        self._pending_logprobs: list[TokenLogprob] = []

    def start(self, batch: RunningBatch) -> None:
        logits = batch.prefill(self.prompt, self.raise_if_cancelled)
        if not self.tokens:
            self.advance(logits)
        for chunk in self._chunks(self.tokens[:-1]):  # the next decode step feeds the last token
            batch.decode([chunk])

    def advance(self, logits: torch.Tensor) -> None:
        # Do all tensor work before changing any state, so that a step that ran out of memory can be retried.
        top_count = self._chat.top_logprobs
        with self._sampler.rewound_on_error():
            token = self._sampler.sample(_require_finite(logits), self.tokens)
            scored = None if top_count is None else _token_logprob(self._vocabulary, logits, token, top_count)
        self.tokens.append(token)
        if token in self._eos_ids:
            return self._end(ChatOutput(), "stop")
        output = self._detokenizer.write(token)
        if scored is not None:
            self._pending_logprobs.append(scored)
            # Log-probabilities are reported for content, not reasoning. Hold them back until the detokenizer
            # knows which of the two the reply starts with.
            if self._detokenizer.state != "start":
                output.tokens = (
                    [] if self._detokenizer.state in ("thinking", "gap") else self._pending_logprobs
                )
                self._pending_logprobs = []
        if self._detokenizer.state == "stopped" or len(self.tokens) == self._chat.max_tokens:
            return self._end(output, "length")
        self.send(output)

    def _end(self, output: ChatOutput, reason: Literal["stop", "length"]) -> None:
        output.extend(self._detokenizer.close())
        output.tokens += self._pending_logprobs
        reason = "stop" if self._detokenizer.state == "stopped" else reason
        output.finish_info = FinishInfo(
            reason, len(self.prompt.ids), len(self.tokens), self._chat.sampling, self._dtype, self.model_s
        )
        self.finish(output)


class ScoreSequence(VlmSequence):
    """Computes the log-probability of each token of a given reply."""

    def __init__(self, prompt: ModelInputs, target: list[int], vocabulary: Vocabulary) -> None:
        super().__init__(prompt, target)
        self._vocabulary = vocabulary

    def start(self, batch: RunningBatch) -> None:
        first_logits = _require_finite(batch.prefill(self.prompt, self.raise_if_cancelled))
        scored = [_token_logprob(self._vocabulary, first_logits, self.tokens[0])]
        for chunk in self._chunks(self.tokens[:-1]):
            self.raise_if_cancelled()
            for logits in _require_finite(batch.decode([chunk])[0]):
                scored.append(_token_logprob(self._vocabulary, logits, self.tokens[len(scored)]))
        self.finish(ScoreOutput(scored, len(self.prompt.ids), self.model_s))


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

    def start(self, batch: RunningBatch) -> None:
        logits = _require_finite(batch.prefill(self.prompt, self.raise_if_cancelled))
        self.finish(float((logits[self._yes].logsumexp(0) - logits[self._no].logsumexp(0)).sigmoid()))


def _require_finite(logits: torch.Tensor) -> torch.Tensor:
    if not logits.max().isfinite():
        raise GenerationError("its logits are NaN or infinite; try dtype bf16 or fp32")
    return logits


def _token_logprob(
    vocabulary: Vocabulary, logits: torch.Tensor, token: int, top_count: int = 0
) -> TokenLogprob:
    logprobs = logits.log_softmax(-1).clamp(min=-9999)  # JSON has no infinity
    best = logprobs.topk(top_count)
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    top = tuple(TokenLogprob(vocabulary.bytes_of(candidate), logprob) for candidate, logprob in pairs)
    return TokenLogprob(vocabulary.bytes_of(token), float(logprobs[token]), top)
