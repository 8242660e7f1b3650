"""A tiny MAGI-2 in the released layout, made from the reference data's weights."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from models.families.magi2 import config as files

GOLDEN = Path(__file__).parents[1] / "models" / "families" / "magi2" / "golden"
# 1.04 s is 13 frames and 26 audio latents, which last equally long.
SMALL = {"resolutions": {"540p": [96, 64], "272p": [64, 32]}, "seconds": 1.04, "steps": 2, "text_length": 96}


def save_magi2(folder, **overrides):
    save_from_golden(GOLDEN, folder, **SMALL | overrides)
    arch = json.loads((folder / files.OVERRIDES).read_text())["arch_config"]
    _save_text_encoder(folder / files.TEXT_ENCODER, arch["text_in_channels"])
    return folder


def save_from_golden(golden, folder, **overrides):
    """All but the text encoder, which the reference data does not cover."""
    for name in files.FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    config = json.loads((golden / "transformer_config.json").read_text())
    (folder / files.OVERRIDES).write_text(json.dumps({"arch_config": config["arch_config"]} | overrides))
    save_shards(load_file(golden / "transformer.safetensors"), folder)
    torch.save(load_file(golden / "image_vae.safetensors"), folder / files.IMAGE_VAE)
    torch.save({"ema_state_dict": load_file(golden / "turbo_vae.safetensors")}, folder / files.VIDEO_WEIGHTS)
    shutil.copyfile(golden / "turbo_vae_config.json", folder / files.VIDEO_CONFIG)
    shutil.copyfile(golden / "audio_vae_config.json", folder / files.AUDIO_CONFIG)
    shutil.copyfile(golden / "audio_vae.safetensors", folder / files.AUDIO_WEIGHTS)
    return folder


def save_shards(tensors, folder, count=3):
    shards = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(tensors)}
    (folder / "preview").mkdir(exist_ok=True)
    for shard in set(shards.values()):
        save_file({n: t for n, t in tensors.items() if shards[n] == shard}, folder / "preview" / shard)
    (folder / files.SHARD_INDEX).write_text(json.dumps({"weight_map": shards}))


def _save_text_encoder(folder, width):
    """Multimodal, like the released one. Its tokens are bytes, but for a word of two ideographs."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen3_5Config, Qwen3_5ForConditionalGeneration

    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    word = to_bytes.pre_tokenize_str("中文")[0][0]
    merges = [(word[:i], word[i]) for i in range(1, len(word))]
    pieces = [*sorted(to_bytes.alphabet()), *map("".join, merges), "<|endoftext|>"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = to_bytes
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    text = {
        "vocab_size": len(pieces),
        "hidden_size": width,
        "intermediate_size": 32,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "initializer_range": 0.3,
    }
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": width,
    }
    torch.manual_seed(0)
    config = Qwen3_5Config(text_config=text, vision_config=vision | {"num_position_embeddings": 16})
    Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
