"""A stock diffusers pipeline, timed by stage."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from models.check.measuring import now


class TimedStock:
    """After a call, `seconds` has each stage's time, and `latents` those of the last step."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.seconds: dict[str, float] = defaultdict(float)
        self.latents: Any = None
        self._mark = 0.0
        pipeline.set_progress_bar_config(disable=True)
        parts = pipeline.components
        methods = [
            ("text_encode", pipeline, "encode_prompt"),
            ("image_encode", pipeline, "encode_image"),
            ("image_encode", parts.get("vae"), "encode"),
            ("vae_decode", parts.get("vae"), "decode"),
            ("audio_decode", parts.get("audio_vae"), "decode"),
        ]
        for stage, owner, name in methods:
            if hasattr(owner, name):
                setattr(owner, name, self._timed(stage, getattr(owner, name)))
        for stage, name in (("text_encode", "connectors"), ("audio_decode", "vocoder")):
            if module := parts.get(name):  # hooks, because offload replaces `forward`
                module.register_forward_pre_hook(lambda *_: self._start())
                module.register_forward_hook(lambda *_, stage=stage: self._stop(stage))

    def call(self, arguments: Mapping[str, Any], seed: int) -> Any:
        """The pipeline's output. What is no other stage's time, up to the last step, counts as denoising."""
        self.seconds.clear()
        self.latents, known, start = None, inspect.signature(self.pipeline.__call__).parameters, now()

        def stepped(latents: torch.Tensor | None) -> dict[str, Any]:
            self.latents = latents
            self.seconds["denoise"] += now() - start - sum(self.seconds.values())
            return {}

        callback: dict[str, Any] = {}
        if "callback_on_step_end" in known:
            callback = {"callback_on_step_end": lambda _self, _step, _time, kept: stepped(kept["latents"])}
        elif "callback" in known:
            callback = {"callback": lambda _step, _time, latents: stepped(latents)}
        generator = torch.Generator().manual_seed(seed)
        output = self.pipeline(**arguments, **callback, generator=generator, output_type="np")
        if not callback:
            stepped(None)
        return output

    def generate(self, request: Mapping[str, Any], seed: int) -> np.ndarray:
        """uint8 frames, for fields of `/v1/clips` that the pipeline names alike."""
        arguments = {"num_inference_steps" if k == "steps" else k: value for k, value in request.items()}
        return to_bytes(self.call(arguments, seed)[0][0])

    def _start(self) -> None:
        self._mark = now()

    def _stop(self, stage: str) -> None:
        self.seconds[stage] += now() - self._mark

    def _timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            self._start()
            result = function(*arguments, **keywords)
            self._stop(stage)
            return result

        return timed


def to_bytes(frames: np.ndarray) -> np.ndarray:
    if not np.isfinite(frames.sum()):  # the cast would hide it
        raise ValueError("its pixels are not finite")
    return (frames * 255).round().astype(np.uint8)
