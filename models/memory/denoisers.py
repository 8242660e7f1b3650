"""Estimates a denoiser's activations: the tensors that are alive at the peak of one block.

Each function below is the rule for one architecture. Its `text` argument is the prompt's token count.
"""

import math
from dataclasses import dataclass, replace

from models.memory.components import Component
from models.memory.inputs import EditedPictures, conditions_of, references_of
from models.spec import Spec
from models.spec.card import Card

FLOAT32 = 4
# A copy of the value in models/sampling/guidance.py, which imports torch.
MAX_TOKENS_TO_BATCH_BRANCHES = 8192
# Float32 tensors of the latents' size: the latents, and a multistep solver's history and temporaries.
_SOLVER_COPIES = 6
# With a picture to redraw: its latents, its noise and its mask, and the temporaries of blending them.
_REDRAWING_COPIES = 6
_HOLD_FRAMES = ("i2v", "flf2v", "keyframes", "extend")  # the tasks that are given some of the clip's frames


@dataclass(frozen=True)
class DenoiserActivations:
    """A denoiser's activations, as coefficients in bytes. A row is one CFG branch of one batch item."""

    card: Card
    # The degrees of CFG parallelism and sequence parallelism.
    cfg: int
    sequence: int
    stride: tuple[int, int]  # the frames, and the pixels along each side, that one token covers
    channels: int  # latent values per token
    per_token: int = 0
    per_token_i2v: int = 0  # extra per token, if image conditioning gives each token its own timestep
    per_token_lora: int = 0  # extra per token, for a LoRA's output next to the base layer's
    per_token_before_split: int = (
        0  # per token of the whole sequence, allocated before sequence parallelism splits it
    )
    # Text tokens that pass through the blocks with the image tokens (joint attention).
    joint_tokens: int = 0
    per_row: int = 0
    text: int = 0  # per row: the prompt embeddings, and their keys and values if those are cached
    fixed: int = 0
    max_tokens_to_batch_cfg: float = 0  # above this many tokens, the CFG branches run one after the other
    extra_branches: int = 0
    # Pictures to edit, if their tokens pass through the blocks too. The solver never sees them.
    edited: EditedPictures | None = None
    text_per_picture: int = 0  # the text tokens that each of them adds
    appends_keyframes: bool = False  # each picture for a later frame is one more latent frame
    mask_channels: int = 0  # values per token that an inpainting model reads beside the latents
    # For VACE's control blocks: bytes per token, values per token that they read, and their part of `text`.
    per_token_control: int = 0
    control_channels: int = 0
    control_text: int = 0
    guided_rows: int = 2  # InstructPix2Pix has a third branch, without the picture
    second_stage_lora: bool = False

    def __call__(self, spec: Spec, batch: int, tiled: bool) -> int:
        tokens = self.tokens(spec)
        rows = batch * (self.branches_on_rank(spec) if batch * tokens <= self.max_tokens_to_batch_cfg else 1)
        each = self.per_token + (self.per_token_i2v if spec.task in _HOLD_FRAMES else 0)
        each += self.per_token_lora if spec.lora or (spec.two_stage and self.second_stage_lora) else 0
        each += self.per_token_control if self._controlled(spec) else 0
        attended = tokens + self.joint_tokens + self.picture_tokens(spec)
        row = math.ceil(attended / self.sequence) * each + self.per_row
        row += tokens * self.per_token_before_split if self.sequence > 1 else 0
        return self.state(spec, batch, tiled) + rows * row + self.fixed

    def state(self, spec: Spec, batch: int, tiled: bool) -> int:
        """The bytes that stay allocated between denoising steps."""
        branches = (2 if self.card.guided(spec) else 1) + self.extra_branches
        # `acceleration` caches the last two predictions of every branch.
        copies = _SOLVER_COPIES + (0 if spec.acceleration == "exact" else 2 * branches)
        copies += _REDRAWING_COPIES if spec.task in ("i2i", "inpaint") else 0
        values, text = copies * self.channels, self.text
        values += 2 * self.mask_channels if spec.task == "inpaint" else 0
        if self._controlled(spec):
            values, text = values + self.control_channels, text + self.control_text
        return batch * (self.tokens(spec) * values * FLOAT32 + self.branches_on_rank(spec) * text)

    def tokens(self, spec: Spec) -> int:
        """The tokens that are denoised."""
        time, space = self.stride
        frames = math.ceil((spec.num_frames - 1) / time) + 1
        if self.appends_keyframes:
            frames += sum(each.frame > 0 for each in conditions_of(spec))
        if self._controlled(spec):
            frames += len(references_of(spec))
        return frames * math.ceil(spec.width / space) * math.ceil(spec.height / space)

    def branches_on_rank(self, spec: Spec) -> int:
        return self.guided_rows if self.card.guided(spec) and self.cfg == 1 else 1

    def _controlled(self, spec: Spec) -> bool:
        return self.control_channels > 0 and spec.task not in ("t2v", "v2v")

    def picture_tokens(self, spec: Spec) -> int:
        sizes, space = self.edited.sizes(spec) if self.edited else [], self.stride[1]
        return sum((width // space) * (height // space) + self.text_per_picture for width, height in sizes)


def transformer(base: DenoiserActivations, model: Component, itemsize: int, text: int) -> DenoiserActivations:
    """The general rule: a transformer with joint text-image attention, and CFG branches in one batch."""
    width, inner = model.widths()
    values = max(6 * width + 2 * inner, _attention(width, itemsize, base.sequence) // itemsize)
    if model.config.get("zero_cond_t"):  # pictures have their own timestep, so each token has its modulation
        values += 3 * width
    return replace(
        base,
        per_token=values * itemsize,
        per_token_lora=inner * itemsize,
        joint_tokens=text,
        text=text * width * itemsize,
        max_tokens_to_batch_cfg=math.inf,
    )


def wan(base: DenoiserActivations, model: Component, itemsize: int, text: int) -> DenoiserActivations:
    width, inner = model.widths()
    feed_forward = (4 * width + 2 * inner) * itemsize
    residual = width * (5 * itemsize + 3 * FLOAT32)  # the gated sum is taken in float32
    keys = text + ((model.config.get("pos_embed_seq_len") or 257) if model.config.get("image_dim") else 0)
    same_channels = model.config["in_channels"] == model.config.get("out_channels")
    control_blocks = len(model.config.get("vace_layers") or ())
    control_channels = model.config.get("vace_in_channels", 96) * math.prod(model.config["patch_size"])
    return replace(
        base,
        per_token=max(feed_forward, residual),
        # If the input image is the first latent frame, each token has its own time embedding and six
        # modulation vectors, which also have float32 copies.
        per_token_i2v=width * (7 * itemsize + 6 * FLOAT32) if same_channels and not control_blocks else 0,
        per_token_lora=inner * itemsize,
        per_token_before_split=width * itemsize,
        text=(2 * model.depth() * keys * width + text * model.config["text_dim"]) * itemsize,
        # Every control block's output waits for its main block, beside the control's own hidden states.
        per_token_control=(control_blocks + 3) * width * itemsize,
        control_channels=control_channels if control_blocks else 0,
        control_text=2 * control_blocks * keys * width * itemsize,
        max_tokens_to_batch_cfg=MAX_TOKENS_TO_BATCH_BRANCHES,
    )


def ltx(base: DenoiserActivations, model: Component, itemsize: int, text: int) -> DenoiserActivations:
    width, inner = model.widths()
    rotary = 2 * width * FLOAT32  # a cosine and a sine for every channel
    return replace(
        base,
        per_token=rotary
        + max((4 * width + 2 * inner) * itemsize, _attention(width, itemsize, base.sequence)),
        # The time embedding, its six modulation vectors, and the block's own six.
        per_token_i2v=13 * width * itemsize,
        per_token_lora=inner * itemsize,
        appends_keyframes=True,
        per_row=3 * text * width * itemsize,
        text=text * width * itemsize,
        max_tokens_to_batch_cfg=MAX_TOKENS_TO_BATCH_BRANCHES,
    )


def ltx2(base: DenoiserActivations, model: Component, itemsize: int, text: int) -> DenoiserActivations:
    width, _ = model.widths()
    video = ltx(base, model, itemsize, text)
    modulations = 9 if model.config.get("cross_attn_mod") else 6
    return replace(
        video,
        # The outputs of audio-to-video and video-to-audio attention.
        per_token=video.per_token + 2 * width * itemsize,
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
        # The positional embedding has a row per token. The model also keeps the one for its training size.
        table = width * (FLOAT32 + itemsize)
        frames = (config["sample_frames"] - 1) // base.stride[0] + 1
        stored = frames * config["sample_width"] * config["sample_height"] // config["patch_size"] ** 2
    return replace(
        joint,
        per_token=(5 * width + 2 * inner) * itemsize + table,
        fixed=base.fixed + stored * width * FLOAT32,
        per_token_before_split=width * itemsize,
        max_tokens_to_batch_cfg=MAX_TOKENS_TO_BATCH_BRANCHES,
    )


def flux(base: DenoiserActivations, model: Component, itemsize: int, text: int) -> DenoiserActivations:
    """The peak is in a single-stream block, which keeps its MLP's hidden tensor during attention."""
    width, inner = model.widths()
    fused = model.class_name.startswith("Flux2")  # one layer makes q, k, v and both halves of the MLP
    hidden = max(outputs for outputs, _ in model.linear_layers()) if fused else inner
    per_token = _attention(width, itemsize, base.sequence) + hidden * itemsize
    taken = model.config.get("in_channels", 0)
    return replace(
        transformer(base, model, itemsize, text),
        per_token=per_token,
        mask_channels=max(0, taken - base.channels),
        max_tokens_to_batch_cfg=0,
    )


def unet(base: DenoiserActivations, model: Component, itemsize: int, text: int) -> DenoiserActivations:
    """Here a token is one latent pixel. The peak is in the last up block, at full resolution."""
    first, second = (*model.config["block_out_channels"], 0)[:2]
    skips = model.config.get("layers_per_block", 2)
    skips = (skips[0] if isinstance(skips, list) else skips) + 1
    # The skip connections and the block's input, then a resnet's concatenated input, its norm and its
    # activation.
    resnet = skips * first + second + 3 * (first + second) + first
    # GEGLU makes two halves of four times the width, activates one, and multiplies them.
    attends = any(name.startswith("down_blocks.0.attentions") for name in model.tensors)
    attention = (skips + 5 + 16) * first + second if attends else 0
    return replace(
        base,
        per_token=max(resnet, attention) * itemsize,
        per_token_lora=8 * first * itemsize if attends else 0,
        max_tokens_to_batch_cfg=math.inf,
    )


def _attention(width: int, itemsize: int, sequence: int) -> int:
    """Bytes per token in attention.

    That is the block's input and its norm, q, k and v, and the larger of two temporaries: RoPE on one of them
    in float32, or the all-to-all of sequence parallelism.
    """
    return width * (7 * itemsize + max(3 * FLOAT32, 7 * itemsize if sequence > 1 else 0))
