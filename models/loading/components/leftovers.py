"""The few tensors that a file may have without using them, and the few that it may lack."""

import re
from typing import Any

from models import private_api

_NEVER_USED = (
    r"(^|\.)(position_ids|rotary_emb\.inv_freq|rope_freqs\.weight)$",  # computed from the config
    r"(^|\.)(spiece_model|tekken_model|__index_timestep_zero__)$",  # ComfyUI's tokenizers and notes
    # The noise schedule, and the training state, of a Stable Diffusion checkpoint.
    r"^(betas|logvar|(log_|sqrt_)?\w*alphas_cumprod\w*|posterior_\w+|denoiser\.sigmas)$",
    r"^(v_pred|ztsnr|edm_mean|edm_std|edm_sigma)$",  # markers, which chose an all-in-one file's configs
)
# By a word in the model's class name: the parts of the original model that a pipeline does not run.
_NOT_RUN = {
    "T5Encoder": r"^(decoder|dec|lm_head|output)\.",
    "CLIP": r"(^|\.)(logit_scale|attn_mask|text_projection|visual_projection)(\.weight)?$",
    "CLIPText": r"^(vision_model|visual)\.",
    "Autoencoder": r"^loss\.|^per_channel_statistics\.(channel|mean-of-stds)",
    "ZImage": r"^norm_final\.",
}
# These give their text encoder no pictures, so its vision tower may be left out, as GGUF files do.
_TEXT_ONLY_PIPELINES = ("LTX2", "QwenImagePipeline", "Flux2Pipeline")
_VISION = ("vision_tower", "multi_modal_projector", "visual")


def may_be_unused(model: Any, key: str) -> bool:
    name = type(model).__name__
    patterns = [*_NEVER_USED, *private_api.ignored_keys(model)]
    patterns += [pattern for word, pattern in _NOT_RUN.items() if word in name]
    if name.startswith("CLIPText"):  # Stable Diffusion 2 stops one layer short of OpenCLIP's last
        patterns.append(rf"^transformer\.resblocks\.{model.config.num_hidden_layers}\.")
    if hasattr(model, "get_input_embeddings") and not hasattr(model, "lm_head"):
        patterns.append(r"^(lm_head|output)\.weight$")
    return any(re.search(pattern, key) for pattern in patterns)


def optional_modules(model: Any, pipeline: str) -> list[str]:
    """The paths of a text encoder's submodules whose output the pipeline never reads."""
    names = ("lm_head", *(_VISION if pipeline.startswith(_TEXT_ONLY_PIPELINES) else ()))
    return [path for path, _ in model.named_modules() if path.removeprefix("model.") in names]
