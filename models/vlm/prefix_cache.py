"""Keeps KV caches and media features between requests, in host memory, apart for each tenant."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np

from models.vlm import kv_cache
from models.vlm.media_features import MediaFeatures

_MAX_ENTRIES = 1024  # a lookup compares the prompt with each of them


@dataclass(frozen=True, eq=False)
class _Prefix:
    tenant: str
    keys: np.ndarray  # one for each token; see `ModelInputs.keys`
    cache: Any


@dataclass(frozen=True)
class PrefixMatch:
    length: int = 0  # tokens at the start of `cache` that the prompt can reuse
    cache: Any = None
    shared: int = 0  # the most tokens that the prompt has in common with any entry, reusable or not


class PrefixCache:
    """Drops the least recently used entries to stay within `max_bytes`. Only the model's thread uses it."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.bytes = max_bytes, 0
        self._sizes: OrderedDict[_Prefix | tuple[str, bytes], int] = OrderedDict()
        self._features: dict[tuple[str, bytes], MediaFeatures] = {}

    def match(self, tenant: str, keys: np.ndarray) -> PrefixMatch:
        best, length, shared = None, 0, 0
        for prefix, common in self._overlaps(tenant, keys):
            shared = max(shared, common)
            if common > length and (common == len(prefix.keys) or kv_cache.can_crop(prefix.cache)):
                best, length = prefix, common
        if best is None:
            return PrefixMatch(shared=shared)
        if 2 * length >= len(best.keys):  # every prompt shares the template's first tokens, which is no use
            self._sizes.move_to_end(best)
        return PrefixMatch(length, best.cache, shared)

    def store(self, tenant: str, keys: np.ndarray, cache: Any, row: int = 0) -> None:
        """Copies one row of a running batch's cache, whose tokens are `keys`."""
        can_crop = kv_cache.can_crop(cache)
        overlaps = self._overlaps(tenant, keys)
        if any(common == len(keys) and (can_crop or common == len(p.keys)) for p, common in overlaps):
            return
        held = kv_cache.row_view(cache, row, len(keys)) if can_crop else cache
        if (size := kv_cache.size_bytes(held) + keys.nbytes) > self.max_bytes:
            return
        for prefix, common in overlaps:
            if can_crop and common == len(prefix.keys):  # the new entry contains this one
                self._remove(prefix)
        self._make_room(size)
        self._add(_Prefix(tenant, keys.copy(), kv_cache.copy_to(held, "cpu")), size)

    def features(self, tenant: str, digest: bytes) -> MediaFeatures | None:
        if (key := (tenant, digest)) in self._sizes:
            self._sizes.move_to_end(key)
        return self._features.get(key)

    def store_features(self, tenant: str, digest: bytes, features: MediaFeatures) -> None:
        if (key := (tenant, digest)) not in self._sizes and features.rows.nbytes <= self.max_bytes:
            self._make_room(features.rows.nbytes)
            self._features[key] = features.to("cpu")
            self._add(key, features.rows.nbytes)

    def _overlaps(self, tenant: str, keys: np.ndarray) -> list[tuple[_Prefix, int]]:
        prefixes = (entry for entry in self._sizes if isinstance(entry, _Prefix) and entry.tenant == tenant)
        return [(prefix, _common_length(prefix.keys, keys)) for prefix in prefixes]

    def _make_room(self, size: int) -> None:
        while self.bytes + size > self.max_bytes or len(self._sizes) >= _MAX_ENTRIES:
            self._remove(next(iter(self._sizes)))

    def _add(self, entry: _Prefix | tuple[str, bytes], size: int) -> None:
        self._sizes[entry] = size
        self.bytes += size

    def _remove(self, entry: _Prefix | tuple[str, bytes]) -> None:
        self.bytes -= self._sizes.pop(entry)
        if isinstance(entry, tuple):
            del self._features[entry]


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
