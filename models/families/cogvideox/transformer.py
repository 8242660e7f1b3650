"""Runs diffusers' CogVideoX transformer on the configured attention backend, with sequence parallelism."""

from typing import Any

import torch
from diffusers.models.embeddings import apply_rotary_emb, get_3d_rotary_pos_embed
from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid

from models.optimize.attention import Attention
from models.parallel import ulysses
from models.parallel.tokens import TokenSplit

Rotary = tuple[torch.Tensor, torch.Tensor]


class JointAttention:
    """Attention over text and video tokens together. Order is irrelevant, so a rank has a shard of each."""

    def __init__(self, attention: Attention) -> None:
        self._attention = attention
        self.begin(0, 0)

    def begin(self, text_tokens: int, video_tokens: int) -> None:
        self.split = TokenSplit(self._attention.axis, video_tokens)
        text = ulysses.shard_sizes(self.split.axis, text_tokens)
        self._joint = TokenSplit(self.split.axis, video_tokens)
        self._joint.sizes = [a + b for a, b in zip(text, self.split.sizes, strict=True)]

    def __call__(
        self,
        attn: Any,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        attention_mask: None = None,
        image_rotary_emb: Rotary | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        text = encoder_hidden_states.shape[1]
        x = torch.cat([encoder_hidden_states, hidden_states], dim=1)
        q, k, v = (to(x).unflatten(2, (attn.heads, -1)) for to in (attn.to_q, attn.to_k, attn.to_v))
        q, k = attn.norm_q(q), attn.norm_k(k)
        if image_rotary_emb is not None:
            for rows in (q, k):
                rows[:, text:] = apply_rotary_emb(rows[:, text:], image_rotary_emb, sequence_dim=1)
        out = self._joint.attend(q, k, v, self._attention.local)
        out = attn.to_out[0](out.flatten(2))
        return out[:, text:], out[:, :text]


class CogVideoXTransformer:
    def __init__(self, model: Any, attention: Attention) -> None:
        self._model, self.config = model, model.config
        self._joint = JointAttention(attention)
        for block in model.transformer_blocks:
            block.attn1.set_processor(self._joint)
        if attention.axis.size > 1:
            model.transformer_blocks[0].register_forward_pre_hook(self._take_shard, with_kwargs=True)
            model.proj_out.register_forward_hook(lambda _, __, out: self._joint.split.gather(out))

    def __call__(
        self, latents: torch.Tensor, text: torch.Tensor, timestep: torch.Tensor, rotary: Rotary | None
    ) -> torch.Tensor:
        frames, height, width = self.token_grid(latents)
        self._joint.begin(text.shape[1], frames * height * width)
        own = rotary and tuple(self._joint.split.take(table, dim=0) for table in rotary)
        ofs = latents.new_full((1,), 2.0) if self.config.ofs_embed_dim else None  # the reference's constant
        return self._model(latents, text, timestep, ofs=ofs, image_rotary_emb=own, return_dict=False)[0]

    def token_grid(self, latents: torch.Tensor) -> tuple[int, int, int]:
        _, frames, _, height, width = latents.shape
        patch = self.config.patch_size
        return frames // (self.config.patch_size_t or 1), height // patch, width // patch

    def rotary(self, latents: torch.Tensor) -> Rotary | None:
        """The rotary embeddings. 1.0 scales positions to its training size, and 1.5 uses them unscaled."""
        config = self.config
        if not config.use_rotary_positional_embeddings:
            return None
        frames, *size = self.token_grid(latents)
        height, width = config.sample_height // config.patch_size, config.sample_width // config.patch_size
        return get_3d_rotary_pos_embed(
            config.attention_head_dim,
            get_resize_crop_region_for_grid(size, width, height),
            size,
            frames,
            grid_type="slice" if config.patch_size_t else "linspace",
            max_size=(height, width),
            device=latents.device,
        )

    def _take_shard(self, _block: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        names = "hidden_states", "encoder_hidden_states"
        return args, kwargs | {name: self._joint.split.take(kwargs[name]) for name in names}
