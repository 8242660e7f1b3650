"""Estimates a VAE's activations. The peak is in the decoder's last block, at full resolution."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from models.memory.components import Component
from models.memory.inputs import EditedPictures, conditions_of, frames_of
from models.spec import Spec

FLOAT32 = 4
RGB = 3
STILL_PIXELS_PER_CALL = 2**20  # copied from models/families/common/images.py
# The tile size and stride, in pixels, of the diffusers VAEs that support tiled decoding.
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
class TileLayout:
    width: int
    height: int
    stride_x: int
    stride_y: int

    def areas(self, spec: Spec) -> list[int]:
        """Each tile's pixel count, in decoding order. Tiles overlap, and those at the edges are smaller."""
        widths = [min(self.width, spec.width - x) for x in range(0, spec.width, self.stride_x)]
        heights = [min(self.height, spec.height - y) for y in range(0, spec.height, self.stride_y)]
        return [width * height for height in heights for width in widths]


@dataclass(frozen=True)
class VaeActivations:
    """A VAE's activations, as counts of tensor elements. A pass is one forward call of the decoder."""

    itemsize: int
    feature_maps: float  # elements in the live feature maps, per pixel of each frame in a pass
    cache: float = 0  # elements per pixel that causal convolutions cache between passes
    frames: float = math.inf  # frames decoded per pass
    # Batch items share a pass up to this many pixels; a pass has at least one item.
    pixels_per_call: float = math.inf
    streams: bool = False  # without tiling, each pass's frames leave the device before the next pass
    tile: TileLayout | None = None
    encoder: float = 0  # elements per pixel while an input image is encoded
    encoder_frames: bool = False  # the input image is padded to the clip's length before encoding
    # While a video is encoded: elements per pixel of each frame in a pass, and those cached between passes.
    video_encoder: float = 0
    video_encoder_cache: float = 0
    video_encoder_frames: float = math.inf  # frames encoded per pass
    edited: EditedPictures = field(default_factory=EditedPictures)

    def __call__(self, spec: Spec, batch: int, tiled: bool) -> int:
        area, tile = spec.width * spec.height, self.tile
        items = max(1, int(min(batch, self.pixels_per_call / area)))
        frames = min(spec.num_frames, self.frames)
        per_pixel = items * (self.feature_maps * frames + (self.cache if spec.num_frames > 1 else 0))
        clip = batch * area * spec.num_frames * RGB
        if tiled and tile and (spec.width > tile.width or spec.height > tile.height):
            areas = tile.areas(spec)
            # All tiles decoded so far stay in memory.
            kept = [done * clip / area for done in itertools.accumulate(areas)]
            decoding = max(pixels + per_pixel * own for pixels, own in zip(kept, areas, strict=True))
            # Afterwards the tiles are blended into rows, concatenated and clamped: three more copies.
            elements = max(decoding, kept[-1] + 3 * clip)
            area = areas[0]
        elif self.streams and not tiled:
            elements = per_pixel * area
        else:
            elements = max(per_pixel * area + (clip if frames < spec.num_frames else 0), 3 * clip)
        if spec.task == "i2v":
            elements = max(elements, self.encoder * area + (clip / batch if self.encoder_frames else 0))
            return int(elements * self.itemsize)
        return max(int(elements * self.itemsize), self.encoding(spec, batch, tiled))

    def encoding(self, spec: Spec, batch: int, tiled: bool) -> int:
        """The bytes while the request's inputs are encoded, which happens one input at a time."""
        shapes = [(*size, 1) for size in self.edited.sizes(spec)]
        for condition in () if shapes else conditions_of(spec):
            # Under two stages, a video is only where the first one starts.
            shrink = 2 if spec.two_stage and condition.role == "video" else 1
            frames = spec.num_frames if self.encoder_frames else frames_of(condition, spec)
            shapes.append((spec.width // shrink, spec.height // shrink, frames))
        return int(max((self._encoded(*shape, tiled) for shape in shapes), default=0) * self.itemsize)

    def _encoded(self, width: int, height: int, frames: int, tiled: bool) -> float:
        pixels = width * height * frames * RGB
        per_pixel = self.encoder
        if frames > 1:
            per_pixel = self.video_encoder * min(frames, self.video_encoder_frames) + self.video_encoder_cache
        if tiled and self.tile:
            return per_pixel * min(width, self.tile.width) * min(height, self.tile.height) + pixels
        return per_pixel * width * height + (0 if self.streams else pixels)


@dataclass(frozen=True)
class EncodingOnly:
    vae: VaeActivations

    def __call__(self, spec: Spec, batch: int, tiled: bool) -> int:
        return self.vae.encoding(spec, batch, tiled)


def vae_activations(vae: Component, itemsize: int) -> VaeActivations:
    """Each rule counts feature maps in multiples of the last block's input and output channels."""
    inputs, outputs = _last_block(vae)
    base = VaeActivations(itemsize, 0, tile=_tile(vae.class_name, vae.config))
    if "temperal_downsample" in vae.config or vae.class_name == "AutoencoderKLWan":
        return _wan(base, vae, inputs, outputs)
    if vae.class_name == "AutoencoderKLCogVideoX":
        # A spatial norm has five temporaries. The previous pass's cache is freed only after this pass.
        base = replace(base, feature_maps=7 * inputs, cache=2 * _cache(vae), frames=9, encoder=10 * outputs)
        # The encoder takes eight frames a pass, and the first pass also takes those that are left over.
        return replace(
            base, video_encoder=5 * outputs, video_encoder_cache=14 * outputs, video_encoder_frames=13
        )
    if any(len(tensor.shape) == 5 for tensor in vae.tensors.values()):
        # These decode the whole clip at once. Alive are the block's input before and after upsampling, a
        # resnet's input, and either an activation with its padded copy and result, or LTX-Video's float32
        # norm.
        norm = 2 * FLOAT32 / itemsize if vae.class_name == "AutoencoderKLLTXVideo" else 0
        feature_maps = 2 * inputs + (0.5 + max(norm, 3.25)) * outputs
        base = replace(base, feature_maps=feature_maps, pixels_per_call=0, encoder=10 * outputs)
        return replace(base, video_encoder=(3 + max(norm, 2.5)) * outputs)
    # A resnet's input, its norm and its activation. Upsampling takes more if torch upcasts it to float32.
    feature_maps = max(3, upsampling(itemsize)) * inputs
    base = replace(base, feature_maps=feature_maps, pixels_per_call=STILL_PIXELS_PER_CALL)
    return replace(base, encoder=5 * outputs, video_encoder=5 * outputs)


def upsampling(itemsize: int) -> float:
    """Upsampling's memory in multiples of its output: the input (1/4), the output, and float32 copies."""
    return 1.25 * (1 + FLOAT32 / itemsize)


def _wan(base: VaeActivations, vae: Component, inputs: float, outputs: float) -> VaeActivations:
    """Wan decodes one latent frame per pass. Each convolution prepends two cached frames to its input."""
    frames = vae.config.get("scale_factor_temporal") or 4
    first = vae.config.get("base_dim", 96) / (vae.config.get("patch_size") or 1) ** 2
    # Wan 2.2's blocks keep a copy of their input, and it encodes an image without padding it to a clip.
    residual = bool(vae.config.get("is_residual"))
    padded = not residual and vae.class_name == "AutoencoderKLWan"  # Qwen-Image's encodes only pictures
    return replace(
        base,
        feature_maps=(6 if residual else 5) * inputs + 2 * outputs,
        cache=_cache(vae),
        frames=frames,
        encoder=(7 * frames + 14 if padded else 10) * first,
        encoder_frames=padded,
        video_encoder=(8 if residual else 6) * first,
        video_encoder_cache=14 * first,
        video_encoder_frames=frames,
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
    """The last up block's widest resnet input and its output, in channels per output pixel."""
    convolutions = _decoder_convolutions(vae)
    final = next((shape for name, shape in convolutions.items() if name.startswith("decoder.conv_out")), None)
    if final is None:  # an unknown layout: Stable Diffusion's widths
        return 256, 128
    last = max((level for name in convolutions if (level := _level(name)) is not None), default=0)
    widths = [
        s[1] for name, s in convolutions.items() if name.startswith(f"decoder.up_blocks.{last}.resnets")
    ]
    patch = max(1, final[0] // RGB)  # output pixels per position of the last feature map
    return max([final[1], *widths]) / patch, final[1] / patch


def _cache(vae: Component) -> float:
    """Elements per pixel in the causal cache, which keeps two frames of every causal convolution's input.

    Each up block but the last doubles the width and the height.
    """
    convolutions = _decoder_convolutions(vae)
    last = max((level for name in convolutions if (level := _level(name)) is not None), default=0)
    total, patch = 0.0, 1
    for name, shape in convolutions.items():
        if len(shape) == 5 and shape[2] > 1:
            final = name.startswith("decoder.conv_out")
            patch = max(1, shape[0] // RGB) if final else patch
            total += 2 * shape[1] / 4 ** (0 if final else last - (_level(name) or 0))
    return total / patch


def _tile(class_name: str, config: Mapping[str, Any]) -> TileLayout | None:
    if class_name in _TILES:
        side, step = _TILES[class_name]
        return TileLayout(side, side, step, step)
    if class_name == "AutoencoderKLCogVideoX":
        width, height = config.get("sample_width", 720) // 2, config.get("sample_height", 480) // 2
        return TileLayout(width, height, max(1, width * 4 // 5), max(1, height * 5 // 6))
    if class_name in _TILED_AT_SAMPLE_SIZE and (size := config.get("sample_size")):
        side = size[0] if isinstance(size, list) else size
        return TileLayout(side, side, max(1, side * 3 // 4), max(1, side * 3 // 4))
    return None
