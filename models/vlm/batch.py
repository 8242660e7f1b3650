"""Runs a VLM's forward passes: the prefill of one prompt, then decode steps for many sequences at once.

transformers' own continuous batching cannot be used: it takes only token ids, not images.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from transformers import BatchFeature, DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

from models.vlm import kv_cache
from models.vlm.input_processor import ModelInputs


class RunningBatch:
    """The KV cache and positions of sequences that are decoded together, one row each.

    A call that raises leaves the cache half updated, so the batch must then be discarded.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache = DynamicCache(config=model.config)
        # Some `trust_remote_code` models take the cache under its other name.
        has_past_key_values = (
            "past_key_values" in inspect.signature(inspect.unwrap(type(model).forward)).parameters
        )
        self._cache_name = "past_key_values" if has_past_key_values else "cache"
        # Position ids of each row's last token: [rows, 1], or [axes, rows, 1] with multimodal RoPE.
        self._positions = torch.empty(0)
        self.lengths: list[int] = []

    @property
    def cached_tokens(self) -> int:
        """Tokens in the KV cache, padding included."""
        return len(self.lengths) * max(self.lengths)

    @property
    def can_merge(self) -> bool:
        return kv_cache.can_merge(self._cache)

    def prefill(self, prompt: ModelInputs, raise_if_cancelled: Callable[[], None]) -> torch.Tensor:
        """Runs one prompt into this empty batch, and returns the logits of its next token.

        `raise_if_cancelled` is called before each layer, so a long prefill can be stopped.
        """
        model = self._model
        inputs = dict(BatchFeature(prompt.inputs).to(model.device))
        for name, value in inputs.items():
            if "pixel_values" in name and isinstance(value, torch.Tensor) and value.is_floating_point():
                inputs[name] = value.to(model.dtype)
        # Computed as `generate` does, because Qwen's multimodal RoPE gives image tokens three axes.
        inputs["position_ids"] = model._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))
        with ExitStack() as hooks:
            # Compute logits for the last position only: those of a whole prompt can take gigabytes. A hook
            # does it, because not every model has `logits_to_keep`.
            head = model.get_output_embeddings()
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: (args[0][:, -1:],)))
            for module in model.modules():
                if isinstance(module, GradientCheckpointingLayer):
                    hooks.enter_context(module.register_forward_pre_hook(lambda *_: raise_if_cancelled()))
            logits = self._forward(inputs)
        self.lengths = [len(prompt.ids)]
        return logits[0, -1]

    def decode(self, tokens: list[list[int]]) -> torch.Tensor:
        """Appends the same number of tokens to each row. Returns logits: [rows, tokens, vocabulary]."""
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

    def merge(self, other: "RunningBatch") -> None:
        self.lengths += other.lengths
        self._positions = torch.cat([self._positions, other._positions], dim=-2)
        kv_cache.merge(self._cache, other._cache, max(self.lengths))

    def keep_rows(self, rows: list[int]) -> None:
        self.lengths = [self.lengths[row] for row in rows]
        self._positions = self._positions[..., rows, :]
        kv_cache.keep_rows(self._cache, rows, max(self.lengths))

    def _forward(self, inputs: dict[str, Any]) -> torch.Tensor:
        self._positions = inputs["position_ids"][..., -1:]
        return self._model(**inputs, **{self._cache_name: self._cache}, use_cache=True).logits.float()
