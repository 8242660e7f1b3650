"""Counts MAGI-2's forward pass, from its config. Video, sound and text are one sequence."""

import math

from models.cost.work import Branch, Experts
from models.families.magi2.config import SPATIAL_COMPRESSION, Magi2Config
from models.spec import Spec

# The weight matrices that a token passes. Each of the experts' heads adds three.
_DENSE_MATRICES, _MOE_MATRICES = 7, 12


def magi2(config: Magi2Config, spec: Spec) -> Branch:
    arch, width = config.arch, config.arch.hidden_size
    cells = math.prod(side // SPATIAL_COMPRESSION for side in (spec.width, spec.height))
    tokens = config.video_latents * cells + config.audio_latents + config.text_length
    moe, dense = len(arch.moe_layers), arch.num_layers - len(arch.moe_layers)
    # Each of these is the number of weights that one token meets.
    attention = arch.num_layers * width * (4 * width + arch.heads)
    feed_forward = 3 * width * (dense * arch.dense_size + moe * (arch.shared_size + arch.modality_size))
    mixing = 2 * arch.num_layers * arch.width * (3 * arch.streams + arch.streams**2)
    around_experts = 2 * moe * width**2
    routed, routers = 3 * moe * width * arch.top_k * arch.expert_size, moe * width * arch.experts
    return Branch(
        linear_flops=2 * tokens * (attention + feed_forward),
        attention_flops=4 * arch.num_layers * tokens**2 * width,
        layers=dense * _DENSE_MATRICES + moe * (_MOE_MATRICES + 3 * arch.moe_heads),
        output_values=tokens * max(arch.video_in_channels, arch.audio_in_channels),
        tokens=tokens,
        width=width,
        heads=arch.heads,
        attentions=arch.num_layers,
        summed_rows=2 * arch.num_layers * tokens,
        sums=2 * arch.num_layers,
        token_flops=2 * tokens * (mixing + around_experts),
        experts=Experts(arch.moe_heads, moe, 2 * tokens * routed, 2 * tokens * routers),
        float32_output=True,
    )
