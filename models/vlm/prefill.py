"""Reads a prompt into an empty batch: from the prefix cache as far as it goes, then a chunk at a time."""

from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from models.vlm import kv_cache
from models.vlm.batch import RunningBatch, before_each_layer
from models.vlm.input_processor import ModelInputs
from models.vlm.media_features import MediaFeatures, MediaItem, encode, encoder_output, on_device
from models.vlm.prefix_cache import PrefixCache

_MIN_SNAPSHOT_TOKENS = 16  # a snapshot costs a forward pass, which fewer tokens do not repay


@dataclass(frozen=True)
class Prefiller:
    model: Any
    cache: PrefixCache
    chunk_tokens: int
    between_layers: Callable[[], None]  # called while the vision encoder runs, to let other answers go on

    def run(
        self,
        batch: RunningBatch,
        prompt: ModelInputs,
        tenant: str | None,
        raise_if_cancelled: Callable[[], None],
    ) -> Generator[None, None, tuple[torch.Tensor, int]]:
        """Yields between chunks. Returns the next token's logits, and how many tokens came from the cache."""
        # Computed as `generate` does, because Qwen's multimodal RoPE gives image tokens three axes.
        positions = self.model._prepare_position_ids_for_generation(
            prompt.inputs["input_ids"], dict(prompt.inputs)
        ).to(self.model.device)
        if prompt.media is None:
            with before_each_layer(self.model, raise_if_cancelled):
                return batch.extend(on_device(self.model, prompt.inputs) | {"position_ids": positions}), 0

        total, cached, snapshots = len(prompt.ids), 0, set[int]()
        if tenant is not None and self.cache.max_bytes and batch.can_merge:
            match = self.cache.match(tenant, prompt.keys[:-1])  # the last token must run, for its logits
            if cached := match.length:
                batch.restore(match.cache, cached)
            snapshots = _snapshot_points(prompt, batch, match.shared)
        encoded: dict[MediaItem, MediaFeatures] = {}
        start = cached
        while True:
            end = min(start + self.chunk_tokens, total, *(point for point in snapshots if point > start))
            encoded = {
                item: encoded.get(item) or self._features(item, tenant, raise_if_cancelled)
                for item in prompt.media
                if item.places[0] < end and item.places[-1] >= start
            }
            inputs = {
                "input_ids": prompt.inputs["input_ids"][:, start:end].to(self.model.device),
                "attention_mask": torch.ones(1, end, dtype=torch.long, device=self.model.device),
                "position_ids": positions[..., start:end],
                **_media_inputs(encoded, start, end),
            }
            with before_each_layer(self.model, raise_if_cancelled):
                logits = batch.extend(inputs)
            if tenant is not None and end in snapshots:
                self.cache.store(tenant, prompt.keys[:end], batch.cache)
            if (start := end) == total:
                return logits, cached
            yield

    def keep_answer(
        self, batch: RunningBatch, row: int, prompt: ModelInputs, answer: list[int], tenant: str | None
    ) -> None:
        """Caches a finished row, since the next turn repeats its answer."""
        if tenant is None or prompt.media is None or not self.cache.max_bytes:
            return
        if kv_cache.can_crop(batch.cache):
            keys = np.concatenate([prompt.keys, answer])[: batch.lengths[row]]
            self.cache.store(tenant, keys, batch.cache, row)

    def _features(
        self, item: MediaItem, tenant: str | None, raise_if_cancelled: Callable[[], None]
    ) -> MediaFeatures:
        if tenant is not None and (features := self.cache.features(tenant, item.digest)):
            return features.to(self.model.device)
        decoder = self.model.get_decoder()
        with (
            before_each_layer(self.model, raise_if_cancelled, skip=decoder),
            before_each_layer(self.model, self.between_layers, skip=decoder),
        ):
            features = encode(self.model, item)
        if tenant is not None:
            self.cache.store_features(tenant, item.digest, features)
        return features


def _snapshot_points(prompt: ModelInputs, batch: RunningBatch, shared: int) -> set[int]:
    """After how many tokens to store the cache.

    A recurrent state or a sliding window cannot be cut back to an earlier token. So those are stored where
    the next prompt is likely to branch off: after the media, after the messages, and where this one did.
    """
    if kv_cache.can_crop(batch.cache):
        # A repeat computes only the last token. Doing that apart the first time too makes both round alike.
        return {len(prompt.ids) - 1}
    after_media = int(prompt.media[-1].places[-1]) + 1 if prompt.media else 0
    points = {after_media, shared, len(prompt.ids) - max(1, prompt.rewritten_tokens)}
    return {point for point in points if point >= _MIN_SNAPSHOT_TOKENS}


def _media_inputs(encoded: dict[MediaItem, MediaFeatures], start: int, end: int) -> dict[str, Any]:
    """The features of the placeholders from token `start` up to `end`."""
    by_modality = defaultdict(list)
    for item, features in encoded.items():
        first, last = np.searchsorted(item.places, [start, end]).tolist()
        if first < last:
            by_modality[item.modality].append(replace(features, rows=features.rows[:, first:last]))
    outputs = {modality: encoder_output(features) for modality, features in by_modality.items()}
    return {"mm_encoder_outputs": outputs} if outputs else {}
