"""Samples a request's next token from its logits.

Each request has its own random generator, so the other requests in its batch cannot affect it.
"""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from models.vlm.chat import SamplingParams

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


class TokenSampler:
    def __init__(self, sampling: SamplingParams, prompt: list[int], device: torch.device) -> None:
        self._sampling, self._prompt = sampling, prompt
        self._generator = torch.Generator(device).manual_seed(sampling.seed or 0)
        self._warpers = []
        if sampling.temperature and sampling.temperature >= _GREEDY_BELOW:
            self._warpers.append(TemperatureLogitsWarper(float(sampling.temperature)))
            if sampling.top_k:
                self._warpers.append(TopKLogitsWarper(sampling.top_k))
            if sampling.top_p is not None and sampling.top_p < 1:
                self._warpers.append(TopPLogitsWarper(sampling.top_p))
            if sampling.min_p:
                self._warpers.append(MinPLogitsWarper(sampling.min_p))

    @contextlib.contextmanager
    def rewound_on_error(self) -> Iterator[None]:
        """Restores the generator if the block raises, so that a retry draws the same random numbers."""
        state = self._generator.get_state()
        try:
            yield
        except Exception:
            self._generator.set_state(state)
            raise

    def sample(self, logits: torch.Tensor, generated: list[int]) -> int:
        scores = self._penalised(logits[None].clone(), generated)
        if not self._warpers:
            return int(scores.argmax())
        for warper in self._warpers:
            scores = warper(None, scores)
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))

    def _penalised(self, scores: torch.Tensor, generated: list[int]) -> torch.Tensor:
        sampling = self._sampling
        if sampling.logit_bias:
            scores[0, list(sampling.logit_bias)] += scores.new_tensor(list(sampling.logit_bias.values()))
        if sampling.repetition_penalty not in (None, 1):
            seen = torch.tensor([self._prompt + generated], device=scores.device)
            scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(seen, scores)
        if generated and (sampling.presence_penalty or sampling.frequency_penalty):
            tokens, counts = torch.tensor(generated, device=scores.device).unique(return_counts=True)
            scores[0, tokens] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        return scores
