"""Translates the layer names of each model's original code, which kohya and ComfyUI use, into diffusers'.

Names are written with underscores for dots, because kohya's files do not tell the two apart. Each rule is a
regular expression and its replacement, and all are applied in order. `{a,b}` lists the layers that the
original fuses into one, and SWAPPED marks a layer whose two halves diffusers has the other way round.
"""

from typing import Any

Rules = list[tuple[str, str]]
SWAPPED = "!"
_QKV, _ADDED_QKV = "attn_{to_q,to_k,to_v}", "attn_{add_q_proj,add_k_proj,add_v_proj}"

# The names that diffusers itself once wrote, for any model.
_OLD_DIFFUSERS: Rules = [
    (r"_processor_(?=to_|add_)", "_"),
    (r"self_attn_to_(q|k|v|out)$", r"self_attn_\1_proj"),
    (r"(?<=attn\d_)to_out$", "to_out_0"),
]

_WAN: Rules = [
    (r"self_attn", "attn1"),
    (r"cross_attn", "attn2"),
    (r"(attn\d)_([qkv])$", r"\1_to_\2"),
    (r"(attn\d)_o$", r"\1_to_out_0"),
    (r"norm_k_img$", "norm_added_k"),
    (r"([kv])_img$", r"add_\1_proj"),
    (r"ffn_0$", "ffn_net_0_proj"),
    (r"ffn_2$", "ffn_net_2"),
    (r"norm3$", "norm2"),
    (r"^head_modulation$", "scale_shift_table"),
    (r"modulation$", "scale_shift_table"),
    (r"^head_head$", "proj_out"),
    (r"^(text|time)_embedding_0$", r"condition_embedder_\1_embedder_linear_1"),
    (r"^(text|time)_embedding_2$", r"condition_embedder_\1_embedder_linear_2"),
    (r"^time_projection_1$", "condition_embedder_time_proj"),
    (r"^img_emb_proj_0$", "img_emb_norm1"),
    (r"^img_emb_proj_1$", "img_emb_ff_net_0_proj"),
    (r"^img_emb_proj_3$", "img_emb_ff_net_2"),
    (r"^img_emb_proj_4$", "img_emb_norm2"),
    (r"^img_emb_", "condition_embedder_image_embedder_"),
    (r"before_proj$", "proj_in"),
    (r"after_proj$", "proj_out"),
]

_BLACK_FOREST: Rules = [
    (r"^double_blocks", "transformer_blocks"),
    (r"^single_blocks", "single_transformer_blocks"),
    (r"(img_attn_qkv|processor_qkv_lora1?)$", _QKV),  # the names with "processor" are XLabs'
    (r"(txt_attn_qkv|processor_qkv_lora2)$", _ADDED_QKV),
    (r"(img_attn_proj|processor_proj_lora1)$", "attn_to_out_0"),
    (r"(txt_attn_proj|processor_proj_lora2)$", "attn_to_add_out"),
    (r"txt_attn_norm_([qk])(uery|ey)_norm(_scale)?$", r"attn_norm_added_\1"),
    (r"(img_attn_)?norm_([qk])(uery|ey)_norm(_scale)?$", r"attn_norm_\2"),
    (r"img_mlp", "ff"),
    (r"txt_mlp", "ff_context"),
    (r"^img_in$", "x_embedder"),
    (r"^txt_in$", "context_embedder"),
    (r"_in_in_layer$", "_in_linear_1"),
    (r"_in_out_layer$", "_in_linear_2"),
    (r"^final_layer_linear$", "proj_out"),
    (r"^final_layer_adaLN_modulation_1$", f"norm_out_linear{SWAPPED}"),
]

_FLUX: Rules = [
    *_BLACK_FOREST,
    (r"(ff|ff_context)_0$", r"\1_net_0_proj"),
    (r"(ff|ff_context)_2$", r"\1_net_2"),
    (r"img_mod_lin$", "norm1_linear"),
    (r"txt_mod_lin$", "norm1_context_linear"),
    (r"modulation_lin$", "norm_linear"),
    (r"linear1$", "{attn_to_q,attn_to_k,attn_to_v,proj_mlp}"),
    (r"(linear2|processor_proj_lora)$", "proj_out"),
    (r"^time_in", "time_text_embed_timestep_embedder"),
    (r"^vector_in", "time_text_embed_text_embedder"),
    (r"^guidance_in", "time_text_embed_guidance_embedder"),
]

_FLUX2: Rules = [
    *_BLACK_FOREST,
    (r"(ff|ff_context)_0$", r"\1_linear_in"),
    (r"(ff|ff_context)_2$", r"\1_linear_out"),
    (r"linear1$", "attn_to_qkv_mlp_proj"),
    (r"linear2$", "attn_to_out"),
    (r"_lin$", "_linear"),
    (r"^time_in", "time_guidance_embed_timestep_embedder"),
    (r"^guidance_in", "time_guidance_embed_guidance_embedder"),
]

_LTX: Rules = [
    (r"patchify_proj$", "proj_in"),
    (r"([qk])_norm$", r"norm_\1"),
    (r"^av_ca_(video|audio)_scale_shift_adaln_single", r"av_cross_attn_\1_scale_shift"),
    (r"^av_ca_a2v_gate_adaln_single", "av_cross_attn_video_a2v_gate"),
    (r"^av_ca_v2a_gate_adaln_single", "av_cross_attn_audio_v2a_gate"),
    (r"scale_shift_table_a2v_ca_(video|audio)$", r"\1_a2v_cross_attn_scale_shift_table"),
    (r"prompt_adaln_single", "prompt_adaln"),
    (r"adaln_single", "time_embed"),
    # LTX-2's text connectors.
    (r"aggregate_embed$", "text_proj_in"),
    (r"_embeddings_connector_transformer_1d_blocks", "_connector_transformer_blocks"),
]

_Z_IMAGE: Rules = [
    (r"attention_qkv$", "attention_{to_q,to_k,to_v}"),
    (r"attention_out$", "attention_to_out_0"),
    (r"([qk])_norm$", r"norm_\1"),
]

# By the start of the model's class name; the first that matches.
_TABLES = {
    "Flux2": _FLUX2,
    "Flux": _FLUX,
    "Chroma": _FLUX,
    "Wan": _WAN,
    "SkyReels": _WAN,
    "LTX": _LTX,
    "ZImage": _Z_IMAGE,
}

_RESNET_LAYERS = {
    "in_layers_0": "norm1",
    "in_layers_2": "conv1",
    "emb_layers_1": "time_emb_proj",
    "out_layers_0": "norm2",
    "out_layers_3": "conv2",
    "skip_connection": "conv_shortcut",
}
_UNET_ENDS = {
    "input_blocks_0_0": "conv_in",
    "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2",
    "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
    "middle_block_0": "mid_block_resnets_0",
    "middle_block_1": "mid_block_attentions_0",
    "middle_block_2": "mid_block_resnets_1",
    "out_0": "conv_norm_out",
    "out_2": "conv_out",
}


def rules_for(model: Any) -> Rules:
    name = type(model).__name__
    if name == "UNet2DConditionModel":
        return _unet(model) + _OLD_DIFFUSERS
    if name.startswith("SD3"):
        return _sd3(model)
    return _OLD_DIFFUSERS + next((rules for start, rules in _TABLES.items() if name.startswith(start)), [])


def _unet(unet: Any) -> Rules:
    """The original numbers all the stages of each half in one run, so the rules depend on the model."""
    starts, stage = dict(_UNET_ENDS), 1
    for b, block in enumerate(unet.down_blocks):
        for r in range(len(block.resnets)):
            starts[f"input_blocks_{stage}_0"] = f"down_blocks_{b}_resnets_{r}"
            starts[f"input_blocks_{stage}_1"] = f"down_blocks_{b}_attentions_{r}"
            stage += 1
        starts[f"input_blocks_{stage}_0_op"] = f"down_blocks_{b}_downsamplers_0_conv"
        stage += 1
    stage = 0
    for b, block in enumerate(unet.up_blocks):
        attends = hasattr(block, "attentions")
        for r in range(len(block.resnets)):
            starts[f"output_blocks_{stage}_0"] = f"up_blocks_{b}_resnets_{r}"
            if attends:
                starts[f"output_blocks_{stage}_1"] = f"up_blocks_{b}_attentions_{r}"
            stage += 1
        starts[f"output_blocks_{stage - 1}_{1 + attends}"] = f"up_blocks_{b}_upsamplers_0"
    ends = [(f"{old}$", new) for old, new in _RESNET_LAYERS.items()]
    return [(f"^{old}(?=_|$)", new) for old, new in starts.items()] + ends


def _sd3(model: Any) -> Rules:
    last = len(model.transformer_blocks) - 1
    return [
        (r"^joint_blocks", "transformer_blocks"),
        (r"x_block_(attn2?)_qkv$", r"\1_{to_q,to_k,to_v}"),
        (r"context_block_attn_qkv$", _ADDED_QKV),
        (r"x_block_(attn2?)_proj$", r"\1_to_out_0"),
        (r"context_block_attn_proj$", "attn_to_add_out"),
        (r"x_block_mlp", "ff"),
        (r"context_block_mlp", "ff_context"),
        (r"fc1$", "net_0_proj"),
        (r"fc2$", "net_2"),
        (r"x_block_adaLN_modulation_1$", "norm1_linear"),
        (rf"(?<=_{last}_)context_block_adaLN_modulation_1$", f"norm1_context_linear{SWAPPED}"),
        (r"context_block_adaLN_modulation_1$", "norm1_context_linear"),
        (r"^x_embedder", "pos_embed"),
        (r"^t_embedder_mlp", "time_text_embed_timestep_embedder"),
        (r"^y_embedder_mlp", "time_text_embed_text_embedder"),
        (r"embedder_0$", "embedder_linear_1"),
        (r"embedder_2$", "embedder_linear_2"),
        (r"^final_layer_linear$", "proj_out"),
        (r"^final_layer_adaLN_modulation_1$", f"norm_out_linear{SWAPPED}"),
    ]
