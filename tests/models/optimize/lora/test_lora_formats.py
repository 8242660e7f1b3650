"""Every kind of tensor, and every place for alpha, gives the weights merged by hand, or a refusal."""

import contextlib
import copy
import json
from random import Random

import peft
import pytest
import torch

from models.errors import BadLora
from models.loading.lora.sources import fetch
from models.loading.options import Lora
from models.optimize.lora.merging import patched
from tests.models.optimize.lora.by_hand import CPU, assert_adds, loaded, model_of, written
from tests.tiny.flux import save_flux
from tests.tiny.lora import factors, wan_lora
from tests.tiny.sd import save_sd
from tests.tiny.wan import save_wan

LAYER = "blocks.0.attn1.to_q"
UP, DOWN = factors(48, (48,), 0, rank=4)
PAIR = {f"transformer.{LAYER}.lora_B.weight": UP, f"transformer.{LAYER}.lora_A.weight": DOWN}
KOHYA = {
    "lora_unet_blocks_0_self_attn_q.lora_up.weight": UP,
    "lora_unet_blocks_0_self_attn_q.lora_down.weight": DOWN,
}


@pytest.fixture(scope="module")
def wan(saved):
    return saved(save_wan, "2.1-t2v")


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 3


@pytest.mark.parametrize(
    ("tensors", "metadata", "config", "scale"),
    [
        (PAIR, None, None, 1),
        (PAIR, None, {"r": 4, "lora_alpha": 1}, 1 / 4),
        (PAIR, None, {"r": 4, "lora_alpha": 1, "use_rslora": True}, 1 / 2),
        (
            PAIR,
            {"lora_adapter_metadata": json.dumps({"transformer.r": 4, "transformer.lora_alpha": 8})},
            None,
            2,
        ),
        (
            PAIR,
            {"lora_adapter_metadata": json.dumps({"lora_alpha": 8, "alpha_pattern": {"to_q": 2}})},
            None,
            0.5,
        ),
        (PAIR, {"lora_config": json.dumps({"r": 4, "lora_alpha": 2})}, None, 0.5),
        (PAIR, {"lora_alpha": "12"}, None, 3),
        (PAIR, {"lora_alpha": "384", "lora_rank": "384"}, None, 1),
        (PAIR, {"ss_network_alpha": "2"}, None, 1),
        (KOHYA, {"ss_network_alpha": "2"}, None, 0.5),
        (PAIR | {f"transformer.{LAYER}.alpha": torch.tensor([2.0]).half()}, {"lora_alpha": "12"}, None, 0.5),
    ],
)
def test_alpha_wherever_it_is(wan, tmp_path, tensors, metadata, config, scale):
    path = written(tmp_path, tensors, metadata, config)
    assert_adds(wan, "transformer", path, {f"{LAYER}.weight": scale * UP @ DOWN})


@pytest.mark.parametrize("extra", [{}, {"use_rslora": True}, {"use_dora": True}, {"lora_bias": True}])
def test_what_peft_saves_equals_what_peft_merges(saved, tmp_path, extra):
    folder = saved(save_sd, "sdxl")
    base = model_of(folder, "unet")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4,
        lora_alpha=1,
        target_modules=["to_out.0", "conv1", "time_emb_proj"],
        rank_pattern={"conv1": 2},
        alpha_pattern={r"^mid_block.*time_emb_proj": 6},
        **extra,
    )
    trained = peft.get_peft_model(copy.deepcopy(base), config)
    for name, parameter in trained.named_parameters():
        if "lora_" in name:
            parameter.data += torch.randn_like(parameter) / 8
    trained.save_pretrained(tmp_path)
    before = base.state_dict()
    deltas = {name: t - before[name] for name, t in trained.merge_and_unload().state_dict().items()}
    assert_adds(folder, "unet", tmp_path, {name: delta for name, delta in deltas.items() if delta.any()})


def test_differences_of_biases_norms_and_modulation(wan, tmp_path):
    tensors, deltas = wan_lora(0)
    for name, parameter in {
        "head.diff_m": "scale_shift_table",
        "blocks.1.modulation.diff": "blocks.1.scale_shift_table",
        "blocks.1.self_attn.norm_q.diff": "blocks.1.attn1.norm_q.weight",
        "blocks.1.norm3.diff_b": "blocks.1.norm2.bias",
        "patch_embedding.diff": "patch_embedding.weight",
        "time_projection.1.diff": "condition_embedder.time_proj.weight",
    }.items():
        shape = model_of(wan, "transformer").get_parameter(parameter).shape
        tensors[f"diffusion_model.{name}"] = deltas[parameter] = random(*shape)
    assert_adds(wan, "transformer", written(tmp_path, tensors), deltas)


def test_lycoris_on_a_fused_layer(saved, tmp_path):
    folder, layer = saved(save_flux, "dev"), "lora_unet_double_blocks_0_img_attn_qkv"
    names = [f"transformer_blocks.0.attn.to_{name}.weight" for name in "qkv"]
    weight = torch.cat([model_of(folder, "transformer").get_parameter(name) for name in names])
    (a, b), (c, d), (e, f) = factors(96, (32,), 1), factors(96, (32,), 2), factors(24, (8,), 3)
    w1, magnitude, tuned = random(4, 4), random(96, 1).abs(), weight + a @ b / 2
    for tensors, delta in [
        ({"hada_w1_a": a, "hada_w1_b": b, "hada_w2_a": c, "hada_w2_b": d}, (a @ b) * (c @ d) / 2),
        ({"lokr_w1": w1, "lokr_w2_a": e, "lokr_w2_b": f}, torch.kron(w1, e @ f) / 2),
        ({"lokr_w1": w1, "lokr_w2": e @ f}, torch.kron(w1, e @ f)),
        (
            {"lora_up.weight": a, "lora_down.weight": b, "dora_scale": magnitude},
            magnitude * tuned / tuned.norm(dim=1, keepdim=True) - weight,
        ),
    ]:
        path = written(
            tmp_path, {f"{layer}.{k}": t for k, t in (tensors | {"alpha": torch.tensor(1.0)}).items()}
        )
        assert_adds(folder, "transformer", path, dict(zip(names, delta.chunk(3), strict=True)))


def test_lycoris_on_a_convolution(saved, tmp_path):
    folder, name = saved(save_sd, "sdxl"), "mid_block.resnets.0.conv1.weight"
    up, down, core, wide = random(16, 2, 1, 1), random(2, 16, 1, 1), random(2, 2, 3, 3), random(2, 16, 3, 3)
    weight, magnitude = model_of(folder, "unet").get_parameter(name), random(1, 16, 1, 1).abs()
    tuned = weight + torch.einsum("or,rihw->oihw", up[..., 0, 0], wide)
    for tensors, delta in [
        (
            {"lora_up.weight": up, "lora_mid.weight": core, "lora_down.weight": down},
            torch.einsum("or,rshw,si->oihw", up[..., 0, 0], core, down[..., 0, 0]),
        ),
        (
            {"lokr_w1": random(4, 4), "lokr_w2": random(4, 4, 3, 3)},
            torch.kron(random(4, 4)[..., None, None], random(4, 4, 3, 3)),
        ),
        (
            {"lora_up.weight": up, "lora_down.weight": wide, "dora_scale": magnitude},
            magnitude * tuned / tuned.square().sum((0, 2, 3), keepdim=True).sqrt() - weight,
        ),
    ]:
        path = written(tmp_path, {f"lora_unet_middle_block_0_in_layers_2.{k}": t for k, t in tensors.items()})
        assert_adds(folder, "unet", path, {name: delta})


def test_a_lora_for_another_variant_of_wan(saved, tmp_path):
    folder, narrow = saved(save_wan, "2.2-i2v-a14b"), random(48, 4, 1, 2, 2)
    tensors = {"diffusion_model.patch_embedding.diff": narrow, "blocks.0.cross_attn.k_img.diff_b": random(48)}
    path = written(tmp_path, tensors)
    assert_adds(
        folder, "transformer", path, {"patch_embedding.weight": torch.cat([narrow, *[0 * narrow] * 2], 1)}
    )
    (warning,) = loaded(folder, "transformer", path).warnings
    assert "blocks.0.cross_attn.k_img.diff_b" in warning


def test_a_pickle_and_the_old_attention_processor_names(saved, tmp_path):
    layer, (up, down) = "mid_block.attentions.0.transformer_blocks.0.attn1", factors(16, (16,), 0)
    tensors = {
        f"{layer}.processor.to_out_lora.up.weight": up,
        f"{layer}.processor.to_out_lora.down.weight": down,
    }
    torch.save(tensors, tmp_path / "pytorch_lora_weights.bin")
    assert_adds(saved(save_sd, "sdxl"), "unet", tmp_path, {f"{layer}.to_out.0.weight": up @ down})


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("diffusion_model.blocks.9.diff_m", random(1, 6, 48), "match no layer"),
        ("diffusion_model.blocks.9.cross_attn.k_img.diff_b", random(48), "match no layer"),
        (
            "diffusion_model.blocks.0.self_attn.k.diff_b",
            random(47),
            "47 x 1, and the model's layer is 48 x 1",
        ),
        ("diffusion_model.blocks.0.ffn.0.diff", random(48, 64), "model's layer is 64 x 48"),
        ("diffusion_model.blocks.0.self_attn.k.lora_up.weight", UP, "lacks the tensors"),
        ("diffusion_model.blocks.0.self_attn.k.alpha", torch.tensor(1.0), "lacks the tensors"),
        ("diffusion_model.blocks.0.self_attn.k.oft_blocks", random(4, 4), "no part of a LoRA"),
        ("transformer.proj_out.weight", random(16, 48), "no part of a LoRA"),
        ("lora_te2_text_projection.diff", random(4, 4), "component that this model lacks"),
        ("diffusion_model.head.head.diff_b", torch.full([16], torch.nan), "NaN"),
        ("diffusion_model.head.head.diff_b", torch.ones(16, dtype=torch.int8), "must be floats"),
        (f"transformer.{LAYER}.lora_A.second.weight", DOWN, "one adapter"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_named(wan, tmp_path, name, tensor, cause):
    with pytest.raises(BadLora, match=cause) as refusal:
        loaded(wan, "transformer", written(tmp_path, PAIR | {name: tensor}))
    assert name in str(refusal.value)


def test_tensors_of_any_shape_are_applied_or_refused(wan, tmp_path):
    kinds = [
        "lora_up.weight lora_down.weight lora_mid.weight alpha",
        "lora_up.weight lora_down.weight dora_scale",
        "lora_B.weight lora_A.weight lora_B.bias lora_magnitude_vector",
        "hada_w1_a hada_w1_b hada_w2_a hada_w2_b hada_t1",
        "lokr_w1 lokr_w2_a lokr_w2_b lokr_t2",
        "lokr_w1 lokr_w2 alpha",
        "diff diff_b",
    ]
    shapes = [(), (1,), (48,), (48, 1), (1, 48), (48, 2), (2, 48), (2, 2), (48, 48), (2, 2, 1, 1), (1, 6, 48)]
    choose, applied = Random(0), 0
    for _ in range(400):
        layer, roles = (
            choose.choice([LAYER, "blocks.0.norm3", "patch_embedding"]),
            choose.choice(kinds).split(),
        )
        roles = roles[: choose.randint(1, len(roles))]
        path = written(tmp_path, {f"{layer}.{role}": random(*choose.choice(shapes)) for role in roles})
        with contextlib.suppress(BadLora):
            for target, patch in loaded(wan, "transformer", path).patches:
                assert patched(target, [(patch, 1.0)], CPU, torch.float32).shape == target.shape
                applied += 1
    assert applied


@pytest.mark.parametrize("config", [{"lora_alpha": "much"}, {"lora_alpha": 1, "init_lora_weights": "pissa"}])
def test_a_config_that_cannot_be_followed_is_refused(wan, tmp_path, config):
    with pytest.raises(BadLora, match=r"adapter_config\.json"):
        loaded(wan, "transformer", written(tmp_path, PAIR, config=config))


def test_a_hub_id_or_url_is_found_in_the_cache_with_its_config(tmp_path, monkeypatch):
    commit, repo = "a" * 40, tmp_path / "models--org--ink"
    (snapshot := repo / "snapshots" / commit).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    path = written(snapshot, PAIR, config={"lora_alpha": 1}).rename(snapshot / "adapter_model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for source in ("org/ink", f"https://huggingface.co/org/ink/blob/main/{path.name}"):
        file = fetch("ink", Lora(source))
        assert (file.path, json.loads(file.peft_config)) == (str(path), {"lora_alpha": 1})
