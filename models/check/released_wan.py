"""The config files of Wan2.1-T2V-1.3B, so that a first check needs no network."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from models.loading.checkpoint import INDEX

HUB_ID = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"


def offline_source(source: str, scratch: Path) -> str:
    """If `source` is this model, writes its config files under `scratch` and returns that folder.

    Any other source is returned unchanged.
    """
    if source.lower() != HUB_ID.lower():
        return source
    folder = scratch / HUB_ID
    write_configs(config_files(), folder)
    return str(folder)


def write_configs(files: Mapping[str, Mapping[str, Any]], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2))


def config_files() -> dict[str, dict[str, Any]]:
    """Each file's content, by its path in the checkpoint."""
    from diffusers import AutoencoderKLWan

    # The defaults of diffusers' class are this VAE's latent statistics.
    vae_defaults = inspect.signature(AutoencoderKLWan.__init__).parameters
    return {
        INDEX: {
            "_class_name": "WanPipeline",
            "scheduler": ["diffusers", "UniPCMultistepScheduler"],
            "text_encoder": ["transformers", "UMT5EncoderModel"],
            "tokenizer": ["transformers", "T5TokenizerFast"],
            "transformer": ["diffusers", "WanTransformer3DModel"],
            "vae": ["diffusers", "AutoencoderKLWan"],
        },
        "scheduler/scheduler_config.json": {
            "_class_name": "UniPCMultistepScheduler",
            "flow_shift": 3.0,
            "num_train_timesteps": 1000,
            "prediction_type": "flow_prediction",
            "solver_order": 2,
            "solver_type": "bh2",
            "use_flow_sigmas": True,
        },
        "text_encoder/config.json": {
            "architectures": ["UMT5EncoderModel"],
            "d_ff": 10240,
            "d_kv": 64,
            "d_model": 4096,
            "feed_forward_proj": "gated-gelu",
            "model_type": "umt5",
            "num_heads": 64,
            "num_layers": 24,
            "relative_attention_max_distance": 128,
            "relative_attention_num_buckets": 32,
            "vocab_size": 256384,
        },
        "transformer/config.json": {
            "_class_name": "WanTransformer3DModel",
            "attention_head_dim": 128,
            "cross_attn_norm": True,
            "eps": 1e-6,
            "ffn_dim": 8960,
            "freq_dim": 256,
            "in_channels": 16,
            "num_attention_heads": 12,
            "num_layers": 30,
            "out_channels": 16,
            "patch_size": [1, 2, 2],
            "qk_norm": "rms_norm_across_heads",
            "rope_max_seq_len": 1024,
            "text_dim": 4096,
        },
        "vae/config.json": {
            "_class_name": "AutoencoderKLWan",
            "attn_scales": [],
            "base_dim": 96,
            "dim_mult": [1, 2, 4, 4],
            "latents_mean": vae_defaults["latents_mean"].default,
            "latents_std": vae_defaults["latents_std"].default,
            "num_res_blocks": 2,
            "temperal_downsample": [False, True, True],
            "z_dim": 16,
        },
    }
