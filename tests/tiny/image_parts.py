"""Small components that several image pipelines share."""

from diffusers import AutoencoderKL
from transformers import (
    AutoTokenizer,
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    T5Config,
    T5EncoderModel,
)

from models import demo

WORDS = 39
CLIP_LENGTH = 20


def tokenizer(length=512, **settings):
    return AutoTokenizer.from_pretrained(demo.FOLDER / "tokenizer", model_max_length=length, **settings)


def clip(projected=False, length=CLIP_LENGTH, **settings):
    config = CLIPTextConfig(
        vocab_size=WORDS,
        hidden_size=16,
        intermediate_size=16,
        projection_dim=12,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=length,
        bos_token_id=0,
        pad_token_id=0,
        eos_token_id=1,
        **settings,
    )
    return (CLIPTextModelWithProjection if projected else CLIPTextModel)(config)


def t5():
    return T5EncoderModel(T5Config(vocab_size=WORDS, d_model=32, d_kv=8, d_ff=16, num_layers=1, num_heads=1))


def vae(cls=AutoencoderKL, **settings):
    """Two pixels to a latent cell."""
    return cls(
        block_out_channels=(4, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=2,
        sample_size=16,
        **{"latent_channels": 4} | settings,
    )
