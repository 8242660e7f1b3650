"""Pictures to latents, and latents to frames and sound."""

from collections.abc import Generator, Sequence

import torch
from PIL.Image import Image

from models.engines.base import Engine
from models.families.protocol import Batch, Family, VaeStage
from models.noise import Noise
from models.options import LoadOptions
from models.parallel.mesh import Mesh
from models.spec import Spec
from models.tensors import pack_all, require_finite, unpack_all
from models.wire import EncodedPictures, Frames, Latents, Sound


class VaeEngine(Engine[VaeStage]):
    def __init__(self, family: Family, options: LoadOptions) -> None:
        super().__init__("vae_decoder", family, family.load_vae, options, Mesh())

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
        return EncodedPictures(encoded, states, trace)

    def decode(self, specs: Sequence[Spec], latents: Latents) -> Generator[Sound | Frames]:
        """The sound, if asked for, then the frames as they become ready."""
        self.reset_peak_memory()
        batch = Batch(specs, Noise([spec.noise_seed for spec in specs], latents.noise))
        with self.running():
            tensors = unpack_all(latents.arrays, self.device)
        if batch.spec.audio and self.card.sample_rate:
            with self.measured("audio_decode") as trace:
                samples = self.stage.decode_audio(batch, tensors)
                require_finite("the audio decoder", samples)
                wave = samples.float().clamp(-1, 1).cpu().numpy()
            yield Sound(wave, self.card.sample_rate, trace)
        chunks = iter(self.stage.decode(batch, tensors))
        while True:
            with self.measured("vae_decode") as trace:
                chunk = next(chunks, None)
                if chunk is None:
                    return
                pixels = _to_bytes(chunk).cpu().numpy()
            warnings = dict(batch.warnings)
            batch.warnings.clear()
            yield Frames(pixels, trace, warnings)


def _to_bytes(frames: torch.Tensor) -> torch.Tensor:
    require_finite("the VAE", frames)  # the cast would turn NaN into black
    scaled = (frames.float() / 2 + 0.5).clamp_(0, 1).mul_(255).round_()
    return scaled.to(torch.uint8).permute(0, 2, 3, 4, 1).contiguous()
