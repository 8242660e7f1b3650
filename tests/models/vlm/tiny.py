"""Tiny random checkpoints of several architectures, saved as the real ones are."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

KINDS = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "internvl", "llava", "minicpmv", "smolvlm")

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{% if p.type == 'image' %}IMAGE{% elif p.type == 'video' %}VIDEO{% else %}{{ p.text }}{% endif %}"
    "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant:"
)
_SWITCH = "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}"
_QWEN = "<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|><|video_pad|><|vision_end|>"
_SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_VISION = {**_SMALL, "num_hidden_layers": 2, "image_size": 56, "patch_size": 14}


def _tokenizer(start=False, **named):
    vocabulary = {byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<|im_start|>"])
    if start:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<pad>",
        extra_special_tokens=named,
    )


def _template(image, video):
    return _TEMPLATE.replace("IMAGE", image).replace("VIDEO", video)


def _text(tokenizer, **more):
    return {
        **_SMALL,
        "num_hidden_layers": 2,
        "num_key_value_heads": 1,
        "vocab_size": 280,
        "max_position_embeddings": 2048,
        "initializer_range": 0.3,  # large enough for the answer to depend on the prompt
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        **more,
    }


def _hybrid(tokenizer, **more):
    sizes = {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
    sizes |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
    return _text(tokenizer, layer_types=["linear_attention", "full_attention"], head_dim=16, **sizes, **more)


def _qwen():
    names = {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }
    tokenizer = _tokenizer(**{f"{name}_token": f"<|{token}|>" for name, token in names.items()})
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
    return tokenizer, ids, vision | {"initializer_range": 0.3}


def _qwen2_5_vl():
    tokenizer, ids, vision = _qwen()
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = hf.Qwen2_5_VLConfig(
        text_config=_text(tokenizer, rope_parameters=rope),
        vision_config=vision | {"fullatt_block_indexes": [0]},
        **ids,
    )
    video = hf.Qwen2VLVideoProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 112 * 112})
    return config, hf.Qwen2_5_VLProcessor(hf.Qwen2VLImageProcessor(), tokenizer, video, _template(*_QWEN))


def _qwen3_processor(tokenizer, ending=""):
    video = hf.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 65536})
    image = hf.Qwen2VLImageProcessor(patch_size=16)
    return hf.Qwen3VLProcessor(image, tokenizer, video, _template(*_QWEN) + ending)


def _qwen3_vl():
    tokenizer, ids, vision = _qwen()
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    config = hf.Qwen3VLConfig(
        text_config=_text(tokenizer, head_dim=16, rope_parameters=rope),
        vision_config=vision | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        **ids,
    )
    return config, _qwen3_processor(tokenizer)


def _qwen3_5():
    tokenizer, ids, vision = _qwen()
    tokenizer.add_tokens(["<think>", "</think>"])
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 0.5,
    }
    config = hf.Qwen3_5Config(
        text_config=_hybrid(tokenizer, rope_parameters=rope),
        vision_config=vision | {"num_position_embeddings": 16},
        **ids,
    )
    return config, _qwen3_processor(tokenizer, _SWITCH)


def _with_tools(make, call):
    """`call` writes the function `f` in the format of that architecture's released models."""
    config, processor = make()
    processor.tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    listed = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
    calls = (
        "{% for c in m.tool_calls %}{% set f = c.function %}<tool_call>" + call + "</tool_call>{% endfor %}"
    )
    processor.chat_template = listed + processor.chat_template.replace("<|im_end|>", calls + "<|im_end|>")
    return config, processor


def _json_tools():
    return _with_tools(_qwen3_vl, "{{ f | tojson }}")


def _xml_tools():
    parameters = "{% for k, v in f.arguments | items %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
    return _with_tools(_qwen3_5, "<function={{ f.name }}>" + parameters + "</function>")


def _internvl():
    tokenizer = _tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    config = hf.InternVLConfig(
        text_config=_text(tokenizer, model_type="qwen2"),
        vision_config=_VISION,
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    size = {"height": 56, "width": 56}
    image, video = hf.GotOcr2ImageProcessor(size=size), hf.InternVLVideoProcessor(size=size)
    return config, hf.InternVLProcessor(image, tokenizer, video, 4, _template("<IMG_CONTEXT>", "<video>"))


def _llava(model_type="llama", **more):
    tokenizer = _tokenizer(start=True, image_token="<image>")
    config = hf.LlavaConfig(
        text_config=_text(tokenizer, model_type=model_type, head_dim=16, **more),
        vision_config=_VISION | {"model_type": "clip_vision_model"},
        image_token_index=tokenizer.image_token_id,
    )
    image = hf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    return config, hf.LlavaProcessor(
        image, tokenizer, 14, "default", _template("<image>", ""), num_additional_image_tokens=1
    )


def _sliding():
    return _llava("mistral", sliding_window=48)


def _minicpmv():
    ends = {"image": "image", "slice": "slice", "image_id": "image_id"}
    tokenizer = _tokenizer(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        **{f"{name}_start_token": f"<{tag}>" for name, tag in ends.items()},
        **{f"{name}_end_token": f"</{tag}>" for name, tag in ends.items()},
    )
    config = hf.MiniCPMV4_6Config(
        text_config=_hybrid(tokenizer, model_type="qwen3_5_text"),
        vision_config=_VISION,
        insert_layer_id=0,
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
    )
    image = hf.MiniCPMV4_6ImageProcessor(scale_resolution=168)
    video = hf.MiniCPMV4_6VideoProcessor(scale_resolution=168)
    return config, hf.MiniCPMV4_6Processor(
        image, video, tokenizer, _template("<|image_pad|>", "<|video_pad|>")
    )


def _smolvlm():
    tokenizer = _tokenizer(
        image_token="<image>", fake_image_token="<fake_token_around_image>", global_image_token="<global-img>"
    )
    config = hf.SmolVLMConfig(
        text_config=_text(tokenizer, model_type="llama"),
        vision_config=_VISION | {"initializer_range": 0.3},
        image_token_id=tokenizer.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    sizes = {"size": {"longest_edge": 224}, "max_image_size": {"longest_edge": 56}}
    image, video = hf.SmolVLMImageProcessor(**sizes), hf.SmolVLMVideoProcessor(**sizes)
    return config, hf.SmolVLMProcessor(image, tokenizer, video, 4, _template("<image>", "<video>"))


def save(kind, folder):
    config, processor = globals()[f"_{kind}"]()
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
