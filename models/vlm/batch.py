"""Runs a VLM's forward passes: the prefill of one prompt, then decode steps for many sequences at once.

transformers' own continuous batching cannot be used: it takes only token ids, not images.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer

from models.vlm import kv_cache
from models.vlm.cpu_decoder import MAX_TOKENS, CpuDecoder, StaticCache
from models.vlm.media_features import SEPARABLE

_TEXT_INPUTS = {"input_ids", "attention_mask", "position_ids"}


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Sends values to the device. `torch.tensor(values, device=device)` would make the host wait for it."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


@contextmanager
def before_each_layer(model: Any, call: Callable[[], None], skip: Any = None) -> Iterator[None]:
    """Runs `call` before each transformer layer of `model`, except those of its part `skip`."""
    skipped = set(skip.modules()) if skip else set()
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer) and module not in skipped:
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: call()))
        yield


class RunningBatch:
    """The KV cache and positions of sequences that are decoded together, one row each.

    A call that raises leaves the cache half updated, so the batch must then be discarded.
    """

    def __init__(self, model: Any, decoder: CpuDecoder | None = None) -> None:
        self._model, self._decoder, self._static = model, decoder, StaticCache()
        self.cache = DynamicCache(config=model.config)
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
        return len(self.lengths) * max(self.lengths, default=0)

    @property
    def can_merge(self) -> bool:
        return kv_cache.can_merge(self.cache)

    def restore(self, cache: Any, length: int) -> None:
        """Starts this empty batch from a copy of the first `length` tokens of a stored cache."""
        stored = kv_cache.prefix_view(cache, length) if kv_cache.can_crop(cache) else cache
        self.cache, self.lengths = kv_cache.copy_to(stored, self._model.device), [length]

    def extend(self, inputs: dict[str, Any]) -> torch.Tensor:
        """Appends a chunk of a prompt to the only row, and returns the logits of its next token."""
        tokens = inputs["input_ids"]
        if self._decoder and tokens.numel() <= MAX_TOKENS and inputs.keys() == _TEXT_INPUTS:
            return self._run_compiled(tokens, inputs["position_ids"], last_only=True)[0, -1]
        # Compute logits for the last position only: those of a whole prompt can take gigabytes. A hook does
        # it, because not every model has `logits_to_keep`.
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: (args[0][:, -1:],)):
            logits = self._forward(inputs)
        self.lengths = [sum(self.lengths) + tokens.shape[1]]
        return logits[0, -1]

    def decode(self, tokens: list[list[int]]) -> torch.Tensor:
        """Appends the same number of tokens to each row. Returns logits: [rows, tokens, vocabulary]."""
        device, count = self._model.device, len(tokens[0])
        positions = self._positions + torch.arange(1, count + 1, device=device)
        if self._decoder and len(tokens) * count <= MAX_TOKENS:
            return self._run_compiled(torch.tensor(tokens), positions)
        self.lengths = [length + count for length in self.lengths]
        countdown = torch.arange(max(self.lengths), 0, -1, device=device)
        mask = countdown <= upload(self.lengths, device)[:, None]
        return self._forward(
            {
                "input_ids": upload(tokens, device),
                "attention_mask": self._prepared(mask) if count == 1 and mask.is_cuda else mask.long(),
                "position_ids": positions,
            }
        )

    def _run_compiled(
        self, tokens: torch.Tensor, positions: torch.Tensor, last_only: bool = False
    ) -> torch.Tensor:
        assert self._decoder is not None
        lengths = self.lengths or [0]
        self.lengths, self._positions = [length + tokens.shape[1] for length in lengths], positions[..., -1:]
        return self._decoder.run(tokens, positions, lengths, self.cache, self._static, last_only)

    def _prepared(self, mask: torch.Tensor) -> Any:
        """A step's mask in its final form. transformers would wait for the GPU to see if a 2-D one pads."""
        text_config = self._model.config.get_text_config()
        if min(self.lengths) == max(self.lengths):
            return None
        if self._model.config.model_type in SEPARABLE:  # all of these attend with SDPA
            if kv_cache.can_crop(self.cache):
                return mask[:, None, None]
            if text_config.model_type == "qwen3_5_text":
                return {"full_attention": mask[:, None, None], "linear_attention": None}
        return mask.long()

    def merge(self, other: "RunningBatch") -> None:
        self.lengths += other.lengths
        self._positions = torch.cat([self._positions, other._positions], dim=-2)
        kv_cache.merge(self.cache, other.cache, max(self.lengths))

    def keep_rows(self, rows: list[int]) -> None:
        self.lengths = [self.lengths[row] for row in rows]
        self._positions = self._positions[..., rows, :]
        kv_cache.keep_rows(self.cache, rows, max(self.lengths))

    def _forward(self, inputs: dict[str, Any]) -> torch.Tensor:
        self._positions = inputs["position_ids"][..., -1:]
        return self._model(**inputs, **{self._cache_name: self.cache}, use_cache=True).logits.float()
