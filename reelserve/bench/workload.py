"""Defines every request of a run, with its seed, before any is sent."""

import hashlib
import json
import math
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict

from reelserve.bench.fixtures import Fixture

# Short enough for any text encoder, and in the demo model's words.
_WARM_UP_PROMPT = "a cyan triangle moving down on a gray background"
_SEEDS = 2**31 - 2**16  # every server takes these, with room for the copies


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Request:
    fixture: Fixture
    seed: int
    round: int | None  # None for a warm-up
    copy: int = 0

    @property
    def label(self) -> str:
        return f"{self.fixture.id}, {'warm-up' if self.round is None else f'round {self.round + 1}'}"

    @property
    def content(self) -> str:
        """Equal for requests that may give the same pixels."""
        idle = ("fps", "task", "step_dump", "acceleration", "output_format", "audio", "user", "metadata")
        return digest([self.seed, {k: v for k, v in self.fixture.fields.items() if k not in idle}])


class Workload(BaseModel):
    """The settings that must be equal for `--extend` to add to a run."""

    model_config = ConfigDict(frozen=True)

    fixtures: list[Fixture]
    seed_policy: str  # "derived", "fixed" or "list"
    seed: int  # the base, or the fixed seed
    pins: dict[str, str | None]
    allowed_cache: list[str]
    concurrency: int
    warm_ups: int
    step_dumps: bool

    @property
    def sha256(self) -> str:
        return digest(self.model_dump(mode="json"))

    @property
    def copies(self) -> int:
        """How often a round repeats each fixture, so that it has enough requests to run at once."""
        return math.ceil(self.concurrency / len(self.fixtures))

    def round_seed(self, index: int) -> int:
        return self.seed if self.seed_policy == "fixed" else self._derive("round", index)

    def round(self, index: int, seed: int) -> list[Request]:
        """Fixtures share the seed, so a server that ignores prompts repeats its pixels."""
        seeds = [seed, *(_seed_from("copy", seed, copy) for copy in range(1, self.copies))]
        return [Request(f, each, index, copy) for copy, each in enumerate(seeds) for f in self.fixtures]

    def warm_up(self, sitting: int) -> list[list[Request]]:
        """For each shape, as many concurrent requests as a round can have."""
        prompt, taken = _WARM_UP_PROMPT, {fixture.prompt for fixture in self.fixtures}
        while prompt in taken:
            prompt += " moving"
        batches = []
        for shape, fixture in {fixture.shape: fixture for fixture in reversed(self.fixtures)}.items():
            other = fixture.model_copy(update={"prompt": prompt})
            copies = range(self.warm_ups * self.concurrency)
            batches.append(
                [Request(other, self._derive("warm-up", sitting, shape, k), None, k) for k in copies]
            )
        return batches[::-1]

    def _derive(self, *purpose: object) -> int:
        return _seed_from(self.seed, *purpose)


def _seed_from(*values: object) -> int:
    return int(digest(values), 16) % _SEEDS
