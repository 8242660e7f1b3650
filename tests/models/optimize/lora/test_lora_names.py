"""Each tool's names for a model's layers reach the parameters that diffusers has for them."""

import diffusers
import pytest
import torch

from models.optimize.lora.patches import Patch
from models.optimize.lora.targets import Targets
from tests.models.optimize.lora.by_hand import assert_adds, model_of, written
from tests.tiny import original_names
from tests.tiny.flux import save_flux
from tests.tiny.generic import save_generic
from tests.tiny.lora import factors
from tests.tiny.ltx import save_ltx
from tests.tiny.ltx2 import save_ltx2
from tests.tiny.sd import save_sd
from tests.tiny.wan import save_wan


def qkv(block, names="to_q to_k to_v"):
    return " ".join(f"{block}.{name}" for name in names.split())


BLOCK, SINGLE = "transformer_blocks.0", "single_transformer_blocks.0"
# The original name of a layer: diffusers' layers that it holds, one under another.
WAN = {
    "blocks.0.self_attn.q": "blocks.0.attn1.to_q",
    "blocks.1.cross_attn.o": "blocks.1.attn2.to_out.0",
    "blocks.1.cross_attn.k_img": "blocks.1.attn2.add_k_proj",
    "blocks.0.ffn.0": "blocks.0.ffn.net.0.proj",
    "blocks.0.ffn.2": "blocks.0.ffn.net.2",
    "patch_embedding": "patch_embedding",
    "text_embedding.2": "condition_embedder.text_embedder.linear_2",
    "time_embedding.0": "condition_embedder.time_embedder.linear_1",
    "time_projection.1": "condition_embedder.time_proj",
    "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
    "head.head": "proj_out",
}
UNET = {
    "input_blocks.0.0": "conv_in",
    "input_blocks.1.0.in_layers.2": "down_blocks.0.resnets.0.conv1",
    "input_blocks.2.0.op": "down_blocks.0.downsamplers.0.conv",
    "input_blocks.3.0.skip_connection": "down_blocks.1.resnets.0.conv_shortcut",
    "input_blocks.3.1.proj_in": "down_blocks.1.attentions.0.proj_in",
    f"middle_block.1.{BLOCK}.attn2.to_k": f"mid_block.attentions.0.{BLOCK}.attn2.to_k",
    "middle_block.2.emb_layers.1": "mid_block.resnets.1.time_emb_proj",
    f"output_blocks.1.1.{BLOCK}.ff.net.2": f"up_blocks.0.attentions.1.{BLOCK}.ff.net.2",
    "output_blocks.1.2.conv": "up_blocks.0.upsamplers.0.conv",
    "output_blocks.3.0.out_layers.3": "up_blocks.1.resnets.1.conv2",
    "label_emb.0.2": "add_embedding.linear_2",
    "time_embed.0": "time_embedding.linear_1",
    "out.2": "conv_out",
}
BLACK_FOREST = {
    "double_blocks.0.img_attn.qkv": qkv(f"{BLOCK}.attn"),
    "double_blocks.0.txt_attn.qkv": qkv(f"{BLOCK}.attn", "add_q_proj add_k_proj add_v_proj"),
    "double_blocks.0.img_attn.proj": f"{BLOCK}.attn.to_out.0",
    "double_blocks.0.txt_attn.proj": f"{BLOCK}.attn.to_add_out",
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}
FLUX = BLACK_FOREST | {
    "double_blocks.0.img_mlp.0": f"{BLOCK}.ff.net.0.proj",
    "double_blocks.0.txt_mlp.2": f"{BLOCK}.ff_context.net.2",
    "double_blocks.0.img_mod.lin": f"{BLOCK}.norm1.linear",
    "double_blocks.0.txt_mod.lin": f"{BLOCK}.norm1_context.linear",
    "single_blocks.0.linear1": f"{qkv(f'{SINGLE}.attn')} {SINGLE}.proj_mlp",
    "single_blocks.0.linear2": f"{SINGLE}.proj_out",
    "single_blocks.0.modulation.lin": f"{SINGLE}.norm.linear",
    "vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
    "guidance_in.out_layer": "time_text_embed.guidance_embedder.linear_2",
}
FLUX2 = BLACK_FOREST | {
    "double_blocks.0.txt_mlp.0": f"{BLOCK}.ff_context.linear_in",
    "single_blocks.0.linear1": f"{SINGLE}.attn.to_qkv_mlp_proj",
    "single_blocks.0.linear2": f"{SINGLE}.attn.to_out",
    "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
    "single_stream_modulation.lin": "single_stream_modulation.linear",
    "time_in.in_layer": "time_guidance_embed.timestep_embedder.linear_1",
}
LTX = {"patchify_proj": "proj_in", "adaln_single.linear": "time_embed.linear"}
LTX2 = LTX | {
    "audio_patchify_proj": "audio_proj_in",
    "audio_adaln_single.linear": "audio_time_embed.linear",
    "av_ca_a2v_gate_adaln_single.linear": "av_cross_attn_video_a2v_gate.linear",
    "av_ca_audio_scale_shift_adaln_single.linear": "av_cross_attn_audio_scale_shift.linear",
}
SD3 = {
    "joint_blocks.0.x_block.attn.qkv": qkv(f"{BLOCK}.attn"),
    "joint_blocks.0.x_block.mlp.fc1": f"{BLOCK}.ff.net.0.proj",
    "t_embedder.mlp.2": "time_text_embed.timestep_embedder.linear_2",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}
Z_IMAGE = {
    "layers.0.attention.qkv": qkv("layers.0.attention"),
    "layers.0.attention.out": "layers.0.attention.to_out.0",
}
MODELS = {
    "wan": (save_wan, "2.1-i2v", "transformer", WAN),
    "sdxl": (save_sd, "sdxl", "unet", UNET),
    "flux": (save_flux, "dev", "transformer", FLUX),
    "flux2": (save_flux, "klein-base", "transformer", FLUX2),
    "ltx": (save_ltx, "0.9.0", "transformer", LTX),
    "ltx2": (save_ltx2, "2.0", "transformer", LTX2),
    "sd3": (save_generic, "sd3", "transformer", SD3),
    "z-image": (save_generic, "z-image", "transformer", Z_IMAGE),
}
# How each tool writes a layer's name, and the ends of its two matrices' names.
TOOLS = {
    "kohya": (lambda layer: f"lora_unet_{layer.replace('.', '_')}", "lora_up", "lora_down"),
    "comfyui": (lambda layer: f"diffusion_model.{layer}", "lora_up", "lora_down"),
    "peft": (lambda layer: f"base_model.model.{layer}", "lora_B", "lora_A"),
    "diffsynth": (lambda layer: layer, "lora_B.default", "lora_A.default"),
}


def make(model, layers, spell, up_name="lora_up", down_name="lora_down"):
    """A LoRA of rank 2 and alpha 3 on `layers`, and what it adds to each parameter."""
    tensors, deltas = {}, {}
    for seed, (layer, paths) in enumerate(layers.items()):
        weights = {f"{path}.weight": model.get_submodule(path).weight for path in paths.split()}
        rows, inputs = [len(weight) for weight in weights.values()], next(iter(weights.values())).shape[1:]
        up, down = factors(sum(rows), inputs, seed)
        tensors[f"{spell(layer)}.alpha"] = torch.tensor(3)
        tensors |= {f"{spell(layer)}.{up_name}.weight": up, f"{spell(layer)}.{down_name}.weight": down}
        delta = 1.5 * (up.flatten(1) @ down.flatten(1)).reshape(-1, *inputs)
        if (
            layer == "final_layer.adaLN_modulation.1"
        ):  # shift then scale, where diffusers has scale then shift
            delta = delta.roll(len(delta) // 2, 0)
        deltas |= zip(weights, delta.split(rows), strict=True)
    return tensors, deltas


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("name", MODELS)
def test_original_and_diffusers_names(name, tool, saved, tmp_path):
    save, form, component, original = MODELS[name]
    folder = saved(save, form)
    for layers in (original, {path: path for paths in original.values() for path in paths.split()}):
        tensors, deltas = make(model_of(folder, component), layers, *TOOLS[tool])
        assert_adds(folder, component, written(tmp_path, tensors), deltas)


@pytest.mark.parametrize(
    ("name", "component", "layer", "path"),
    [
        ("sdxl", "text_encoder", "lora_te1_text_model_encoder_layers_1_mlp_fc1", "layers.1.mlp.fc1"),
        (
            "sdxl",
            "text_encoder_2",
            "lora_te2_text_model_encoder_layers_0_self_attn_q_proj",
            "0.self_attn.q_proj",
        ),
        ("sdxl", "text_encoder_2", "lora_te2_text_projection", "text_projection"),
        ("flux", "text_encoder_2", "lora_te3_encoder_block_0_layer_0_SelfAttention_q", "SelfAttention.q"),
        (
            "flux",
            "text_encoder",
            "text_encoders.clip_l.transformer.text_model.embeddings.position_embedding",
            "position_embedding",
        ),
        ("flux", "text_encoder_2", "text_encoders.t5xxl.transformer.shared", "embed_tokens"),
        ("flux", "transformer", "lora_transformer_transformer_blocks_0_ff_net_2", "ff.net.2"),
        ("flux", "transformer", "double_blocks.0.processor.proj_lora2", "to_add_out"),
        ("ltx2", "connectors", "text_embedding_projection.aggregate_embed", "text_proj_in"),
    ],
)
def test_other_components_and_spellings(name, component, layer, path, saved, tmp_path):
    folder = saved(*MODELS[name][:2])
    model = model_of(folder, component)
    (path,) = (each for each, _ in model.named_modules() if each.endswith(path))
    tensors, deltas = make(model, {layer: path}, str)
    assert_adds(folder, component, written(tmp_path, tensors), deltas)


@pytest.mark.parametrize("name", ["wan", "flux", "ltx", "ltx2"])
def test_a_difference_for_every_parameter_of_the_original_checkpoint(name, saved, tmp_path):
    folder, generator = saved(*MODELS[name][:2]), torch.Generator().manual_seed(0)
    parameters = model_of(folder, "transformer").named_parameters()
    deltas = {path: torch.randn(tensor.shape, generator=generator) for path, tensor in parameters}
    tensors = {}
    for key, delta in getattr(original_names, name.rstrip("2"))(dict(deltas)).items():
        layer, _, last = key.rpartition(".")
        suffix = {"weight": "diff", "bias": "diff_b", "modulation": "diff_m"}.get(last)
        tensors[f"diffusion_model.{layer}.{suffix}" if suffix else f"diffusion_model.{key}.diff"] = delta
    assert_adds(folder, "transformer", written(tmp_path, tensors), deltas)


def test_a_model_without_a_table_borrows_diffusers_names_and_keeps_its_alpha(saved, tmp_path):
    folder = saved(save_generic, "hunyuan-video")
    layers = {
        "double_blocks.0.img_attn_qkv": qkv(f"{BLOCK}.attn"),
        "double_blocks.0.img_mlp.fc2": f"{BLOCK}.ff.net.2",
    }
    tensors, deltas = make(model_of(folder, "transformer"), layers, *TOOLS["comfyui"])
    assert_adds(folder, "transformer", written(tmp_path, tensors), deltas)


def test_the_numbering_of_a_full_size_unet():
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel()  # SD 1's blocks
    targets = Targets(unet)
    for layer, path in {
        "input_blocks_8_1_proj_out": "down_blocks.2.attentions.1.proj_out",
        "input_blocks_9_0_op": "down_blocks.2.downsamplers.0.conv",
        "input_blocks_11_0_in_layers_2": "down_blocks.3.resnets.1.conv1",
        "output_blocks_2_1_conv": "up_blocks.0.upsamplers.0.conv",
        "output_blocks_5_2_conv": "up_blocks.1.upsamplers.0.conv",
        "output_blocks_11_1_proj_in": "up_blocks.3.attentions.2.proj_in",
    }.items():
        want = unet.get_submodule(path)
        ((target, _),) = targets.fit(layer, "weight", Patch(((want.weight.flatten(1),),)))
        assert target.layer is want
