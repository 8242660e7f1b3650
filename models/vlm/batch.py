"""Forward passes: read one prompt, then step any number of sequences together.

transformers' continuous batching takes token ids only, with no place for pictures.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from transformers import BatchFeature, DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

from models.vlm import cache
from models.vlm.prompt import ModelInputs


class RunningBatch:
    """The state of some sequences. After a failed call it is half updated, and must be dropped."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache = DynamicCache(config=model.config)
        # Remote code still has the older name.
        older = "past_key_values" in inspect.signature(inspect.unwrap(type(model).forward)).parameters
        self._cache_name = "past_key_values" if older else "cache"
        self._positions = torch.empty(0)  # of each row's last token: [rows, 1], or [axes, rows, 1]
        self.lengths: list[int] = []

    @property
    def size(self) -> int:
        """Tokens held, padding included."""
        return len(self.lengths) * max(self.lengths)

    @property
    def can_join(self) -> bool:
        return cache.can_join(self._cache)

    def read(self, prompt: ModelInputs, check: Callable[[], None]) -> torch.Tensor:
        """Start with one sequence; give its next token's logits. `check` runs before each layer."""
        model = self._model
        inputs = dict(BatchFeature(prompt.inputs).to(model.device))
        for name, value in inputs.items():
            if "pixel_values" in name and isinstance(value, torch.Tensor) and value.is_floating_point():
                inputs[name] = value.to(model.dtype)
        # What `generate` calls: Qwen's models place a picture's tokens on three axes.
        inputs["position_ids"] = model._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))
        with ExitStack() as hooks:
            # Not every model has `logits_to_keep`, and a whole prompt's logits run to gigabytes.
            head = model.get_output_embeddings()
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: (args[0][:, -1:],)))
            for module in model.modules():
                if isinstance(module, GradientCheckpointingLayer):
                    hooks.enter_context(module.register_forward_pre_hook(lambda *_: check()))
            logits = self._forward(inputs)
        self.lengths = [len(prompt.ids)]
        return logits[0, -1]

    def step(self, tokens: list[list[int]]) -> torch.Tensor:
        """Add equally many tokens to each row; give the logits after each: [rows, tokens, vocabulary]."""
        device, count = self._model.device, len(tokens[0])
        self.lengths = [length + count for length in self.lengths]
        countdown = torch.arange(max(self.lengths), 0, -1, device=device)
        mask = countdown <= torch.tensor(self.lengths, device=device)[:, None]
        return self._forward(
            {
                "input_ids": torch.tensor(tokens, device=device),
                "attention_mask": mask.long(),
                "position_ids": self._positions + torch.arange(1, count + 1, device=device),
            }
        )

    def join(self, other: "RunningBatch") -> None:
        self.lengths += other.lengths
        self._positions = torch.cat([self._positions, other._positions], dim=-2)
        cache.join(self._cache, other._cache, max(self.lengths))

    def keep(self, rows: list[int]) -> None:
        self.lengths = [self.lengths[row] for row in rows]
        self._positions = self._positions[..., rows, :]
        cache.keep(self._cache, rows, max(self.lengths))

    def _forward(self, inputs: dict[str, Any]) -> torch.Tensor:
        self._positions = inputs["position_ids"][..., -1:]
        return self._model(**inputs, **{self._cache_name: self._cache}, use_cache=True).logits.float()
