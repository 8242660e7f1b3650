"""MAGI-2's diffusion transformer. Its attributes are named to match the checkpoint's state dict."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.nn.functional import pad

from models.families.magi2.arch import AUDIO, TIME_FEATURES, VIDEO, TransformerConfig
from models.families.magi2.attention import Rotation, SelfAttention
from models.families.magi2.layers import (
    ModalityLinear,
    ModalityRMSNorm,
    NormedProjection,
    interleaved_swiglu,
    weight,
)
from models.families.magi2.moe import MoE
from models.families.magi2.sequence import BranchInputs, PackedSequence
from models.parallel.mesh import Axis
from models.tensors import Tensors, to_device

SINKHORN_ROUNDS = 20


class Magi2Transformer(nn.Module):
    def __init__(
        self, arch: TransformerConfig, axis: Axis, dtype: torch.dtype, backend: str = "native"
    ) -> None:
        """Holds only this rank's experts. `dtype` applies to the large matrices and the residual streams."""
        super().__init__()
        self._axis, self._dtype, self._streams = axis, dtype, (arch.streams, arch.hidden_size)
        self.own_moe_heads = arch.own_moe_heads(axis.size, axis.rank)
        self.pre_adapter = InputEmbedder(arch)
        layers = [
            TransformerLayer(arch, i, len(self.own_moe_heads), dtype, backend) for i in range(arch.num_layers)
        ]
        self.block = nn.Module()
        self.block.layers = nn.ModuleList(layers)
        self.layers = layers
        self.post_adapter = OutputHead(arch)

    def forward(self, samples: Sequence[BranchInputs]) -> list[Tensors]:
        """Returns each sample's predicted velocities, under "video" and "audio", on every rank."""
        tokens = PackedSequence(samples, self._axis)
        streams, rotation = self.pre_adapter(tokens)
        streams = streams.to(self._dtype).unflatten(1, self._streams)
        for layer in self.layers:
            streams = layer(streams, tokens, rotation)
        return tokens.unpack(self.post_adapter(streams.flatten(1), tokens))


class InputEmbedder(nn.Module):
    def __init__(self, arch: TransformerConfig) -> None:
        super().__init__()
        self.video_embedder = nn.Linear(arch.video_in_channels, arch.width)
        self.audio_embedder = nn.Linear(arch.audio_in_channels, arch.width)
        self.text_embedder = nn.Linear(arch.text_in_channels, arch.width)
        self.rope = Rope(arch.head_dim // 8)

    def forward(self, tokens: PackedSequence) -> tuple[torch.Tensor, Rotation]:
        embedders = self.video_embedder, self.audio_embedder, self.text_embedder
        runs = zip(tokens.modalities, tokens.features, strict=True)
        x = torch.cat([embedders[modality](features.float()) for modality, features in runs])
        # The only place where the timestep enters the model.
        x[:, :TIME_FEATURES] = time_features(tokens.times)
        return x, self.rope(tokens.coords)


def time_features(times: torch.Tensor) -> torch.Tensor:
    half = TIME_FEATURES // 2
    # Use exp and log, not a power: that rounds differently, and the large angles would magnify the error.
    rates = torch.exp(-math.log(10000) * torch.arange(half, dtype=torch.float32) / half)
    angles = (1000 * times)[:, None] * to_device(rates, times.device)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class Rope(nn.Module):
    def __init__(self, bands: int) -> None:
        super().__init__()
        self.bands = weight(bands)

    def forward(self, coords: torch.Tensor) -> Rotation:
        position, size, reference = coords.chunk(3, dim=1)
        scale = torch.where(size == 1, 1, (reference - 1) / (size - 1))
        centre = (size - 1) / 2
        centre[:, 0] = 0  # time positions count from the first frame, not from the centre
        angles = (((position - centre) * scale)[..., None] * self.bands).flatten(1)
        return angles.sin(), angles.cos()


class DenseMLP(nn.Module):
    def __init__(self, arch: TransformerConfig, weight_sets: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.pre_norm = ModalityRMSNorm(weight_sets, arch.hidden_size)
        self.up_gate_proj = ModalityLinear(weight_sets, 2 * arch.dense_size, arch.hidden_size, dtype=dtype)
        self.down_proj = ModalityLinear(weight_sets, arch.hidden_size, arch.dense_size, dtype=dtype)

    def forward(self, x: torch.Tensor, tokens: PackedSequence) -> torch.Tensor:
        return self.down_proj(
            interleaved_swiglu(self.up_gate_proj(self.pre_norm(x, tokens).to(x.dtype), tokens)), tokens
        )


class TransformerLayer(nn.Module):
    """Attention and an MLP, each in a hyper-connection (mHC): a learned mix of several residual streams."""

    def __init__(
        self, arch: TransformerConfig, index: int, own_heads: int, dtype: torch.dtype, backend: str
    ) -> None:
        super().__init__()
        weight_sets, n = arch.weight_sets(index), arch.streams
        self.mhc_norm = NormedProjection(weight_sets, arch.width)
        for branch in ("attn", "mlp"):
            self.register_parameter(f"mhc_phi_fused_{branch}", weight(arch.width, 2 * n + n * n))
            for role, shape in {"pre": (n,), "post": (n,), "res": (n, n)}.items():
                self.register_parameter(f"mhc_alpha_{role}_{branch}", weight(1))
                self.register_parameter(f"mhc_bias_{role}_{branch}", weight(*shape))
        self.attention = SelfAttention(arch, weight_sets, dtype, backend)
        self.mlp = (
            MoE(arch, own_heads, dtype) if index in arch.moe_layers else DenseMLP(arch, weight_sets, dtype)
        )

    def forward(self, streams: torch.Tensor, tokens: PackedSequence, rotation: Rotation) -> torch.Tensor:
        """`streams` is [tokens, streams, width]."""
        streams = self._hyper_connection(
            "attn", streams, tokens, lambda x: self.attention(x, tokens, rotation)
        )
        return self._hyper_connection("mlp", streams, tokens, lambda x: self.mlp(x, tokens))

    def _hyper_connection(
        self,
        name: str,
        streams: torch.Tensor,
        tokens: PackedSequence,
        branch: Callable[[torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        _, n, width = streams.shape
        logits = self.mhc_norm(streams.flatten(1), getattr(self, f"mhc_phi_fused_{name}"), tokens)
        parts = (logits / math.sqrt(n * width)).split([n, n, n * n], dim=1)
        pre, post, res = (
            getattr(self, f"mhc_alpha_{role}_{name}") * part
            + getattr(self, f"mhc_bias_{role}_{name}").flatten()
            for role, part in zip(("pre", "post", "res"), parts, strict=True)
        )
        y = branch((pre.sigmoid().to(streams.dtype)[:, None] @ streams)[:, 0])
        mixed = _sinkhorn(res.unflatten(1, (n, n))).to(streams.dtype) @ streams
        return mixed.addcmul_((2 * post.sigmoid()).to(streams.dtype)[..., None], y[:, None])


def _sinkhorn(logits: torch.Tensor) -> torch.Tensor:
    """Normalises logits [tokens, n, n] into matrices whose rows and columns each sum to about 1."""
    m = logits.permute(1, 2, 0).contiguous()  # tokens last, so that the sums run over long vectors
    m = (m - m.amax((0, 1))).exp_()
    for _ in range(SINKHORN_ROUNDS):
        m /= m.sum(0, keepdim=True) + 1e-12
        m /= m.sum(1, keepdim=True) + 1e-12
    return m.permute(2, 0, 1).contiguous()


class OutputHead(nn.Module):
    def __init__(self, arch: TransformerConfig) -> None:
        super().__init__()
        self._channels = max(arch.video_in_channels, arch.audio_in_channels)
        self.final_norm_video, self.final_norm_audio = (
            ModalityRMSNorm(1, arch.width),
            ModalityRMSNorm(1, arch.width),
        )
        self.final_linear_video = ModalityLinear(1, arch.video_in_channels, arch.width)
        self.final_linear_audio = ModalityLinear(1, arch.audio_in_channels, arch.width)

    def forward(self, x: torch.Tensor, tokens: PackedSequence) -> torch.Tensor:
        """Video and audio rows are padded to the same width, so that one collective can gather them."""
        rows = []
        for modality, run in tokens.runs(x):
            if modality == VIDEO:
                out = self.final_linear_video(self.final_norm_video(run, tokens), tokens)
            elif modality == AUDIO:
                out = self.final_linear_audio(self.final_norm_audio(run, tokens), tokens)
            else:
                out = run.new_zeros(len(run), 1, dtype=torch.float32)
            rows.append(pad(out, (0, self._channels - out.shape[1])))
        return torch.cat(rows)
