"""The activations of denoisers: the tensors that are alive at the worst moment of a block."""

import math
from dataclasses import dataclass, replace

from models.memory.components import Component
from models.spec import Spec
from models.spec.card import Card

FLOAT32 = 4
# As in models/sampling/guidance.py, which needs torch.
MAX_TOKENS_TO_BATCH_BRANCHES = 8192
# The latents, a multistep solver's history and its temporaries, in float32.
_SOLVER_COPIES = 6


@dataclass(frozen=True)
class DenoiserActivations:
    """Sizes are in bytes. A row is one guidance branch of one item."""

    card: Card
    cfg: int
    sequence: int
    stride: tuple[int, int]  # the frames, and the pixels along a side, that a token covers
    channels: int  # of a token's latents
    per_token: int = 0
    per_token_i2v: int = 0  # more for each token, where a picture gives each its own timestep
    per_token_lora: int = 0  # more for each token, for an adapter's output beside the layer's
    unsplit: int = 0  # for each token of the whole sequence, made before ranks take their shares
    joint_tokens: int = 0  # of the text, where it passes through the blocks with the picture
    per_row: int = 0
    text: int = 0  # a row's embeddings, and its keys and values where those are cached
    fixed: int = 0
    batches_up_to: float = 0  # tokens; above this the branches run one after the other
    extra_branches: int = 0

    def __call__(self, spec: Spec, batch: int, tiled: bool) -> int:
        tokens = self.tokens(spec)
        rows = batch * (self.own_branches(spec) if batch * tokens <= self.batches_up_to else 1)
        each = self.per_token + (self.per_token_i2v if spec.task == "i2v" else 0)
        each += self.per_token_lora if spec.lora else 0
        row = math.ceil((tokens + self.joint_tokens) / self.sequence) * each + self.per_row
        row += tokens * self.unsplit if self.sequence > 1 else 0
        return self.state(spec, batch, tiled) + rows * row + self.fixed

    def state(self, spec: Spec, batch: int, tiled: bool) -> int:
        branches = (2 if self.card.guided(spec) else 1) + self.extra_branches
        # `acceleration` keeps the last two predictions of every branch.
        copies = _SOLVER_COPIES + (0 if spec.acceleration == "exact" else 2 * branches)
        latents = self.tokens(spec) * self.channels * FLOAT32
        return batch * (copies * latents + self.own_branches(spec) * self.text)

    def tokens(self, spec: Spec) -> int:
        time, space = self.stride
        frames = math.ceil((spec.num_frames - 1) / time) + 1
        return frames * math.ceil(spec.width / space) * math.ceil(spec.height / space)

    def own_branches(self, spec: Spec) -> int:
        return 2 if self.card.guided(spec) and self.cfg == 1 else 1


def transformer(base: DenoiserActivations, model: Component, itemsize: int, text: int) -> DenoiserActivations:
    """Any transformer, if text and picture attend together and guidance runs as one batch."""
    width, inner = model.widths()
    return replace(
        base,
        per_token=max(6 * width + 2 * inner, _attention(width, itemsize, base.sequence) // itemsize)
        * itemsize,
        per_token_lora=inner * itemsize,
        joint_tokens=text,
        text=text * width * itemsize,
        batches_up_to=math.inf,
    )


def wan(base: DenoiserActivations, model: Component, itemsize: int, text: int) -> DenoiserActivations:
    width, inner = model.widths()
    feed_forward = (4 * width + 2 * inner) * itemsize
    residual = width * (5 * itemsize + 3 * FLOAT32)  # the gated sum is taken in float32
    keys = text + (257 if model.config.get("image_dim") else 0)
    same_channels = model.config["in_channels"] == model.config.get("out_channels")
    return replace(
        base,
        per_token=max(feed_forward, residual),
        # A picture that is the first frame: the time embedding and six modulations, those also in float32.
        per_token_i2v=width * (7 * itemsize + 6 * FLOAT32) if same_channels else 0,
        per_token_lora=inner * itemsize,
        unsplit=width * itemsize,
        text=(2 * model.depth() * keys * width + text * model.config["text_dim"]) * itemsize,
        batches_up_to=MAX_TOKENS_TO_BATCH_BRANCHES,
    )


def ltx(base: DenoiserActivations, model: Component, itemsize: int, text: int) -> DenoiserActivations:
    width, inner = model.widths()
    rotary = 2 * width * FLOAT32  # a cosine and a sine for every channel
    return replace(
        base,
        per_token=rotary
        + max((4 * width + 2 * inner) * itemsize, _attention(width, itemsize, base.sequence)),
        per_token_i2v=13 * width * itemsize,  # the time embedding, six modulations, and the block's own six
        per_token_lora=inner * itemsize,
        per_row=3 * text * width * itemsize,
        text=text * width * itemsize,
        batches_up_to=MAX_TOKENS_TO_BATCH_BRANCHES,
    )


def ltx2(base: DenoiserActivations, model: Component, itemsize: int, text: int) -> DenoiserActivations:
    width, _ = model.widths()
    video = ltx(base, model, itemsize, text)
    modulations = 9 if model.config.get("cross_attn_mod") else 6
    return replace(
        video,
        per_token=video.per_token + 2 * width * itemsize,  # what attention to and from the sound leaves
        per_token_i2v=(1 + 2 * modulations) * width * itemsize,
        per_row=6 * text * width * itemsize,
        text=2 * video.text,
        extra_branches=2,
    )


def cogvideox(base: DenoiserActivations, model: Component, itemsize: int, text: int) -> DenoiserActivations:
    width, inner = model.widths()
    joint = transformer(base, model, itemsize, text)
    config, table, stored = model.config, 0, 0
    if config.get("use_learned_positional_embeddings") or not config.get("use_rotary_positional_embeddings"):
        # A table of positions has a row for every token. That for the training size stays in the model.
        table = width * (FLOAT32 + itemsize)
        frames = (config["sample_frames"] - 1) // base.stride[0] + 1
        stored = frames * config["sample_width"] * config["sample_height"] // config["patch_size"] ** 2
    return replace(
        joint,
        per_token=(5 * width + 2 * inner) * itemsize + table,
        fixed=base.fixed + stored * width * FLOAT32,
        unsplit=width * itemsize,
        batches_up_to=MAX_TOKENS_TO_BATCH_BRANCHES,
    )


def flux(base: DenoiserActivations, model: Component, itemsize: int, text: int) -> DenoiserActivations:
    """A single-stream block holds its MLP's hidden tensor throughout its attention."""
    width, inner = model.widths()
    fused = model.class_name.startswith("Flux2")  # one layer makes q, k, v and both halves of the MLP
    hidden = max(outputs for outputs, _ in model.linear_layers()) if fused else inner
    per_token = _attention(width, itemsize, base.sequence) + hidden * itemsize
    return replace(transformer(base, model, itemsize, text), per_token=per_token, batches_up_to=0)


def unet(base: DenoiserActivations, model: Component, itemsize: int, text: int) -> DenoiserActivations:
    """A token is a latent cell. The worst moment is at full size, in the last up block."""
    first, second = (*model.config["block_out_channels"], 0)[:2]
    skips = model.config.get("layers_per_block", 2)
    skips = (skips[0] if isinstance(skips, list) else skips) + 1
    # The skip connections and the block's input, then a resnet's joined input, normalised and activated.
    resnet = skips * first + second + 3 * (first + second) + first
    # GEGLU makes two halves of four times the width, activates one, and multiplies them.
    attends = any(name.startswith("down_blocks.0.attentions") for name in model.tensors)
    attention = (skips + 5 + 16) * first + second if attends else 0
    return replace(
        base,
        per_token=max(resnet, attention) * itemsize,
        per_token_lora=8 * first * itemsize if attends else 0,
        batches_up_to=math.inf,
    )


def _attention(width: int, itemsize: int, sequence: int) -> int:
    """The block's input and its norm, q, k and v, and rotating one of them in float32 or exchanging all."""
    return width * (7 * itemsize + max(3 * FLOAT32, 7 * itemsize if sequence > 1 else 0))
