"""The kinds of request that the scheduler runs. Each takes logits and sends what they mean."""

from collections.abc import Callable
from typing import Any, Literal

import torch

from models.errors import GenerationError, Refused, Stopped
from models.vlm.batch import RunningBatch
from models.vlm.chat import Chat, Ending, Reply, Score, Token
from models.vlm.prompt import ModelInputs
from models.vlm.sampler import TokenSampler
from models.vlm.vocabulary import Vocabulary
from models.vlm.writer import Writer

_TOKENS_A_PASS = 256  # of a known continuation: bounds the logits held


class Job:
    def __init__(self, prompt: ModelInputs, tokens: list[int]) -> None:
        self.prompt = prompt
        self.tokens = tokens  # those after the prompt
        self.send: Callable[[Any], None]  # takes results, or an exception; set by whoever waits
        self.done = False  # also set from outside, to cancel
        self.suspect = False  # was in a batch that failed, so it runs alone
        self.passed_over = 0
        self.retries = 0  # after running out of memory alone
        self.not_before = 0.0  # when the next one is due, by time.monotonic

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.tokens)

    def start(self, batch: RunningBatch) -> None:
        """Read the prompt into an empty batch. Called again if the batch is dropped."""
        raise NotImplementedError

    def advance(self, logits: torch.Tensor) -> None:
        """Take the logits that follow `tokens`."""
        raise NotImplementedError

    def finish(self, result: Any) -> None:
        if not self.done:
            self.done = True
            self.send(result)

    def check(self) -> None:
        if self.done:
            raise Stopped

    def _chunks(self, tokens: list[int]) -> list[list[int]]:
        return [tokens[at : at + _TOKENS_A_PASS] for at in range(0, len(tokens), _TOKENS_A_PASS)]


class Answer(Job):
    def __init__(
        self, prompt: ModelInputs, chat: Chat, vocabulary: Vocabulary, ends: set[int], model: Any
    ) -> None:
        super().__init__(prompt, [])
        self._chat, self._vocabulary = chat, vocabulary
        self._ends = set() if chat.ignore_eos else ends
        self._dtype = str(model.dtype).removeprefix("torch.")
        self._sampler = TokenSampler(chat.sampling, prompt.ids, model.device)
        self._writer = Writer(vocabulary, chat.stop, prompt.thinking)
        self._undecided: list[Token] = []

    def start(self, batch: RunningBatch) -> None:
        logits = batch.read(self.prompt, self.check)
        if not self.tokens:
            self.advance(logits)
        for chunk in self._chunks(self.tokens[:-1]):  # the next step feeds the last one
            batch.step([chunk])

    def advance(self, logits: torch.Tensor) -> None:
        # All tensor work comes before any change, so that running out of memory loses no token.
        rivals = self._chat.top_logprobs
        with self._sampler.rewound_on_error():
            token = self._sampler.pick(_checked(logits), self.tokens)
            scored = None if rivals is None else _token(self._vocabulary, logits, token, rivals)
        self.tokens.append(token)
        if token in self._ends:
            return self._end(Reply(), "stop")
        piece = self._writer.write(token)
        if scored is not None:
            self._undecided.append(scored)
            if self._writer.state != "start":  # now it is known whether they are content or reasoning
                piece.tokens = [] if self._writer.state in ("thinking", "gap") else self._undecided
                self._undecided = []
        if self._writer.state == "stopped" or len(self.tokens) == self._chat.max_tokens:
            return self._end(piece, "length")
        self.send(piece)

    def _end(self, piece: Reply, reason: Literal["stop", "length"]) -> None:
        piece.extend(self._writer.close())
        piece.tokens += self._undecided
        reason = "stop" if self._writer.state == "stopped" else reason
        piece.ending = Ending(
            reason, len(self.prompt.ids), len(self.tokens), self._chat.sampling, self._dtype
        )
        self.finish(piece)


class Scoring(Job):
    """The log-probability of each token of a given reply."""

    def __init__(self, prompt: ModelInputs, target: list[int], vocabulary: Vocabulary) -> None:
        super().__init__(prompt, target)
        self._vocabulary = vocabulary

    def start(self, batch: RunningBatch) -> None:
        scored = [_token(self._vocabulary, _checked(batch.read(self.prompt, self.check)), self.tokens[0])]
        for chunk in self._chunks(self.tokens[:-1]):
            self.check()
            for logits in _checked(batch.step([chunk])[0]):
                scored.append(_token(self._vocabulary, logits, self.tokens[len(scored)]))
        self.finish(Score(scored, len(self.prompt.ids)))


class Verdict(Job):
    """The probability of a yes, given that the reply starts with a yes or a no."""

    def __init__(self, prompt: ModelInputs, vocabulary: Vocabulary) -> None:
        super().__init__(prompt, [])
        yes, no = (
            {vocabulary.encode(form)[0] for form in (word, word.lower(), f" {word}", f" {word.lower()}")}
            for word in ("Yes", "No")
        )
        self._yes, self._no = list(yes - no), list(no - yes)  # a lone space may start both
        if not (self._yes and self._no):
            raise Refused("its tokenizer does not tell Yes from No")

    def start(self, batch: RunningBatch) -> None:
        logits = _checked(batch.read(self.prompt, self.check))
        self.finish(float((logits[self._yes].logsumexp(0) - logits[self._no].logsumexp(0)).sigmoid()))


def _checked(logits: torch.Tensor) -> torch.Tensor:
    if not logits.max().isfinite():
        raise GenerationError("its logits are NaN or infinite; try dtype bf16 or fp32")
    return logits


def _token(vocabulary: Vocabulary, logits: torch.Tensor, token: int, rivals: int = 0) -> Token:
    logprobs = logits.log_softmax(-1).clamp(min=-9999)  # JSON has no infinity
    best = logprobs.topk(rivals)
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    top = tuple(Token(vocabulary.bytes_of(rival), logprob) for rival, logprob in pairs)
    return Token(vocabulary.bytes_of(token), float(logprobs[token]), top)
