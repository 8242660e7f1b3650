"""Decides when the VAE decodes in tiles. Tiles blend at their seams, so whole frames are preferred."""

import math

import psutil

from models.errors import SetupError
from models.loading import Loader
from models.spec import Spec

# About six full-size feature maps are alive at once, for the few frames that a decoder works on together.
_LIVE_MAPS, _LIVE_FRAMES = 6, 8


class Tiling:
    def __init__(self, loader: Loader) -> None:
        vae = loader.modules.get("vae")
        self._vae = vae if hasattr(vae, "use_tiling") else None
        self._setting = loader.options.vae_tiling
        self._on_cpu = loader.device.type == "cpu"
        self._too_large = math.inf
        if self._setting and self._vae is None:
            raise SetupError("vae_tiling: this model's VAE cannot decode in tiles; valid: auto, false")

    def wanted(self, spec: Spec) -> bool:
        if self._vae is None or self._setting is not None:
            return bool(self._setting)
        # A GPU reports running out of memory, but a host kills the process, so there it takes a guess.
        guess = self._on_cpu and self._bytes(spec) > psutil.virtual_memory().available
        return guess or _pixels(spec) >= self._too_large

    def learn(self, spec: Spec) -> bool:
        """After running out of memory without tiles: whether to try again with them."""
        self._too_large = min(self._too_large, _pixels(spec))
        return self.wanted(spec)

    def switch(self, on: bool) -> None:
        if self._vae is not None:
            self._vae.use_tiling = on  # type: ignore[assignment]

    def _bytes(self, spec: Spec) -> int:
        config = dict(getattr(self._vae, "config", {}))
        channels = config.get("base_dim") or min(config.get("block_out_channels") or [128])
        return spec.width * spec.height * min(spec.num_frames, _LIVE_FRAMES) * channels * 4 * _LIVE_MAPS


def _pixels(spec: Spec) -> int:
    return spec.width * spec.height * spec.num_frames
