"""Each naming and number format of a component's file gives the weights that were dequantised by hand."""

import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import embedding, linear

from models.loading.components.building import build
from models.loading.components.location import locate
from models.loading.components.matching import match_tensors
from models.loading.components.stored import list_tensors
from models.loading.components.survey import survey
from models.loading.options import LoadOptions
from models.optimize import packed
from models.optimize.quant import dequantize
from tests.models.loading.replacing import loader, other_weights, without_weights
from tests.tiny import original_names as names
from tests.tiny.flux import save_flux
from tests.tiny.generic import save_generic
from tests.tiny.ltx import save_ltx
from tests.tiny.ltx2 import save_ltx2
from tests.tiny.original_names import prefixed
from tests.tiny.sd import save_sd
from tests.tiny.wan import save_wan
from tests.tiny.weight_files import gguf_blocks, save, write

DENOISER = "model.diffusion_model."
WAN, I2V, TI2V = ((save_wan, form) for form in ("2.2-t2v-a14b", "2.1-i2v", "2.2-ti2v"))
FLUX, LTX, LTX2 = (save_flux, "dev"), (save_ltx, "0.9.1"), (save_ltx2, "2.3")
CASES = [
    *(
        (WAN, "transformer", names.wan, "", form)
        for form in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "scale_weight", "Q8_0", "Q4_K", "BF16")
    ),
    (WAN, "transformer_2", names.wan, DENOISER, "weight_scale"),
    (WAN, "transformer", dict, "", "Q6_K"),
    (I2V, "transformer", names.wan, "diffusion_model.", "row_scales"),
    (WAN, "text_encoder", names.wan_t5, "", "bfloat16"),
    (WAN, "text_encoder", names.llama_cpp_t5, "", "Q8_0"),
    (WAN, "vae", names.wan_vae, "", "float16"),
    (TI2V, "vae", names.wan_vae, "", "float32"),
    *((FLUX, "transformer", names.flux, DENOISER, form) for form in ("scale_weight", "row_scales", "Q4_0")),
    (FLUX, "vae", names.ldm_vae, "", "float32"),
    (FLUX, "text_encoder", dict, "text_encoders.clip_l.transformer.text_model.", "float16"),
    (FLUX, "text_encoder_2", dict, "", "scale_weight"),
    (FLUX, "text_encoder_2", names.llama_cpp_t5, "", "Q5_K"),
    ((save_flux, "klein"), "vae", names.ldm_vae, "", "float32"),
    (LTX, "transformer", names.ltx, DENOISER, "Q8_0"),
    (LTX, "vae", names.ltx_vae, "vae.", "bfloat16"),
    (LTX2, "transformer", names.ltx, DENOISER, "weight_scale"),
    (LTX2, "vae", names.ltx_vae, "", "bfloat16"),
    (LTX2, "text_encoder", names.comfy_gemma, "", "scale_weight"),
    ((save_sd, "sdxl"), "unet", dict, "", "Q8_0"),
    ((save_sd, "sdxl"), "vae", names.ldm_vae, "first_stage_model.", "float16"),
    ((save_sd, "sdxl"), "text_encoder_2", names.open_clip, "conditioner.embedders.1.model.", "float16"),
    ((save_generic, "z-image"), "transformer", names.z_image, "", "weight_scale"),
    ((save_generic, "qwen-image"), "transformer", dict, DENOISER, "scale_weight"),
]


def held_bytes(model):
    tensors = {id(t): t for t in model.state_dict(keep_vars=True).values()}.values()
    inner = [[getattr(t, n) for n in t.__tensor_flatten__()[0]] if is_packed(t) else [t] for t in tensors]
    return sum(tensor.nbytes for each in inner for tensor in each)


def is_packed(tensor):
    return isinstance(tensor, packed.PackedWeight)


@pytest.mark.parametrize(("source", "component", "original", "prefix", "form"), CASES)
def test_a_file_gives_its_weights_at_the_planned_size(
    saved, tmp_path, source, component, original, prefix, form
):
    state = other_weights(loader(saved(*source)).model(component))
    path = tmp_path / ("file.gguf" if form.isupper() else "file.safetensors")
    want = write(path, prefixed(prefix, original(state)), form, "t5encoder" if "text" in component else "wan")
    folder = without_weights(saved(*source), tmp_path / "source", component)

    loading = loader(folder, components={component: str(path)})
    model = loading.model(component)
    got = prefixed(prefix, original({key: dequantize(t) for key, t in model.state_dict().items()}))
    assert got.keys() == want.keys()
    assert [key for key in want if "logit_scale" not in key and not torch.equal(got[key], want[key])] == []
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    quantised = form not in ("float32", "float16", "bfloat16", "BF16")
    assert any(map(is_packed, model.parameters())) == quantised
    planned = survey(loading.checkpoint, loading.options)[component]
    assert sum(tensor.bytes("fp32") for tensor in planned.values()) == held_bytes(model)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("source", "component"), [(WAN, "transformer"), (WAN, "text_encoder"), (LTX2, "text_encoder")]
)
def test_half_precision_has_the_dtypes_and_buffers_of_from_pretrained(saved, source, component, dtype):
    folder = saved(*source)
    stock = loader(folder, dtype=dtype).model(component)
    ours = loader(folder, dtype=dtype, components={component: str(folder)}).model(component)
    want, got = (dict([*model.named_parameters(), *model.named_buffers()]) for model in (stock, ours))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_an_all_in_one_file_serves_each_of_its_parts(saved, tmp_path):
    folder = saved(*FLUX)
    layout = {
        "transformer": (DENOISER, names.flux),
        "vae": ("vae.", names.ldm_vae),
        "text_encoder": ("text_encoders.clip_l.transformer.", dict),
        "text_encoder_2": ("text_encoders.t5xxl.transformer.", dict),
    }
    states = {name: other_weights(loader(folder).model(name)) for name in layout}
    everything = {"text_encoders.clip_l.logit_scale": torch.tensor(4.6)}
    for name, (prefix, original) in layout.items():
        everything |= prefixed(prefix, original(states[name]))
    path = save(tmp_path / "all.ckpt", everything)
    loading = loader(folder, components=dict.fromkeys(layout, str(path)))
    for name, state in states.items():
        torch.testing.assert_close(loading.model(name).state_dict(), state, rtol=0, atol=0)


def test_scaled_fp8_in_the_checkpoints_own_folder_gets_its_scales(saved, tmp_path):
    folder = shutil.copytree(saved(*WAN), tmp_path / "source")
    state = other_weights(loader(saved(*WAN)).model("transformer"))
    want = write(folder / "transformer/diffusion_pytorch_model.safetensors", state, "scale_weight")
    loading = loader(folder)
    got = loading.model("transformer").state_dict()
    torch.testing.assert_close({key: dequantize(tensor) for key, tensor in got.items()}, want, rtol=0, atol=0)
    assert loading.effective["transformer_weights"] == "diffusion_pytorch_model.safetensors (scaled F8_E4M3)"
    assert survey(loading.checkpoint, LoadOptions()).keys() == {"transformer"}


def test_a_folder_of_shards_replaces_a_component(saved, tmp_path):
    model = loader(saved(*WAN)).model("transformer")
    state = other_weights(model)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    model.save_pretrained(tmp_path, variant="fp16")
    got = loader(saved(*WAN), components={"transformer_2": str(tmp_path)}).model("transformer_2")
    torch.testing.assert_close(got.state_dict(), state, rtol=0, atol=0)


def test_gemma_from_llama_cpp_encodes_as_the_original(saved, tmp_path):
    stock = loader(saved(*LTX2)).model("text_encoder")
    write(tmp_path / "gemma.gguf", names.llama_cpp_gemma(other_weights(stock)), "F32", "gemma3")
    ours = loader(saved(*LTX2), components={"text_encoder": str(tmp_path / "gemma.gguf")}).model(
        "text_encoder"
    )
    want, got = (model(torch.tensor([[3, 9, 27]]), output_hidden_states=True) for model in (stock, ours))
    torch.testing.assert_close(got.hidden_states, want.hidden_states, rtol=1e-4, atol=1e-4)


def test_shapes_that_gguf_tools_change_are_restored(saved, tmp_path):
    """Some fold a 5-D tensor into four dimensions, and llama.cpp drops Gemma's 64 spare tokens."""
    state = other_weights(loader(saved(*WAN)).model("transformer"))
    folded = {key: t.flatten(0, 1) if t.ndim == 5 else t.squeeze() for key, t in names.wan(state).items()}
    write(tmp_path / "wan.gguf", folded, "F32")
    got = loader(saved(*WAN), components={"transformer": str(tmp_path / "wan.gguf")}).model("transformer")
    torch.testing.assert_close(got.state_dict(), state, rtol=0, atol=0)

    config = loader(saved(*LTX2)).outline("text_encoder").config
    config.text_config.update({"vocab_size": 100, "hidden_size": 32})
    gemma = transformers.Gemma3ForConditionalGeneration(config)
    state = names.llama_cpp_gemma(gemma.state_dict())
    state["token_embd.weight"] = state["token_embd.weight"][:36]
    want = write(tmp_path / "gemma.gguf", state, "Q8_0", "gemma3")["token_embd.weight"]
    tensors = list_tensors(locate("text_encoder", str(tmp_path / "gemma.gguf")))
    match = match_tensors(gemma, tensors, "text_encoder", "LTX2Pipeline")
    rows = build(gemma, match, torch.float32, torch.device("cpu")).get_input_embeddings().weight
    assert torch.equal(embedding(torch.arange(100), rows), torch.cat([want, torch.zeros(64, 32)]))


def test_llama_cpps_order_of_query_and_key_rows_is_undone(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    stock = transformers.MistralModel(transformers.MistralConfig(vocab_size=8, num_hidden_layers=1, **sizes))
    rules = {"post_attention_layernorm": "pre_feedforward_layernorm", "^": "model.language_model."}
    state = {k: t - 1 if "norm" in k else t for k, t in names.renamed(stock.state_dict(), rules).items()}
    state = names.llama_cpp_gemma(state)
    for key in ("blk.0.attn_q.weight", "blk.0.attn_k.weight"):
        state[key] = state[key].reshape(-1, 2, 4, 32).transpose(1, 2).reshape(-1, 32)
    write(tmp_path / "mistral.gguf", state, "F32", "llama")
    tensors = list_tensors(locate("text_encoder", str(tmp_path / "mistral.gguf")))
    ours = build(stock, match_tensors(stock, tensors, "text_encoder", ""), torch.float32, torch.device("cpu"))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    "kind", ["Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"]
)
def test_a_packed_layer_computes_with_the_gguf_packages_values(kind, monkeypatch):
    kind = gguf.GGMLQuantizationType[kind]
    blocks = gguf_blocks(np.random.default_rng(0).normal(size=(5, 512)).astype(np.float32), kind)
    want = torch.from_numpy(gguf.quants.dequantize(blocks, kind))
    weight = packed.PackedWeight(torch.from_numpy(blocks), None, int(kind), (5, 512), torch.float32)
    x, bias, tokens = (
        torch.linspace(-1, 1, 1024).reshape(2, 512),
        torch.arange(5.0),
        torch.tensor([[4, 0, 4]]),
    )
    assert torch.equal(linear(x, weight, bias), linear(x, want, bias))
    assert torch.equal(embedding(tokens, weight), want[tokens])
    assert torch.equal(weight.bfloat16().dequantize(), want.bfloat16())
    monkeypatch.setattr(packed, "UNPACKED_AT_ONCE", 1024)
    torch.testing.assert_close(linear(x, weight, bias), linear(x, want, bias), rtol=1e-4, atol=1e-4)
    with pytest.raises(TypeError, match="in place"):
        weight.add_(1)
