"""Packs video, audio and text into one token sequence, of which each sequence-parallel rank keeps a slice."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from models.families.magi2.arch import AUDIO, TEXT, VIDEO
from models.parallel import ulysses
from models.parallel.mesh import Axis
from models.tensors import Tensors, to_device

Triple = tuple[int, int, int]  # time, row, column


@dataclass(frozen=True)
class BranchInputs:
    """The transformer's inputs for one CFG branch of one clip. There is no batch dimension."""

    video: torch.Tensor  # [channels, time, height, width]
    audio: torch.Tensor  # [time, channels]
    text: torch.Tensor  # [tokens, channels]
    timestep: int
    # The input image's latents, laid out like `video`; extra context that never replaces a frame.
    image: torch.Tensor | None = None
    figure: torch.Tensor | None = None  # one extra text token, placed before the image's tokens


@dataclass(frozen=True)
class _Segment:
    modality: int
    features: torch.Tensor
    origin: Triple
    size: Triple
    reference: Triple  # the grid size that RoPE positions are rescaled to
    timestep: int = 0

    def coords(self) -> torch.Tensor:
        """RoPE coordinates, [tokens, 9]: each token's position, then the size and the reference size."""
        device = self.features.device
        index = torch.arange(len(self.features), device=device)
        _, rows, columns = self.size
        position = torch.stack([index // (rows * columns), index // columns % rows, index % columns], dim=1)
        first = to_device(torch.tensor([*self.origin, *self.size, *self.reference]), device)
        coords = first.repeat(len(index), 1)
        coords[:, :3] += position
        return coords.float()


class PackedSequence:
    """This rank's slice of the packed tokens.

    The slice is a few contiguous runs of one modality each, so per-modality weights need no sorting.
    """

    def __init__(self, samples: Sequence[BranchInputs], axis: Axis) -> None:
        by_sample = [_segments(sample) for sample in samples]
        self.axis, self._samples = axis, samples
        self.lengths = [sum(len(segment.features) for segment in segments) for segments in by_sample]
        self.sizes = ulysses.shard_sizes(axis, sum(self.lengths))
        start, runs = sum(self.sizes[: axis.rank]), []
        stop = start + self.sizes[axis.rank]
        for segment in (segment for segments in by_sample for segment in segments):
            own = slice(max(start, 0), max(stop, 0))
            runs.append((segment, segment.features[own], segment.coords()[own]))
            start, stop = start - len(segment.features), stop - len(segment.features)
        runs = [run for run in runs if len(run[1])] or runs[:1]  # there may be more ranks than tokens
        self.modalities = [segment.modality for segment, _, _ in runs]
        self.features = [features for _, features, _ in runs]
        self.counts = [len(features) for features in self.features]
        self.coords = torch.cat([coords for _, _, coords in runs])
        self.times = torch.cat([c.new_full((len(c),), segment.timestep) for segment, _, c in runs]) / 1000

    def runs(self, x: torch.Tensor) -> list[tuple[int, torch.Tensor]]:
        """The modality and the rows of each run."""
        return list(zip(self.modalities, x.split(self.counts), strict=True))

    def unpack(self, rows: torch.Tensor) -> list[Tensors]:
        """Gathers all ranks' rows, and returns each sample's video and audio in the latents' shapes."""
        everything = ulysses.gather(self.axis, rows[None], self.sizes)[0]
        outputs = []
        for sample, own in zip(self._samples, everything.split(self.lengths), strict=True):
            cells, (length, channels) = sample.video[0].numel(), sample.audio.shape
            video = own[:cells, : len(sample.video)].T.reshape(sample.video.shape)
            outputs.append({"video": video, "audio": own[cells : cells + length, :channels]})
        return outputs


def _segments(sample: BranchInputs) -> list[_Segment]:
    grid, sounds, words = _grid(sample.video), len(sample.audio), len(sample.text)
    zero, step = (0, 0, 0), sample.timestep
    segments = [
        _Segment(VIDEO, sample.video.flatten(1).T, zero, grid, grid, step),
        _Segment(AUDIO, sample.audio, zero, (sounds, 1, 1), ((sounds - 1) // 8 + 1, 1, 1), step),
        _Segment(TEXT, sample.text, (-words, 0, 0), (words, 1, 1), (1, 1, 1)),
    ]
    if sample.image is not None and sample.figure is not None:
        still, time = _grid(sample.image), grid[0] + 2
        segments.append(_Segment(TEXT, sample.figure, (time, -1, -1), still, still))
        segments.append(_Segment(VIDEO, sample.image.flatten(1).T, (time, 0, 0), still, still))
    return segments


def _grid(latent: torch.Tensor) -> Triple:
    _, time, height, width = latent.shape
    return time, height, width
