"""Wan checkpoints with random weights, which take as long to run as trained ones."""

from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from transformers import AutoTokenizer, UMT5Config, UMT5EncoderModel

from models import demo

PROMPT = "a small red circle that is slowly moving to the left of a big blue square on the background"
NEGATIVE = "a gray triangle"
# Three stages of similar cost on a CPU, like a few-step model on a GPU.
SLIM_REQUEST: dict[str, Any] = {
    "prompt": PROMPT,
    "negative_prompt": NEGATIVE,
    "width": 128,
    "height": 128,
    "num_frames": 17,
    "steps": 4,
    "guidance_scale": 5.0,
}


def save_wan(folder: Path, *, layers: int, vae_dim: int, shrink: int = 1, dtype: Any = torch.float32) -> Path:
    """Wan2.1-1.3B's widths divided by `shrink`, with one layer of UMT5-XXL and the demo's vocabulary."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(demo.FOLDER / "tokenizer")
    text = UMT5Config(
        vocab_size=len(tokenizer),
        d_model=4096 // shrink,
        d_ff=10240 // shrink,
        num_heads=64 // shrink,
        num_layers=1,
    )
    transformer = WanTransformer3DModel(
        num_attention_heads=max(2, 12 // shrink),
        ffn_dim=8960 // shrink,
        text_dim=text.d_model,
        num_layers=layers,
    )
    WanPipeline(
        tokenizer=tokenizer,
        text_encoder=UMT5EncoderModel(text).to(dtype),
        transformer=torch.nn.Module.to(transformer, dtype),
        vae=AutoencoderKLWan(base_dim=vae_dim),
        scheduler=UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    ).save_pretrained(folder)
    return folder


def save_wan_slim(folder: Path) -> Path:
    return save_wan(folder / "wan-slim", layers=2, vae_dim=32)
