"""Runs our engines one stage at a time, so that a stage's peak memory is its own, as in the service."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch

from models.check.cases import ModelCase
from models.check.measuring import Run, free_memory, now, pictures_for
from models.engines.denoise import DenoiseEngine
from models.engines.text import TextEngine
from models.engines.vae import VaeEngine
from models.errors import Refused
from models.spec import Spec
from models.tensors import unpack
from models.wire import Frames, Sound

T = TypeVar("T")


@dataclass
class Ours:
    """`runs` and `effective` have an entry for each request. Time and memory are of the first."""

    runs: list[Run] = field(default_factory=list)
    effective: list[Mapping[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)


def run_ours(case: ModelCase, specs: Sequence[Spec]) -> Ours:
    ours, specs = Ours(), [_with_step_dump(case, spec) for spec in specs]

    def run_stage(stage: str, engine_class: Any, work: Callable[[Any, int], T]) -> list[T]:
        options = case.stage_options[stage]
        before = free_memory(options.device)
        engine = engine_class(case.family, options)
        work(engine, 0)  # the warm-up
        start = now()
        first = work(engine, 0)
        ours.seconds[stage] = ours.seconds.get(stage, 0) + now() - start
        peak = round(engine.peak_memory_mb() * 2**20) - before
        ours.peak_bytes[stage] = max(ours.peak_bytes.get(stage, 0), peak)
        return [first, *(work(engine, index) for index in range(1, len(specs)))]

    def encode_picture(engine: VaeEngine, index: int) -> Any:
        return engine.encode([specs[index]], pictures_for(specs[index]))

    def denoise(engine: DenoiseEngine, index: int) -> Any:
        for _ in range(engine.start([specs[index]], texts[index], pictures[index])):
            step = engine.step()
        return (*engine.finish(), unpack(step.latents) if step.latents else None)

    texts = run_stage("text_encoder", TextEngine, lambda engine, index: engine.encode([specs[index]]))
    pictures = [None] * len(specs)
    if specs[0].task == "i2v":
        pictures = run_stage("vae_decoder", VaeEngine, encode_picture)
    denoised = run_stage("denoiser", DenoiseEngine, denoise)
    if case.options.compile is not False:
        torch.compiler.reset()  # compiled graphs may hold on to weights
    decoded = run_stage("vae_decoder", VaeEngine, lambda vae, k: list(vae.decode([specs[k]], denoised[k][0])))
    free_memory(case.options.device)

    for (_, report, latents), parts in zip(denoised, decoded, strict=True):
        pixels = np.concatenate([part.pixels[0] for part in parts if isinstance(part, Frames)])
        sound = next((part.samples[0] for part in parts if isinstance(part, Sound)), None)
        ours.runs.append(Run(pixels, latents, sound))
        ours.effective.append(report.trace.effective | parts[-1].trace.effective)
    return ours


def _with_step_dump(case: ModelCase, spec: Spec) -> Spec:
    try:
        case.family.review(dumped := replace(spec, step_dump=True))
    except Refused:  # a pipeline with no step callback, which is compared by its pixels alone
        return spec
    return dumped
