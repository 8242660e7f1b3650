"""Samples the next token of every row of a batch, and waits for the device only once.

Each request has its own random generator, so the other requests in its batch cannot affect it.
"""

import contextlib
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from models.vlm.batch import upload
from models.vlm.chat import SamplingParams
from models.vlm.constraints import TokenConstraint

_GREEDY_BELOW = 1e-5  # dividing logits by a lower temperature overflows


def with_defaults(requested: SamplingParams, generation_config: Any) -> SamplingParams:
    """Fills unset parameters from the checkpoint's generation config, and an unset seed at random."""
    neutral = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
    values: dict[str, Any] = {
        name: getattr(generation_config, name) or value for name, value in neutral.items()
    }
    if (
        not generation_config.do_sample
        and requested.top_p is None
        and requested.top_k is None
        and requested.min_p is None
    ):
        values["temperature"] = 0.0
    values["seed"] = secrets.randbits(32)
    return replace(
        requested, **{name: value for name, value in values.items() if getattr(requested, name) is None}
    )


@dataclass(frozen=True)
class Sampled:
    token: int
    finite: bool  # False if the logits had NaN or infinity, which makes the rest meaningless
    logprob: float = 0
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens, with their log-probabilities


class TokenSampler:
    """One row's settings and state. `generated` is the list to which its sequence appends."""

    def __init__(
        self,
        sampling: SamplingParams,
        prompt: list[int],
        generated: list[int],
        device: torch.device,
        top_logprobs: int | None,
        constraint: TokenConstraint | None,
    ) -> None:
        self.top_logprobs = top_logprobs
        self._sampling, self._prompt, self._generated = sampling, prompt, generated
        self._constraint = constraint
        self.generator = None  # None if it is greedy
        if sampling.temperature and sampling.temperature >= _GREEDY_BELOW:
            self.generator = torch.Generator(device).manual_seed(sampling.seed or 0)
        self.warping = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p

    def adjust(self, scores: torch.Tensor) -> None:
        """Applies the bias, the penalties and the grammar to this row's scores, in place."""
        sampling, device = self._sampling, scores.device

        def add(amounts: dict[int, float]) -> None:
            values = upload(list(amounts.values()), device, scores.dtype)
            scores.index_add_(0, upload(list(amounts), device), values)

        if sampling.logit_bias:
            add(sampling.logit_bias)
        if sampling.repetition_penalty not in (None, 1):
            seen = upload([self._prompt + self._generated], device)
            penalty = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
            scores.copy_(penalty(seen, scores[None])[0])
        if self._generated and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = Counter(self._generated).items()
            add({token: -sampling.presence_penalty - sampling.frequency_penalty * n for token, n in counts})
        if self._constraint:
            scores.masked_fill_(upload(self._constraint.banned(), device), -torch.inf)


def sample(samplers: Sequence[TokenSampler], logits: torch.Tensor) -> list[Sampled]:
    """`logits` is [rows, vocabulary]. If this raises, no sampler has changed, so the step can be retried."""
    with _rewound_on_error([sampler.generator for sampler in samplers if sampler.generator]):
        scores = logits.clone()
        alike = defaultdict(list)
        for row, sampler in enumerate(samplers):
            sampler.adjust(scores[row])
            if sampler.generator:
                alike[sampler.warping].append(row)
        for warping, rows in alike.items():
            index = upload(rows, scores.device)
            scores[index] = _race(_warped(scores[index], *warping), [samplers[row].generator for row in rows])
        tokens = scores.max(-1, keepdim=True).indices
        columns = [tokens, logits.amax(-1, keepdim=True).isfinite()]
        counts = [sampler.top_logprobs for sampler in samplers if sampler.top_logprobs is not None]
        if counts:
            logprobs = log_probabilities(logits)
            columns += [logprobs.gather(-1, tokens), *logprobs.topk(max(counts))]
        table = torch.cat([column.double() for column in columns], dim=-1).tolist()
    return [_unpacked(row, sampler.top_logprobs) for row, sampler in zip(table, samplers, strict=True)]


def log_probabilities(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).clamp(min=-9999)  # JSON has no infinity


def _warped(scores: torch.Tensor, temperature: Any, top_k: Any, top_p: Any, min_p: Any) -> torch.Tensor:
    scores = TemperatureLogitsWarper(float(temperature))(None, scores)
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    if top_p is not None and top_p < 1:
        scores = TopPLogitsWarper(top_p)(None, scores)
    return MinPLogitsWarper(min_p)(None, scores) if min_p else scores


def _race(scores: torch.Tensor, generators: list[Any]) -> torch.Tensor:
    """Scores whose maximum is a sample. `torch.multinomial` draws just so, but from a single generator."""
    noise = torch.empty_like(scores)
    for row, generator in zip(noise, generators, strict=True):
        row.exponential_(generator=generator)
    return scores.softmax(-1) / noise.clamp_(min=torch.finfo(noise.dtype).tiny)


def _unpacked(row: list[float], top_count: int | None) -> Sampled:
    token, finite, *rest = row
    if top_count is None:
        return Sampled(int(token), bool(finite))
    logprob, *top = rest
    pairs = zip(map(int, top[len(top) // 2 :]), top[:top_count], strict=False)
    return Sampled(int(token), bool(finite), logprob, tuple(pairs))


@contextlib.contextmanager
def _rewound_on_error(generators: list[torch.Generator]) -> Iterator[None]:
    states = [generator.get_state() for generator in generators]
    try:
        yield
    except Exception:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        raise
