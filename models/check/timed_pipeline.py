"""Wraps a stock diffusers pipeline to time each of its stages."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from models.check.measuring import synchronized_time


class TimedPipeline:
    """After a call, `seconds` has each stage's time, and `latents` has the last step's latents."""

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

    def call(self, arguments: Mapping[str, Any], seed: int, output_type: str = "np") -> Any:
        """Calls the pipeline. Time up to the last step that no other stage used counts as denoising."""
        self.seconds.clear()
        self.latents, known, start = (
            None,
            inspect.signature(self.pipeline.__call__).parameters,
            synchronized_time(),
        )

        def stepped(latents: torch.Tensor | None) -> dict[str, Any]:
            self.latents = latents
            self.seconds["denoise"] += synchronized_time() - start - sum(self.seconds.values())
            return {}

        callback: dict[str, Any] = {}
        if "callback_on_step_end" in known:
            callback = {"callback_on_step_end": lambda _self, _step, _time, kept: stepped(kept["latents"])}
        elif "callback" in known:
            callback = {"callback": lambda _step, _time, latents: stepped(latents)}
        generator = torch.Generator().manual_seed(seed)
        output = self.pipeline(**arguments, **callback, generator=generator, output_type=output_type)
        if not callback:
            stepped(None)
        return output

    def generate(self, request: Mapping[str, Any], seed: int) -> np.ndarray:
        """Returns uint8 frames. `request` has `steps` and the `/v1/clips` fields that the pipeline takes."""
        arguments = {"num_inference_steps" if k == "steps" else k: value for k, value in request.items()}
        return to_uint8(self.call(arguments, seed)[0][0])

    def _start(self) -> None:
        self._mark = synchronized_time()

    def _stop(self, stage: str) -> None:
        self.seconds[stage] += synchronized_time() - self._mark

    def _timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            self._start()
            result = function(*arguments, **keywords)
            self._stop(stage)
            return result

        return timed


def to_uint8(frames: np.ndarray) -> np.ndarray:
    if not np.isfinite(frames.sum()):  # casting to uint8 would hide a NaN
        raise ValueError("its pixels are not finite")
    return (frames * 255).round().astype(np.uint8)
