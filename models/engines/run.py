"""The state of the batch that is being denoised, and how it is saved and restored."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, runtime_checkable

import torch

from models.engines.identity import Identity
from models.families.protocol import Batch, Sampler, optional_hook
from models.sampling.preview import Previewer, PreviewSource, draw
from models.sampling.state_tree import decode_state, encode_state
from models.sampling.step_cache import StepCache
from models.wire import Notes, SavedRun, Span, Trace

MAX_SPANS = 16


class UnusableState(Exception):
    """A saved run cannot go on here. The message ends the sentence "The saved state ..."."""


@runtime_checkable
class Staged(Protocol):
    """A sampler that changes the size of its latents, and perhaps its LoRAs, in the course of a run."""

    def shape_after(self, steps: int) -> torch.Size:
        """The latents' shape after this many steps. It is asked only about steps that have been taken."""

    def added_loras(self, step: int) -> Mapping[str, float]:
        """The strengths of configured LoRAs, beside the request's. Once added, one stays to the last step."""


@dataclass(frozen=True)
class Usage:
    """What a run has used so far, over all the times that it was started."""

    spans: list[Span] = field(default_factory=list)
    peak_memory_mb: float = 0.0
    bytes_moved: int = 0


@dataclass
class Run:
    batch: Batch
    sampler: Sampler
    notes: list[Notes]
    trace: Trace
    started: float
    step_cache: StepCache
    bytes_moved_before: int
    identity: Identity
    drawn_at_start: list[int]  # bytes of noise for each item, which every start draws again
    earlier: Usage = field(default_factory=Usage)  # before it was restored
    steps_run: int = 0
    resident_blocks: int = 0
    previewer: Previewer | None = None
    added_loras: Mapping[str, float] = field(default_factory=dict)  # those that are applied now

    def begin_previews(self) -> None:
        """Call it while the latents are the starting noise. Later calls change nothing."""
        if self.previewer is None and not isinstance(self.sampler, PreviewSource):
            self.previewer = Previewer(self.batch.spec, self.sampler.latents)

    def preview(self) -> torch.Tensor | None:
        if isinstance(self.sampler, PreviewSource):
            return draw(*self.sampler.preview_frames())
        return self.previewer.picture(self.sampler.latents) if self.previewer else None

    def usage(self, peak_memory_mb: float, bytes_moved: int) -> Usage:
        """Adds the engine's figures since this start to the earlier ones. Time spent paused is in no span."""
        drawn = self.started + (0 if self.earlier.spans else self.batch.noise.seconds)
        spans = self.earlier.spans or [Span("noise", self.started, drawn)]
        if len(spans) >= MAX_SPANS:  # two become one of the same total length
            *spans, before, last = spans
            spans.append(replace(before, end=before.end + (last.end - last.start)))
        return Usage(
            [*spans, Span("denoise", drawn, time.time())],
            max(self.earlier.peak_memory_mb, peak_memory_mb),
            self.earlier.bytes_moved + bytes_moved - self.bytes_moved_before,
        )

    def save(self, usage: Usage, device: torch.device) -> SavedRun:
        state = {
            "sampler": optional_hook(self.sampler, Sampler.save_state)(),
            "step_cache": self.step_cache.save_state(),
            "noise": self.batch.noise.save_state(self.drawn_at_start),
            "warnings": self.batch.warnings,
        }
        tree, arrays = encode_state(state, device)
        values = {
            "identity": dict(self.identity),
            "steps": self.sampler.steps,
            "state": tree,
            "spans": [[span.stage, span.start, span.end] for span in usage.spans],
            "peak_memory_mb": usage.peak_memory_mb,
            "bytes_moved": usage.bytes_moved,
            "resident_blocks": self.resident_blocks,
        }
        return SavedRun(self.steps_run, arrays, values)

    def restore(self, saved: SavedRun, device: torch.device) -> None:
        """Moves a run that has just started to where `saved` was. After `UnusableState`, drop the run."""
        try:
            identity = saved.values["identity"]
            if changed := [name for name, digest in self.identity.items() if identity[name] != digest]:
                raise UnusableState(f"differs in its {', '.join(changed)}")
            self._load(saved, device)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise UnusableState("does not fit this model's sampler") from error

    def _load(self, saved: SavedRun, device: torch.device) -> None:
        values, sampler, shape = saved.values, self.sampler, self.sampler.latents.shape
        if values["steps"] != sampler.steps or saved.step not in range(sampler.steps + 1):
            raise ValueError("the number of steps differs")
        self.begin_previews()
        state = decode_state(values["state"], saved.arrays, device)
        optional_hook(sampler, Sampler.load_state)(state["sampler"])
        if sampler.latents.shape != (
            sampler.shape_after(saved.step) if isinstance(sampler, Staged) else shape
        ):
            raise ValueError("the latents' shape differs")
        self.step_cache.load_state(state["step_cache"])
        self.batch.noise.load_state(state["noise"])
        self.batch.warnings.update(state["warnings"])
        spans = [Span(*span) for span in values["spans"]]
        self.earlier = Usage(spans, values["peak_memory_mb"], values["bytes_moved"])
        self.steps_run, self.resident_blocks = saved.step, values["resident_blocks"]
