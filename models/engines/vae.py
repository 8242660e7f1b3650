"""The VAE's engine: it encodes input media to latents, and decodes latents to frames and sound."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import torch
from PIL.Image import Image

from models.engines.base import Engine
from models.errors import OutOfMemory
from models.families.protocol import Batch, Family, VaeStage
from models.inputs import Inputs
from models.loading.options import LoadOptions
from models.optimize.tiling import VaeTiling
from models.out_of_memory import clear_frames
from models.parallel.mesh import Mesh
from models.sampling.noise import Noise
from models.spec import Spec
from models.tensors import Tensors, pack_all, require_finite, unpack_all
from models.wire import EncodedPictures, Frames, Latents, Sound

# Pauses before retrying after running out of memory: another process on the GPU may free some meanwhile.
RETRY_PAUSES_S = (0.5, 2.0)
VALUES_PER_SLICE = 2**24  # how much of a clip is converted to 8 bits at once


class VaeEngine(Engine[VaeStage]):
    def __init__(self, family: Family, options: LoadOptions) -> None:
        super().__init__("vae_decoder", family, family.load_vae, options, Mesh())
        self.tiling = VaeTiling(self.loader)
        self._turns = 0  # how many times the engine has turned to another request

    def encode(self, specs: Sequence[Spec], pictures: Sequence[Inputs | Image]) -> EncodedPictures:
        self._begin_turn()
        attempts = self._attempts(self.tiling.for_picture(specs[0]), len(specs))
        tiled = next(attempts)
        try:
            while True:
                try:
                    return self._encode(specs, [Inputs.of(each) for each in pictures], tiled)
                except OutOfMemory as error:
                    tiled = _next_attempt(attempts, error)
        finally:
            self.end_request()

    def _encode(self, specs: Sequence[Spec], given: Sequence[Inputs], tiled: bool) -> EncodedPictures:
        self.tiling.switch(tiled)
        encoded, states = [], []
        with self.measured("image_encode") as trace:
            for spec, inputs in zip(specs, given, strict=True):
                noise = Noise([spec.noise_seed])
                tensors = self.stage.encode_inputs(spec, inputs, noise)
                require_finite("encoding the picture", *tensors.values())
                encoded.append(pack_all(tensors))
                states += noise.states(with_draws=True)
        trace.effective["vae_encode_tiling"] = tiled
        return EncodedPictures(encoded, states, trace, self.loader.weights_digest())

    def decode(
        self, specs: Sequence[Spec], latents: Latents, part: int = 0, parts: int = 1
    ) -> Generator[Sound | Frames]:
        """Yields the sound, if it was asked for, and then chunks of frames as they become ready.

        With `vae_parallel`, each replica decodes one of `parts` parts, and part 0 includes the sound.
        If `can_pause_decode(family)`, other decodes and encodes may run on this engine between two chunks.
        """
        peak = 0.0
        with closing(self._decode(specs, latents, part, parts)) as pieces:
            turn = self._begin_turn()
            for piece in pieces:
                peak = piece.trace.peak_memory_mb[self.name] = max(
                    peak, piece.trace.peak_memory_mb[self.name]
                )
                yield piece
                if turn != self._turns:
                    turn = self._begin_turn()

    def _begin_turn(self) -> int:
        """Starts a new peak of memory, so that another request's does not count as this one's."""
        self.reset_peak_memory()
        self._turns += 1
        return self._turns

    def _decode(
        self, specs: Sequence[Spec], latents: Latents, part: int, parts: int
    ) -> Generator[Sound | Frames]:
        try:
            if specs[0].audio and self.card.sample_rate and part == 0:
                yield self._sound(specs, latents, self.card.sample_rate)
            yield from self._frames_with_retries(specs, latents, part, parts)
        except BaseException as error:
            clear_frames(error)
            raise
        finally:
            self.end_request()

    def end_request(self) -> None:
        self.tiling.switch(False)
        super().end_request()

    def _sound(self, specs: Sequence[Spec], latents: Latents, sample_rate: int) -> Sound:
        with self.measured("audio_decode") as trace:
            samples = self.stage.decode_audio(*self._unpack(specs, latents))
            require_finite("the audio decoder", samples)
            wave = samples.float().clamp(-1, 1).cpu().numpy()
        return Sound(wave, sample_rate, trace)

    def _attempts(self, tiled: bool, batch: int) -> Iterator[bool]:
        """For each attempt, whether to use tiling. Tiling changes the pixels, so it is the last resort."""
        yield tiled
        if batch > 1:  # the caller retries a batch in two halves instead
            return
        for pause in RETRY_PAUSES_S:
            time.sleep(pause)
            yield tiled
        if not tiled and self.tiling.allowed:
            yield True

    def _frames_with_retries(self, specs: Sequence[Spec], latents: Latents, *part: int) -> Iterator[Frames]:
        attempts = self._attempts(self.tiling.for_decode(specs[0], len(specs)), len(specs))
        tiled, sent = next(attempts), 0
        while True:
            decoded = 0
            try:
                for frames in self._frames(specs, latents, tiled, *part):
                    start, decoded = decoded, decoded + frames.pixels.shape[1]
                    if decoded > sent:  # a later attempt skips the frames that have already gone out
                        yield replace(frames, pixels=frames.pixels[:, sent - start :])
                        sent = decoded
                return
            except OutOfMemory as error:
                tiled = _next_attempt(attempts, error)

    def _frames(
        self, specs: Sequence[Spec], latents: Latents, tiled: bool, part: int, parts: int
    ) -> Iterator[Frames]:
        chunks = None
        while True:
            self.tiling.switch(tiled)  # for each chunk, because another request may have run since the last
            with self.measured("vae_decode") as trace:
                if chunks is None:
                    batch, tensors = self._unpack(specs, latents)
                    chunks = iter(self.stage.decode_part(batch, tensors, part, parts))
                chunk = next(chunks, None)
                if chunk is None:
                    return
                pixels = _to_bytes(chunk, self.stage.truncates).numpy()
                del chunk  # or it would stay on the device while the next is decoded
            trace.effective |= {"vae_tiling": tiled, "vae_parallel": parts}
            warnings = dict(batch.warnings)
            batch.warnings.clear()
            yield Frames(pixels, trace, warnings)

    def _unpack(self, specs: Sequence[Spec], latents: Latents) -> tuple[Batch, Tensors]:
        noise = Noise([spec.noise_seed for spec in specs], latents.noise)
        return Batch(specs, noise), unpack_all(latents.arrays, self.device)


def _next_attempt(attempts: Iterator[bool], error: OutOfMemory) -> bool:
    clear_frames(error)
    tiled = next(attempts, None)
    if tiled is None:
        raise error
    return tiled


def _to_bytes(frames: torch.Tensor, truncate: bool) -> torch.Tensor:
    """[batch, frames, height, width, 3] on the host. Slices keep a long clip's temporaries small."""
    clips = frames.permute(0, 2, 3, 4, 1)
    pixels = torch.empty(clips.shape, dtype=torch.uint8, pin_memory=frames.is_cuda)
    count = max(1, VALUES_PER_SLICE // max(1, clips[:, :1].numel()))
    for part, out in zip(clips.split(count, 1), pixels.split(count, 1), strict=True):
        require_finite("the VAE", part)  # the cast would turn NaN into black
        scaled = (part.float() / 2).add_(0.5).clamp_(0, 1).mul_(255)
        out.copy_((scaled if truncate else scaled.round_()).to(torch.uint8))
    return pixels
