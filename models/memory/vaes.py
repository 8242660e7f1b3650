"""The activations of VAEs. The worst moment is in the decoder's last block, at full size."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from models.memory.components import Component
from models.spec import Spec

FLOAT32 = 4
RGB = 3
STILL_PIXELS_PER_CALL = 2**20  # as in models/families/common/images.py
# The side of a tile and the step to the next, in pixels, of the diffusers classes that decode in tiles.
_TILES = {
    "AutoencoderDC": (512, 448),
    "AutoencoderKLHunyuanVideo": (256, 192),
    "AutoencoderKLHunyuanVideo15": (256, 192),
    "AutoencoderKLLTX2Video": (512, 448),
    "AutoencoderKLLTXVideo": (512, 448),
    "AutoencoderKLMagvit": (512, 448),
    "AutoencoderKLMochi": (256, 192),
    "AutoencoderKLQwenImage": (256, 192),
    "AutoencoderKLQwenImage21": (256, 192),
    "AutoencoderKLWan": (256, 192),
}
_TILED_AT_SAMPLE_SIZE = ("AutoencoderKL", "AutoencoderKLFlux2", "AutoencoderKLHunyuanImage")


@dataclass(frozen=True)
class Tile:
    width: int
    height: int
    step_across: int
    step_down: int

    def areas(self, spec: Spec) -> list[int]:
        """Of each tile, in the order of decoding. They overlap, and those at the edges are cut short."""
        widths = [min(self.width, spec.width - x) for x in range(0, spec.width, self.step_across)]
        heights = [min(self.height, spec.height - y) for y in range(0, spec.height, self.step_down)]
        return [width * height for height in heights for width in widths]


@dataclass(frozen=True)
class VaeActivations:
    itemsize: int
    maps: float  # numbers in the live feature maps, for each pixel of each frame in a pass
    cache: float = 0  # numbers that causal convolutions keep between passes, for each pixel
    frames: float = math.inf  # in a pass
    pixels_per_call: float = math.inf  # items of a batch share a pass up to this; one always does
    streams: bool = False  # untiled, each pass's frames leave the device before the next
    tile: Tile | None = None
    encoder: float = 0  # numbers for each pixel while a picture is encoded
    encoder_frames: bool = False  # the picture is padded to the clip's length first

    def __call__(self, spec: Spec, batch: int, tiled: bool) -> int:
        area, tile = spec.width * spec.height, self.tile
        items = max(1, int(min(batch, self.pixels_per_call / area)))
        frames = min(spec.num_frames, self.frames)
        per_pixel = items * (self.maps * frames + (self.cache if spec.num_frames > 1 else 0))
        clip = batch * area * spec.num_frames * RGB
        if tiled and tile and (spec.width > tile.width or spec.height > tile.height):
            areas = tile.areas(spec)
            kept = [done * clip / area for done in itertools.accumulate(areas)]  # every tile so far
            decoding = max(pixels + per_pixel * own for pixels, own in zip(kept, areas, strict=True))
            numbers = max(
                decoding, kept[-1] + 3 * clip
            )  # then they are blended into rows, joined and clamped
            area = areas[0]
        elif self.streams and not tiled:
            numbers = per_pixel * area
        else:
            numbers = max(per_pixel * area + (clip if frames < spec.num_frames else 0), 3 * clip)
        if spec.task == "i2v":
            numbers = max(numbers, self.encoder * area + (clip / batch if self.encoder_frames else 0))
        return int(numbers * self.itemsize)


def vae_activations(vae: Component, itemsize: int) -> VaeActivations:
    """Each rule counts the maps of the last block's input width, and those of its output width."""
    inputs, outputs = _last_block(vae)
    base = VaeActivations(itemsize, 0, tile=_tile(vae.class_name, vae.config))
    if "temperal_downsample" in vae.config or vae.class_name == "AutoencoderKLWan":
        return _wan(base, vae, inputs, outputs)
    if vae.class_name == "AutoencoderKLCogVideoX":
        # A spatial norm has five temporaries. The last pass's cache lives until this one's is complete.
        return replace(base, maps=7 * inputs, cache=2 * _cache(vae), frames=9, encoder=10 * outputs)
    if any(len(tensor.shape) == 5 for tensor in vae.tensors.values()):
        # The whole clip at once: the block's input before and after upsampling, and a resnet's input. Beside
        # them are an activation, its padded copy and the result, or LTX-Video's norm, taken in float32.
        norm = 2 * FLOAT32 / itemsize if vae.class_name == "AutoencoderKLLTXVideo" else 0
        maps = 2 * inputs + (0.5 + max(norm, 3.25)) * outputs
        return replace(base, maps=maps, pixels_per_call=0, encoder=10 * outputs)
    # A resnet's input, normalised and activated. Upsampling takes more where torch goes by way of float32.
    maps = max(3, upsampling(itemsize)) * inputs
    return replace(base, maps=maps, pixels_per_call=STILL_PIXELS_PER_CALL)


def upsampling(itemsize: int) -> float:
    """Maps of the result's size: the input, which is a quarter of it, the result, and both in float32."""
    return 1.25 * (1 + FLOAT32 / itemsize)


def _wan(base: VaeActivations, vae: Component, inputs: float, outputs: float) -> VaeActivations:
    """It decodes one latent frame a pass. Each convolution joins its input to the two frames before."""
    frames = vae.config.get("scale_factor_temporal") or 4
    first = vae.config.get("base_dim", 96) / (vae.config.get("patch_size") or 1) ** 2
    # Wan 2.2's blocks keep a copy of their input, and its picture is encoded alone, not padded to a clip.
    residual = bool(vae.config.get("is_residual"))
    return replace(
        base,
        maps=(6 if residual else 5) * inputs + 2 * outputs,
        cache=_cache(vae),
        frames=frames,
        encoder=(10 if residual else 7 * frames + 14) * first,
        encoder_frames=not residual,
    )


def _decoder_convolutions(vae: Component) -> dict[str, tuple[int, ...]]:
    tensors = vae.tensors.items()
    return {
        n: t.shape for n, t in tensors if n.startswith("decoder.") and "weight" in n and len(t.shape) >= 4
    }


def _level(name: str) -> int | None:
    parts = name.split(".")
    return int(parts[2]) if parts[1] == "up_blocks" else None


def _last_block(vae: Component) -> tuple[float, float]:
    """The widest input of its resnets and its output width, in channels for each pixel of the frame."""
    convolutions = _decoder_convolutions(vae)
    final = next((shape for name, shape in convolutions.items() if name.startswith("decoder.conv_out")), None)
    if final is None:  # an unknown layout: Stable Diffusion's widths
        return 256, 128
    last = max((level for name in convolutions if (level := _level(name)) is not None), default=0)
    widths = [
        s[1] for name, s in convolutions.items() if name.startswith(f"decoder.up_blocks.{last}.resnets")
    ]
    patch = max(1, final[0] // RGB)  # the pixels that one position of the last map becomes
    return max([final[1], *widths]) / patch, final[1] / patch


def _cache(vae: Component) -> float:
    """Two frames of every causal convolution's input. Each up block but the last doubles the sides."""
    convolutions = _decoder_convolutions(vae)
    last = max((level for name in convolutions if (level := _level(name)) is not None), default=0)
    total, patch = 0.0, 1
    for name, shape in convolutions.items():
        if len(shape) == 5 and shape[2] > 1:
            final = name.startswith("decoder.conv_out")
            patch = max(1, shape[0] // RGB) if final else patch
            total += 2 * shape[1] / 4 ** (0 if final else last - (_level(name) or 0))
    return total / patch


def _tile(class_name: str, config: Mapping[str, Any]) -> Tile | None:
    if class_name in _TILES:
        side, step = _TILES[class_name]
        return Tile(side, side, step, step)
    if class_name == "AutoencoderKLCogVideoX":
        width, height = config.get("sample_width", 720) // 2, config.get("sample_height", 480) // 2
        return Tile(width, height, max(1, width * 4 // 5), max(1, height * 5 // 6))
    if class_name in _TILED_AT_SAMPLE_SIZE and (size := config.get("sample_size")):
        side = size[0] if isinstance(size, list) else size
        return Tile(side, side, max(1, side * 3 // 4), max(1, side * 3 // 4))
    return None
