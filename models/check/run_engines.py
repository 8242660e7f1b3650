"""Runs our engines for a check, one stage at a time, so that each stage's peak memory is measured alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch

from models.check.cases import ModelCase
from models.check.inputs import inputs_for
from models.check.measuring import RunOutput, release_memory, synchronized_time
from models.engines.denoise import DenoiseEngine
from models.engines.text import TextEngine
from models.engines.vae import VaeEngine
from models.errors import Refused
from models.spec import Spec
from models.tensors import unpack
from models.wire import Frames, Sound

T = TypeVar("T")


@dataclass
class EngineRuns:
    """`runs` and `effective` have one entry per request. Time and memory are those of the first request."""

    runs: list[RunOutput] = field(default_factory=list)
    effective: list[Mapping[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)


def run_engines(case: ModelCase, specs: Sequence[Spec]) -> EngineRuns:
    ours, card = EngineRuns(), case.family.card
    inputs = [inputs_for(card, spec) for spec in specs]
    specs = [_with_step_dump(case, own.described_in(spec)) for own, spec in zip(inputs, specs, strict=True)]

    def run_stage(stage: str, engine_class: Any, work: Callable[[Any, int], T]) -> list[T]:
        options = case.stage_options[stage]
        before = release_memory(options.device)
        engine = engine_class(case.family, options)
        work(engine, 0)  # the warm-up
        start = synchronized_time()
        first = work(engine, 0)
        ours.seconds[stage] = ours.seconds.get(stage, 0) + synchronized_time() - start
        peak = round(engine.peak_memory_mb() * 2**20) - before
        ours.peak_bytes[stage] = max(ours.peak_bytes.get(stage, 0), peak)
        return [first, *(work(engine, index) for index in range(1, len(specs)))]

    def encode(engine: TextEngine | VaeEngine, index: int) -> Any:
        return engine.encode([specs[index]], [inputs[index]] if specs[index].conditions else [])

    def denoise(engine: DenoiseEngine, index: int) -> Any:
        for _ in range(engine.start([specs[index]], texts[index], pictures[index])):
            step = engine.step()
        return (*engine.finish(), unpack(step.latents) if step.latents else None)

    texts = run_stage("text_encoder", TextEngine, encode)
    pictures = [None] * len(specs)
    if specs[0].conditions:
        pictures = run_stage("vae_decoder", VaeEngine, encode)
    denoised = run_stage("denoiser", DenoiseEngine, denoise)
    if case.options.compile is not False:
        torch.compiler.reset()  # compiled graphs may hold on to weights
    decoded = run_stage("vae_decoder", VaeEngine, lambda vae, k: list(vae.decode([specs[k]], denoised[k][0])))
    release_memory(case.options.device)

    for (_, report, latents), parts in zip(denoised, decoded, strict=True):
        pixels = np.concatenate([part.pixels[0] for part in parts if isinstance(part, Frames)])
        sound = next((part.samples[0] for part in parts if isinstance(part, Sound)), None)
        ours.runs.append(RunOutput(pixels, latents, sound))
        ours.effective.append(report.trace.effective | parts[-1].trace.effective)
    return ours


def _with_step_dump(case: ModelCase, spec: Spec) -> Spec:
    try:
        case.family.review(dumped := replace(spec, step_dump=True))
    except Refused:  # the pipeline has no step callback, so only its pixels are compared
        return spec
    return dumped
