"""Builds the demo's tokenizer and text encoder. The encoder keeps its random weights: it is not trained."""

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import TokenizersBackend, UMT5Config, UMT5EncoderModel

from training.clips import BACKGROUNDS, COLOURS, DIRECTIONS, SHAPES

WIDTH = 64
PADDED_LENGTH = 512  # Wan's pipelines pad every prompt to this many rows with zeros
WORDS = ["<pad>", "</s>", "<unk>", "a", "moving", "on", "background"]
WORDS += [*COLOURS, *SHAPES, *DIRECTIONS, *BACKGROUNDS]


def build_tokenizer() -> TokenizersBackend:
    ids = {word: index for index, word in enumerate(WORDS)}
    words = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    words.normalizer = normalizers.Lowercase()
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", ids["</s>"])])
    return TokenizersBackend(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        model_max_length=PADDED_LENGTH,
    )


def build_encoder() -> UMT5EncoderModel:
    config = UMT5Config(
        vocab_size=len(WORDS), d_model=WIDTH, d_kv=16, d_ff=128, num_layers=1, num_heads=4, dropout_rate=0.0
    )
    encoder = UMT5EncoderModel(config).eval().requires_grad_(False)
    # Large embeddings keep a word's output from being dominated by its context. A large output gain keeps the
    # words from being drowned out by the padding in cross-attention.
    encoder.shared.weight.normal_(std=4)
    encoder.encoder.final_layer_norm.weight.fill_(4)
    return encoder


def embed(encoder: UMT5EncoderModel, prompts: list[str], rows: int) -> torch.Tensor:
    """The first `rows` rows of the prompt embeddings that the pipeline would give the transformer."""
    tokens = build_tokenizer()(prompts, padding="max_length", max_length=rows, return_tensors="pt")
    states = encoder(tokens.input_ids, tokens.attention_mask).last_hidden_state
    return states * tokens.attention_mask[..., None]
