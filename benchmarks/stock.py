"""The stock diffusers pipeline, timed by stage."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class TimedStock:
    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.seconds: dict[str, float] = defaultdict(float)
        self.step_seconds: list[float] = []
        self._mark = now()
        pipeline.set_progress_bar_config(disable=True)
        pipeline.encode_prompt = self._timed("text_encode", pipeline.encode_prompt)
        pipeline.vae.decode = self._timed("vae_decode", pipeline.vae.decode)

    def generate(self, request: Mapping[str, Any], seed: int) -> np.ndarray:
        """uint8 frames, for the fields of `/v1/clips`. The final latents are kept as `latents`."""
        self.seconds.clear()
        self.step_seconds.clear()
        arguments = {"num_inference_steps" if k == "steps" else k: value for k, value in request.items()}
        generator = torch.Generator().manual_seed(seed)
        frames = self.pipeline(**arguments, generator=generator, callback_on_step_end=self._stepped).frames[0]
        self.seconds["denoise"] = sum(self.step_seconds)
        return (frames * 255).round().astype(np.uint8)

    def _stepped(self, _pipeline: Any, _step: int, _time: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        self.latents = tensors["latents"]
        self.step_seconds.append(now() - self._mark)
        self._mark = now()
        return {}

    def _timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            start = now()
            result = function(*arguments, **keywords)
            self._mark = now()
            self.seconds[stage] += self._mark - start
            return result

        return timed
