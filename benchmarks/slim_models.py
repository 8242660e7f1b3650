"""Released denoisers at their own widths but only a few blocks deep, with random weights."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from models.check.random_weights import add_weights
from tests.released import released

# Only the denoiser is timed, so the other stages are made as small as its inputs allow.
T5 = {"num_layers": 1, "vocab_size": 32, "d_ff": 64, "num_heads": 1}
CLIP = {"num_hidden_layers": 2, "intermediate_size": 64, "max_position_embeddings": 77}
IMAGE_VAE = {"block_out_channels": [32] * 4, "layers_per_block": 1}
GEMMA = {
    "text_config": {"num_hidden_layers": 1, "hidden_size": 3840, "intermediate_size": 64, "vocab_size": 32},
    "vision_config": {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 48},
}
ONE_CONNECTOR = {"text_proj_in_factor": 2, "video_connector_num_layers": 0, "audio_connector_num_layers": 0}


@dataclass(frozen=True)
class Slim:
    released: str  # its name in tests/data/configs
    size: tuple[int, int, int]  # width, height and frames on a CPU, for 1,000 to 1,300 image or video tokens
    changes: dict[str, dict[str, Any]]  # to each component's config
    on_gpu: dict[str, dict[str, Any]]  # takes the place of the denoiser's changes, to keep more blocks
    options: dict[str, Any] = field(default_factory=dict)  # the family's

    def save(self, folder: Path, device: str) -> Path:
        root = released(self.released, folder)
        for component, changes in (self.changes | (self.on_gpu if device == "cuda" else {})).items():
            file = root / component / "config.json"
            file.write_text(json.dumps(json.loads(file.read_text()) | changes))
        return add_weights(root, "bf16")


SLIM_MODELS = {
    "Wan-1.3B": Slim(
        "Wan2.1-T2V-1.3B-Diffusers",
        (256, 256, 17),
        {"transformer": {"num_layers": 2}, "text_encoder": T5, "vae": {"base_dim": 8}},
        {"transformer": {"num_layers": 6}},
    ),
    "Wan-14B": Slim(
        "Wan2.1-T2V-14B-Diffusers",
        (256, 256, 17),
        {"transformer": {"num_layers": 1}, "text_encoder": T5, "vae": {"base_dim": 8}},
        {"transformer": {"num_layers": 3}},
    ),
    "LTX-Video": Slim(
        "LTX-Video",
        (512, 512, 33),
        {
            "transformer": {"num_layers": 2},
            "text_encoder": T5,
            "vae": {"decoder_block_out_channels": [8] * 4},
        },
        {"transformer": {"num_layers": 8}},
    ),
    "LTX-2": Slim(
        "LTX-2",
        (512, 512, 33),
        {
            "transformer": {"num_layers": 2},
            "text_encoder": GEMMA,
            "connectors": ONE_CONNECTOR,
            "vae": {"block_out_channels": [16, 32, 64, 128], "decoder_block_out_channels": [16, 32, 64]},
            "vocoder": {"hidden_channels": 64},
        },
        {"transformer": {"num_layers": 3}},
        # Two guidance branches, like the others.
        {"modality_scale": 1.0, "audio_modality_scale": 1.0},
    ),
    "FLUX.1": Slim(
        "FLUX.1-dev",
        (512, 512, 1),
        {
            "transformer": {"num_layers": 1, "num_single_layers": 2},
            "text_encoder": CLIP,
            "text_encoder_2": T5,
            "vae": IMAGE_VAE,
        },
        {"transformer": {"num_layers": 2, "num_single_layers": 4}},
    ),
    "CogVideoX": Slim(
        "CogVideoX-5b",
        (256, 256, 17),
        {"transformer": {"num_layers": 2}, "text_encoder": T5, "vae": IMAGE_VAE},
        {"transformer": {"num_layers": 6}},
    ),
    "SDXL": Slim(
        "sdxl-turbo",
        (512, 512, 1),
        {
            "unet": {"layers_per_block": 1, "transformer_layers_per_block": [1, 2, 4]},
            "text_encoder": CLIP,
            "text_encoder_2": CLIP,
            "vae": IMAGE_VAE,
        },
        {"unet": {}},
    ),
}
