"""MAGI-2's multi-head mixture of experts (MoE). Each head routes its slice of a token to its own experts."""

import torch
from torch import nn
from torch.nn.functional import grouped_mm, pad

from models.families.magi2.arch import MODALITIES, TransformerConfig
from models.families.magi2.layers import ModalityLinear, ModalityRMSNorm, interleaved_swiglu, swiglu, weight
from models.families.magi2.sequence import PackedSequence
from models.parallel import ulysses

# Hidden activations processed at a time: a few GiB on a GPU, and what fits in the cache on a CPU.
BLOCK = {"cuda": 2**28, "cpu": 2**20}


class Router(nn.Module):
    def __init__(self, arch: TransformerConfig, heads: int) -> None:
        super().__init__()
        self._top_k, self._scale = arch.top_k, arch.route_scale
        # Used only in training; inference uses its moving average.
        self.expert_bias = weight(heads * arch.experts)
        self.expert_bias_ema = weight(heads * arch.experts)

    def forward(self, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From scores [heads, tokens, experts] to expert indices and weights, [heads, tokens, top k]."""
        bias = self.expert_bias_ema.view(len(scores), 1, scores.shape[2])
        chosen = (scores + bias).topk(self._top_k).indices
        kept = scores.gather(2, chosen)
        return chosen, self._scale * kept / kept.sum(2, keepdim=True).clamp(min=1e-12)


class Experts(nn.Module):
    """The routers and experts of the MoE heads that this rank holds."""

    def __init__(self, arch: TransformerConfig, heads: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.heads, self._experts = heads, arch.experts
        rows, width = heads * arch.experts, arch.hidden_size // arch.moe_heads
        self.gate = weight(rows, width)
        self.router = Router(arch, heads)
        self.W_gate = weight(rows, width, arch.expert_size, dtype=dtype)
        self.W_up = weight(rows, width, arch.expert_size, dtype=dtype)
        self.W_down = weight(rows, arch.expert_size, width, dtype=dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`x` is [tokens, heads, width]. Heads beyond this rank's own are padding, and return zeros."""
        gate = self.gate.unflatten(0, (self.heads, self._experts))
        chosen, weights = self.router((x[:, : self.heads].transpose(0, 1).float() @ gate.mT).sigmoid_())
        out = torch.zeros_like(x)
        for head in range(self.heads):  # CUDA's grouped matmul takes fewer than 1024 groups
            outputs = self._run_experts(head, x[:, head], chosen[head])
            out[:, head] = (outputs * weights[head, :, :, None]).sum(1)
        return out

    def _run_experts(self, head: int, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """The output of each token's chosen experts, [tokens, top k, width].

        No tensor shape depends on the routing, so the host never synchronises with the device. There is no
        scatter-add, so the result is deterministic.
        """
        own = slice(head * self._experts, (head + 1) * self._experts)
        gate, up, down = (_aligned(matrices[own]) for matrices in (self.W_gate, self.W_up, self.W_down))
        experts, order = chosen.flatten().sort(stable=True)
        every = torch.arange(self._experts, device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        outputs = x.new_empty(len(order), x.shape[1])
        block = max(1, BLOCK[x.device.type] // gate.shape[2])
        for start in range(0, len(order), block):
            slots = order[start : start + block]
            offsets = (ends - start).clamp_(0, len(slots))
            rows = _aligned(x.index_select(0, slots // chosen.shape[1]))
            hidden = swiglu(grouped_mm(rows, gate, offs=offsets), grouped_mm(rows, up, offs=offsets))
            outputs.index_copy_(0, slots, grouped_mm(_aligned(hidden), down, offs=offsets))
        return outputs.unflatten(0, chosen.shape)


class MoE(nn.Module):
    def __init__(self, arch: TransformerConfig, own_heads: int, dtype: torch.dtype) -> None:
        super().__init__()
        width = arch.hidden_size
        self._heads = arch.moe_heads, width // arch.moe_heads
        self.pre_norm = ModalityRMSNorm(MODALITIES, width)
        self.split_linear = ModalityLinear(1, width, width, dtype=dtype)
        self.moe_mlp = Experts(arch, own_heads, dtype)
        self.merge_linear = ModalityLinear(1, width, width, dtype=dtype)
        self.shared_expert_fc1 = ModalityLinear(1, 2 * arch.shared_size, width, dtype=dtype)
        self.shared_expert_fc2 = ModalityLinear(1, width, arch.shared_size, dtype=dtype)
        size = arch.modality_size
        self.modality_specific_shared_expert_fc1 = ModalityLinear(MODALITIES, 2 * size, width, dtype=dtype)
        self.modality_specific_shared_expert_fc2 = ModalityLinear(MODALITIES, width, size, dtype=dtype)

    def forward(self, x: torch.Tensor, tokens: PackedSequence) -> torch.Tensor:
        x = self.pre_norm(x, tokens).to(x.dtype)
        routed = self._route(self.split_linear(x, tokens).unflatten(1, self._heads), tokens)
        out = self.merge_linear(routed.flatten(1), tokens)
        out += self.shared_expert_fc2(interleaved_swiglu(self.shared_expert_fc1(x, tokens)), tokens)
        hidden = interleaved_swiglu(self.modality_specific_shared_expert_fc1(x, tokens))
        return out.add_(self.modality_specific_shared_expert_fc2(hidden, tokens))

    def _route(self, x: torch.Tensor, tokens: PackedSequence) -> torch.Tensor:
        """Experts are sharded across ranks by head, so this uses the same all-to-all as Ulysses attention."""
        axis, heads = tokens.axis, x.shape[1]
        if axis.size == 1:
            return self.moe_mlp(x)
        own = ulysses.to_heads(axis, pad(x, (0, 0, 0, -heads % axis.size))[None], tokens.sizes)[0]
        return ulysses.to_tokens(axis, self.moe_mlp(own)[None], tokens.sizes)[0, :, :heads]


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """Pads the row stride to a multiple of 16 bytes, as `grouped_mm` needs. Released sizes need none."""
    extra = -x.shape[-1] % (16 // x.element_size())
    return pad(x, (0, extra))[..., :-extra] if extra else x
