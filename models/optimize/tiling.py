"""Decides when the VAE works in tiles. Tiling saves memory but changes pixels at the seams."""

from dataclasses import replace

import psutil

from models.errors import SetupError
from models.loading.loader import Loader
from models.memory.inputs import frames_of
from models.memory.stage import without_inputs
from models.spec import Spec

# About six full-size feature maps are alive at once, for the few frames that a decoder works on together.
_LIVE_MAPS, _LIVE_FRAMES = 6, 8


class VaeTiling:
    def __init__(self, loader: Loader) -> None:
        vae = loader.modules.get("vae")
        self._vae = vae if hasattr(vae, "use_tiling") else None
        self._setting = loader.options.vae_tiling
        self._on_cpu = loader.device.type == "cpu"
        self.budget, self._offload = loader.options.budget, loader.options.offload
        self.allowed = self._vae is not None and self._setting is not False
        if self._setting and self._vae is None:
            raise SetupError("vae_tiling: this model's VAE cannot decode in tiles; valid: auto, false")

    def for_decode(self, spec: Spec, batch: int) -> bool:
        # The inputs are encoded apart, so a large one is no reason to put seams in the result.
        plain = spec if spec.task == "i2v" else without_inputs(spec)
        return self.allowed and (self._setting or self._too_large(plain, batch))

    def for_picture(self, spec: Spec) -> bool:
        """Whether to tile when encoding the input pictures and videos: only if they would not fit otherwise.

        This holds even with `vae_tiling: true`, because seams in an input would affect the whole clip.
        """
        if self.budget and (budget := self.budget.for_encoding(spec)):
            return self.allowed and budget.needs_tiling(spec, self._offload)
        # Encoding takes no more memory than decoding as many frames, so the longest input decides.
        lengths = (frames_of(condition, spec) for condition in spec.conditions)
        return self.allowed and self._too_large(replace(spec, num_frames=max((1, *lengths))), 1)

    def switch(self, on: bool) -> None:
        if self._vae is not None:
            self._vae.use_tiling = on  # type: ignore[assignment]

    def _too_large(self, spec: Spec, batch: int) -> bool:
        if self.budget:
            return self.budget.needs_tiling(spec, self._offload, batch)
        # Without a plan, a GPU can try and catch the error. On a CPU the process would be killed: estimate.
        config = dict(getattr(self._vae, "config", {}))
        channels = config.get("base_dim") or min(config.get("block_out_channels") or [128])
        guess = spec.width * spec.height * min(spec.num_frames, _LIVE_FRAMES) * channels * 4 * _LIVE_MAPS
        return self._on_cpu and guess > psutil.virtual_memory().available
