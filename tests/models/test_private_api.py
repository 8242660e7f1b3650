"""Fails when a library changes something private that models/ relies on, or when a new use goes unlisted."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from diffusers.models import modeling_utils
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d
from torch.nn.attention import SDPBackend
from torch.nn.functional import linear

from models import private_api

ROOT = Path(private_api.__file__).parent
LIBRARIES = ("torch", "diffusers", "transformers", "accelerate", "peft", "torchao")
DOCUMENTED_MODULES = {
    *("diffusers.guiders", "diffusers.image_processor", "diffusers.video_processor"),
    *("transformers.utils", "transformers.video_utils"),
}
SOURCES = {
    path.relative_to(ROOT).as_posix(): list(ast.walk(ast.parse(path.read_text())))
    for path in ROOT.rglob("*.py")
    if path.name != "private_api.py"
}
IMPORTS = [
    (node.module, alias.name)
    for nodes in SOURCES.values()
    for node in nodes
    if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in LIBRARIES
    for alias in node.names
]
# The leading parameters of the internal helpers that we call with positional arguments.
PARAMETERS = {
    "apply_image_conditioning_crf": "image crf",
    "apply_interleaved_rotary_emb": "x freqs",
    "apply_rotary_emb": "x freqs_cis",
    "apply_split_rotary_emb": "x freqs",
    "attention_backend": "backend",
    "bytes_to_unicode": "",
    "calculate_shift": "image_seq_len base_seq_len max_seq_len base_shift max_shift",
    "compute_empirical_mu": "image_seq_len num_steps",
    "convert_open_clip_checkpoint": "text_model checkpoint",
    "dispatch_attention_fn": "query key value attn_mask dropout_p is_causal scale",
    "get_3d_rotary_pos_embed": "embed_dim crops_coords grid_size temporal_size",
    "get_resize_crop_region_for_grid": "src tgt_width tgt_height",
    "get_response_template": "processor config",
    "linear_quadratic_schedule": "num_steps",
    "patchify": "x patch_size",
    "randn_tensor": "shape generator device",
    "rescale_noise_cfg": "noise_cfg noise_pred_text guidance_rescale",
    "set_weights_and_activate_adapters": "model adapter_names weights",
    "unpatchify": "x patch_size",
}


def foreign_private_names(nodes):
    """The underscored attributes and modules that a file uses and does not define."""
    used, own = set(), set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            (own if ast.unparse(node.value) in ("self", "super()") else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used.update(node.module.split("."), (alias.name for alias in node.names))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in (
            "getattr",
            "hasattr",
            "setattr",
        ):
            used.add(str(getattr(node.args[1], "value", "")))
    return {name for name in used - own if re.match(r"_[a-z]|__tensor_", name)}


def test_every_private_use_is_listed():
    found = {(name, path) for path, nodes in SOURCES.items() for name in foreign_private_names(nodes)}
    listed = private_api.USED_IN_PLACE
    assert {(name, path) for name, path in found if not path.startswith(listed.get(name, "/"))} == set()
    assert {name for name, _ in found} == listed.keys()
    submodules = {module for module, _ in IMPORTS if module.startswith(("diffusers.", "transformers."))}
    assert submodules - DOCUMENTED_MODULES == set(private_api.INTERNAL_MODULES)


@pytest.mark.parametrize("module", private_api.INTERNAL_MODULES)
def test_internal_helpers_keep_their_parameters(module):
    names = {name for source, name in IMPORTS if source == module}
    assert names
    for name in names:
        helper = getattr(importlib.import_module(module), name)
        if inspect.isfunction(helper):
            expected = PARAMETERS[name].split()
            assert list(inspect.signature(helper).parameters)[: len(expected)] == expected, name


@pytest.mark.parametrize(
    "kernel", ["flash_attention", "flash_attention_for_cpu", "cudnn_attention", "efficient_attention"]
)
def test_attention_kernels_return_the_log_sum_exp_second(kernel):
    schema = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}").default._schema
    arguments = [argument.name for argument in schema.arguments]
    assert arguments[:3] == ["query", "key", "value"]
    assert "flash" in kernel or arguments[3:5] == ["attn_bias", "compute_log_sumexp"]
    assert schema.returns[1].name.replace("_", "") == "logsumexp"


def test_torch_names_the_attention_kernel_that_it_would_choose():
    q = torch.zeros(1, 2, 8, 16)
    assert SDPBackend(torch._fused_sdp_choice(q, q, q)) == SDPBackend.FLASH_ATTENTION


def test_onednn_computes_a_linear_layer_from_plain_and_packed_weights():
    assert torch.backends.mkldnn.is_available() == private_api.HAS_ONEDNN_LINEAR
    if private_api.HAS_ONEDNN_LINEAR:
        x, weight = torch.rand(2, 8, 8, generator=torch.Generator().manual_seed(0))
        for form in (weight, private_api.onednn_weight(weight)):
            torch.testing.assert_close(private_api.onednn_linear(x, form, x[0]), linear(x, weight, x[0]))


def test_diffusers_plan_gives_each_layers_dimension_and_fused_parts():
    with torch.device("meta"):
        layers = private_api.tensor_parallel_layers(diffusers.FluxTransformer2DModel(num_layers=1))
    assert layers["transformer_blocks.0.attn.to_q"] == (0, (3072,))
    assert layers["single_transformer_blocks.37.proj_out"] == (1, (3072, 12288))
    assert private_api.tensor_parallel_layers(torch.nn.Linear(2, 2)) == {}


def test_transformers_computes_positions_for_generation():
    method = transformers.GenerationMixin._prepare_position_ids_for_generation
    assert list(inspect.signature(method).parameters) == ["self", "inputs_tensor", "model_kwargs"]


def test_sdxl_inpainting_encodes_its_picture_in_one_method():
    method = diffusers.StableDiffusionXLInpaintPipeline._encode_vae_image
    assert list(inspect.signature(method).parameters) == ["self", "image", "generator"]


def test_pytree_maps_over_nested_tensors():
    from torch.utils._pytree import tree_map_only

    assert tree_map_only(torch.Tensor, len, {"a": [torch.ones(3), "b"]}) == {"a": [3, "b"]}


def test_a_quantised_weight_is_rebuilt_from_its_plain_tensors():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layer = torch.nn.Linear(32, 32, bias=False).requires_grad_(False)
    quantize_(layer, Int8WeightOnlyConfig(set_inductor_config=False))
    weight, x = layer.weight, torch.ones(1, 32)
    names, context = weight.__tensor_flatten__()
    parts = {name: getattr(weight, name).clone() for name in names}
    rebuilt = type(weight).__tensor_unflatten__(parts, context, weight.shape, weight.stride())
    assert torch.equal(linear(x, rebuilt), layer(x))


def test_the_compiler_has_a_recompile_limit_and_one_base_error():
    from torch.fx.experimental import _config as shapes

    # Each refuses a setting that it does not have.
    with (
        torch._dynamo.config.patch(recompile_limit=8, specialize_float=False),
        shapes.patch(use_duck_shape=True),
    ):
        private_api.configure_compiler(9)
        assert torch._dynamo.config.recompile_limit == 9

    def failing_backend(graph, inputs):
        raise RuntimeError("no compiler")

    with pytest.raises(private_api.compile_error(), match="no compiler"):
        torch.compile(lambda x: x + 1, backend=failing_backend)(torch.ones(1))


def test_a_compiler_cache_that_the_user_chose_is_told_from_the_default(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert not private_api.compiler_cache_is_default()
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    assert private_api.compiler_cache_is_default()
    assert private_api.compiler_cache_is_default(), "torch has set the variable by now"


def test_replacing_a_parameter_and_a_buffer():
    norm = torch.nn.BatchNorm1d(2)
    weight, mean = torch.nn.Parameter(torch.ones(2)), torch.ones(2)
    private_api.replace_tensor(norm, "weight", weight)
    private_api.replace_tensor(norm, "running_mean", mean)
    assert dict(norm.named_parameters())["weight"] is weight
    assert dict(norm.named_buffers())["running_mean"] is mean


def test_diffusers_class_attributes():
    assert list(private_api.repeated_block_names(diffusers.WanTransformer3DModel)) == ["WanTransformerBlock"]
    assert "safety_checker" in private_api.optional_components(diffusers.StableDiffusionPipeline)
    assert private_api.causal_padding(WanCausalConv3d(1, 1, 3, padding=(1, 3, 4))) == (2, 3, 4)


def test_pipelines_and_models_report_the_execution_device():
    pipeline, model, device = diffusers.DiffusionPipeline(), torch.nn.Linear(1, 1), torch.device("meta")
    assert isinstance(diffusers.DiffusionPipeline._execution_device, property)
    private_api.set_execution_device(pipeline, device, [model])
    assert pipeline._execution_device == device

    class Plain(diffusers.DiffusionPipeline):
        def __init__(self, unet):
            self.register_modules(unet=unet)

    assert Plain(model)._execution_device == device  # through the module's hook alone


def test_diffusers_reads_its_parallel_loading_switch_at_each_load(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_ENABLE_PARALLEL_LOADING", raising=False)
    diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2).save_pretrained(tmp_path)
    before = modeling_utils.HF_ENABLE_PARALLEL_LOADING
    with (
        private_api.parallel_shard_loading(True),
        pytest.raises(NotImplementedError, match="Parallel loading"),
    ):
        diffusers.AutoencoderKL.from_pretrained(tmp_path, low_cpu_mem_usage=False)
    assert before == modeling_utils.HF_ENABLE_PARALLEL_LOADING
