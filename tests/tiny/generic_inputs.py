"""Pipelines that have no family of their own, and take pictures or video."""

import json
import shutil

import diffusers
import torch
import transformers

from tests.tiny.generic import DIT, FORMS, LANGUAGE
from tests.tiny.image_parts import WORDS, tokenizer

MARKS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}


def save_qwen_edit(form, folder):
    """`form` is "edit", or "edit-plus", which has the 2511 release's separate timestep for its pictures."""
    torch.manual_seed(0)
    words = tokenizer()
    words.add_tokens(list(MARKS.values()), special_tokens=True)
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    text = transformers.Qwen2_5_VLConfig(
        text_config=LANGUAGE | {"rope_parameters": rope, "vocab_size": WORDS + len(MARKS)},
        vision_config=vision,
        **{f"{name}_id": words.convert_tokens_to_ids(mark) for name, mark in MARKS.items()},
    )
    plus = form == "edit-plus"
    parts = FORMS["qwen-image"]().components | {
        "tokenizer": words,
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(text),
        "processor": transformers.Qwen2VLProcessor(
            transformers.Qwen2VLImageProcessor(), words, transformers.Qwen2VLVideoProcessor()
        ),
        "transformer": diffusers.QwenImageTransformer2DModel(
            in_channels=16,
            out_channels=4,
            joint_attention_dim=16,
            axes_dims_rope=(4, 2, 2),
            zero_cond_t=plus,
            **DIT,
        ),
    }
    cls = diffusers.QwenImageEditPlusPipeline if plus else diffusers.QwenImageEditPipeline
    cls(**parts).save_pretrained(folder)
    return folder


def save_as(pipeline, folder, source, **changes):
    """The checkpoint in `source`, as another pipeline's. `changes` rebuild components with other configs."""
    torch.manual_seed(0)
    shutil.copytree(source, folder, dirs_exist_ok=True)
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"_class_name": pipeline}))
    for name, settings in changes.items():
        cls = getattr(diffusers, index[name][1])
        cls.from_config(cls.load_config(folder / name) | settings).save_pretrained(folder / name)
    return folder
