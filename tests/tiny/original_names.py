"""A tiny model's state dict under the key names of its authors' code, of ComfyUI and of llama.cpp."""

import re

import torch


def renamed(state, rules):
    def rename(key):
        for pattern, replacement in rules.items():
            key = re.sub(pattern, replacement, key)
        return key

    return {rename(key): tensor for key, tensor in state.items()}


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def fuse(state, first, others, fused):
    """Joins the rows of each layer called `first` with those of its siblings."""
    for key in [key for key in state if first in key]:
        pieces = [state.pop(key.replace(first, name)) for name in (first, *others)]
        state[key.replace(first, fused)] = torch.cat(pieces)


def wan(state):
    embedder = r"condition_embedder\."
    return renamed(
        state,
        {
            embedder + r"(time|text)_embedder\.linear_(\d)": lambda m: (
                f"{m[1]}_embedding.{2 * int(m[2]) - 2}"
            ),
            embedder + "time_proj": "time_projection.1",
            embedder + "image_embedder.norm1": "img_emb.proj.0",
            embedder + "image_embedder.ff.net.0.proj": "img_emb.proj.1",
            embedder + "image_embedder.ff.net.2": "img_emb.proj.3",
            embedder + "image_embedder.norm2": "img_emb.proj.4",
            "attn1": "self_attn",
            "attn2": "cross_attn",
            "to_out.0": "o",
            "to_([qkv])": r"\1",
            "add_([kv])_proj": r"\1_img",
            "norm_added_k": "norm_k_img",
            r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
            "norm2": "norm3",
            "^scale_shift_table": "head.modulation",
            "scale_shift_table": "modulation",
            "^proj_out": "head.head",
        },
    )


def wan_vae(state):
    """For a VAE with one residual block to a level. Wan2.2's nests its levels, and Wan2.1's does not."""
    if any(".upsampler." in key for key in state):
        levels = {
            r"(up|down)_blocks\.(\d)\.resnets": r"\1samples.\2.\1samples",
            r"down_blocks\.(\d)\.downsampler": r"downsamples.\1.downsamples.1",
            r"up_blocks\.(\d)\.upsampler": r"upsamples.\1.upsamples.2",
        }
    else:
        levels = {
            "down_blocks": "downsamples",
            r"up_blocks\.(\d)\.resnets\.(\d)": lambda m: f"upsamples.{3 * int(m[1]) + int(m[2])}",
            r"up_blocks\.(\d)\.upsamplers\.0": lambda m: f"upsamples.{3 * int(m[1]) + 2}",
        }
    layers = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}
    layers |= {"conv_shortcut": "shortcut", "conv_in": "conv1", "norm_out": "head.0", "conv_out": "head.2"}
    middle = {
        r"mid_block\.resnets\.(\d)": lambda m: f"middle.{2 * int(m[1])}",
        "mid_block.attentions.0": "middle.1",
    }
    return renamed(state, levels | layers | middle | {"^quant_conv": "conv1", "post_quant_conv": "conv2"})


def _t5(state, block, layers, embedding, norm):
    state = {key: tensor for key, tensor in state.items() if "embed_tokens" not in key}
    own = ["SelfAttention.relative_attention_bias", r"SelfAttention\.(.)", "0.layer_norm", "1.layer_norm"]
    own += ["DenseReluDense.wi_0", "DenseReluDense.wi(_1)?", "DenseReluDense.wo"]
    rules = {rf"layer\.(?:\d\.)?{old}": new for old, new in zip(own, layers, strict=True)}
    return renamed(
        state, rules | {"encoder.block": block, "shared": embedding, "encoder.final_layer_norm": norm}
    )


def wan_t5(state):
    layers = ["pos_embedding.embedding", r"attn.\1", "norm1", "norm2", "ffn.gate.0", "ffn.fc1", "ffn.fc2"]
    return _t5(state, "blocks", layers, "token_embedding", "norm")


def llama_cpp_t5(state):
    layers = ["attn_rel_b", r"attn_\1", "attn_norm", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down"]
    return _t5(state, "enc.blk", layers, "token_embd", "enc.output_norm")


def comfy_gemma(state):
    state = {key: tensor for key, tensor in state.items() if "lm_head" not in key}
    rules = {
        r"^model\.(?!language)": "",
        r"\.language_model": "",
        r"vision_tower(\.vision_model)?": "vision_model",
    }
    return renamed(state, rules) | {"spiece_model": torch.zeros(9, dtype=torch.uint8)}


def llama_cpp_gemma(state):
    """It has no vision tower, and each norm's weight is one greater."""
    text = {k: t + 1 if "norm" in k else t for k, t in state.items() if k.startswith("model.language_model")}
    return renamed(
        text,
        {
            "model.language_model.": "",
            "layers": "blk",
            "embed_tokens": "token_embd",
            "^norm": "output_norm",
            "input_layernorm": "attn_norm",
            "post_attention_layernorm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
            "self_attn.o_proj": "attn_output",
            r"self_attn\.(.)(_proj)?": r"attn_\1",
            r"mlp\.(\w+)_proj": r"ffn_\1",
        },
    )


def flux(state):
    state = renamed(state, {r"^(single\w+\.\d+)\.attn\.to_([qkv])": r"\1.single_\2"})
    fuse(state, "single_q", ["single_k", "single_v", "proj_mlp"], "linear1")
    fuse(state, "attn.to_q", ["attn.to_k", "attn.to_v"], "img_attn.qkv")
    fuse(state, "attn.add_q_proj", ["attn.add_k_proj", "attn.add_v_proj"], "txt_attn.qkv")
    for key in ("norm_out.linear.weight", "norm_out.linear.bias"):
        state[key] = torch.cat(state[key].chunk(2)[::-1])
    norm, inputs = {"q": "query", "k": "key"}, {"timestep": "time", "text": "vector", "guidance": "guidance"}
    return renamed(
        state,
        {
            r"(single\w+\.\d+)\.attn\.norm_(.)\.weight": lambda m: f"{m[1]}.norm.{norm[m[2]]}_norm.scale",
            r"attn\.norm_(.)\.weight": lambda m: f"img_attn.norm.{norm[m[1]]}_norm.scale",
            r"attn\.norm_added_(.)\.weight": lambda m: f"txt_attn.norm.{norm[m[1]]}_norm.scale",
            r"time_text_embed\.(\w+)_embedder": lambda m: f"{inputs[m[1]]}_in",
            "linear_1": "in_layer",
            "linear_2": "out_layer",
            "single_transformer_blocks": "single_blocks",
            "transformer_blocks": "double_blocks",
            r"\.norm\.linear": ".modulation.lin",
            "norm1.linear": "img_mod.lin",
            "norm1_context.linear": "txt_mod.lin",
            "attn.to_out.0": "img_attn.proj",
            "attn.to_add_out": "txt_attn.proj",
            r"ff\.net\.(\d)(\.proj)?": r"img_mlp.\1",
            r"ff_context\.net\.(\d)(\.proj)?": r"txt_mlp.\1",
            "^proj_out": "final_layer.linear",
            "proj_out": "linear2",
            "norm_out.linear": "final_layer.adaLN_modulation.1",
            "context_embedder": "txt_in",
            "x_embedder": "img_in",
        },
    )


def ldm_vae(state):
    """For a VAE with two levels."""
    state = {k: t[..., None, None] if "attentions" in k and t.ndim == 2 else t for k, t in state.items()}
    return renamed(
        state,
        {
            r"up_blocks\.(\d)": lambda m: f"up.{1 - int(m[1])}",
            "down_blocks": "down",
            r"mid_block\.resnets\.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
            "mid_block.attentions.0": "mid.attn_1",
            "resnets": "block",
            r"samplers\.0": "sample",
            "conv_shortcut": "nin_shortcut",
            "conv_norm_out": "norm_out",
            "group_norm": "norm",
            "to_out.0": "proj_out",
            "to_([qkv])": r"\1",
        },
    )


def ltx(state):
    rules = {
        "proj_in": "patchify_proj",
        "^(audio_)?time_embed": r"\1adaln_single",
        "prompt_adaln": "prompt_adaln_single",
        r"av_cross_attn_(\w+_scale_shift)\.": r"av_ca_\1_adaln_single.",
        r"av_cross_attn_\w+_(..._gate)": r"av_ca_\1_adaln_single",
        r"(video|audio)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1",
        r"norm_([qk])\.": r"\1_norm.",
    }
    return renamed(state, rules)


def ltx_vae(state):
    """For the two levels of tests/tiny/ltx.py, or the one of ltx2.py."""
    two = any("up_blocks.1" in key for key in state)
    down = ["down_blocks.0.resnets", "down_blocks.0.downsamplers.0"]
    up = ["decoder.mid_block", "up_blocks.0.upsamplers.0", "up_blocks.0"]
    if two:
        down += ["down_blocks.1.resnets", "down_blocks.1.downsamplers.0"]
        up += ["up_blocks.1.upsamplers.0", "up_blocks.1"]
    rules = {}
    for side, paths in {"down": [*down, "encoder.mid_block"], "up": up}.items():
        for number, path in enumerate(paths):
            before, after = path[:8] * ("mid" in path), ".resnets" * ("resnets" in path)
            rules[re.escape(path)] = f"{before}{side}_LAYER.{number}{after}"
    rules |= {
        "LAYER": "blocks",
        "resnets": "res_blocks",
        r"^decoder\.(time_emb|scale_shift)": r"decoder.last_\1",
    }
    rules["latents_(mean|std)"] = r"per_channel_statistics.\1-of-means"
    return renamed(state, rules) | {"per_channel_statistics.channel": torch.arange(8.0)}


def z_image(state):
    state = dict(state)
    fuse(state, "to_q", ["to_k", "to_v"], "qkv")
    return renamed(state, {r"all_(\w+)\.2-1": r"\1", "to_out.0": "out", "norm_([qk])": r"\1_norm"})


def open_clip(state):
    state = dict(state)
    fuse(state, "q_proj.", ["k_proj.", "v_proj."], "in_proj_")
    state["text_projection"] = state.pop("text_projection.weight").T
    return {"logit_scale": torch.tensor(4.6)} | renamed(
        state,
        {
            r"^text_model\.": "",
            "embeddings.position_embedding.weight": "positional_embedding",
            r"embeddings\.": "",
            "encoder.layers": "transformer.resblocks",
            "self_attn": "attn",
            r"layer_norm(\d)": r"ln_\1",
            "final_layer_norm": "ln_final",
            "fc1": "c_fc",
            "fc2": "c_proj",
        },
    )
