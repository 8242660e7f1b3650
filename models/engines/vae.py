"""Pictures to latents, and latents to frames and sound."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

import torch
from PIL.Image import Image

from models.engines.base import Engine
from models.errors import OutOfMemory
from models.families.protocol import Batch, Family, VaeStage
from models.fitting.tiling import Tiling
from models.noise import Noise
from models.options import LoadOptions
from models.parallel.mesh import Mesh
from models.spec import Spec
from models.tensors import Tensors, pack_all, require_finite, to_host, unpack_all
from models.wire import EncodedPictures, Frames, Latents, Sound


class VaeEngine(Engine[VaeStage]):
    def __init__(self, family: Family, options: LoadOptions) -> None:
        super().__init__("vae_decoder", family, family.load_vae, options, Mesh())
        self._tiling = Tiling(self.loader)

    def encode(self, specs: Sequence[Spec], pictures: Sequence[Image]) -> EncodedPictures:
        self.reset_peak_memory()
        encoded, states = [], []
        with self.measured("image_encode") as trace:
            for spec, picture in zip(specs, pictures, strict=True):
                noise = Noise([spec.noise_seed])
                tensors = self.stage.encode_picture(spec, picture, noise)
                require_finite("encoding the picture", *tensors.values())
                encoded.append(pack_all(tensors))
                states += noise.states(with_draws=True)
        self.residence.release()
        return EncodedPictures(encoded, states, trace)

    def decode(
        self, specs: Sequence[Spec], latents: Latents, part: int = 0, parts: int = 1
    ) -> Generator[Sound | Frames]:
        """The sound, if asked for, then the frames as they become ready.

        Several replicas can share the work as one part each. The first decodes the sound.
        """
        self.reset_peak_memory()
        try:
            if specs[0].audio and self.card.sample_rate and part == 0:
                with self.measured("audio_decode") as trace:
                    samples = self.stage.decode_audio(*self._unpack(specs, latents))
                    require_finite("the audio decoder", samples)
                    wave = samples.float().clamp(-1, 1).cpu().numpy()
                yield Sound(wave, self.card.sample_rate, trace)
            yield from self._fitted_frames(specs, latents, part, parts)
        finally:
            self._tiling.switch(False)
            self.residence.release()

    def _fitted_frames(self, specs: Sequence[Spec], latents: Latents, *part: int) -> Iterator[Frames]:
        tiled, sent = self._tiling.wanted(specs[0]), 0
        try:
            for frames in self._frames(specs, latents, tiled, *part):
                sent += frames.pixels.shape[1]
                yield frames
            return
        except OutOfMemory:
            # A batch is better halved, which the caller does.
            if tiled or len(specs) > 1 or not self._tiling.learn(specs[0]):
                raise
        for frames in self._frames(specs, latents, True, *part):
            count = frames.pixels.shape[1]
            if count > sent:
                yield replace(frames, pixels=frames.pixels[:, sent:])
            sent = max(0, sent - count)

    def _frames(
        self, specs: Sequence[Spec], latents: Latents, tiled: bool, part: int, parts: int
    ) -> Iterator[Frames]:
        self._tiling.switch(tiled)
        chunks = None
        while True:
            with self.measured("vae_decode") as trace:
                if chunks is None:
                    batch, tensors = self._unpack(specs, latents)
                    chunks = iter(self.stage.decode_part(batch, tensors, part, parts))
                chunk = next(chunks, None)
                if chunk is None:
                    return
                pixels = to_host(_to_bytes(chunk, self.stage.truncates)).numpy()
            trace.effective |= {"vae_tiling": tiled, "vae_parallel": parts}
            warnings = dict(batch.warnings)
            batch.warnings.clear()
            yield Frames(pixels, trace, warnings)

    def _unpack(self, specs: Sequence[Spec], latents: Latents) -> tuple[Batch, Tensors]:
        noise = Noise([spec.noise_seed for spec in specs], latents.noise)
        return Batch(specs, noise), unpack_all(latents.arrays, self.device)


def _to_bytes(frames: torch.Tensor, truncate: bool) -> torch.Tensor:
    require_finite("the VAE", frames)  # the cast would turn NaN into black
    scaled = (frames.float() / 2 + 0.5).clamp_(0, 1).mul_(255)
    return (scaled if truncate else scaled.round_()).to(torch.uint8).permute(0, 2, 3, 4, 1).contiguous()
