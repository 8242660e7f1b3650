"""Merged LoRAs and those of `lora_dir` in the engines: with quant, offload, compilation and several ranks."""

import gc
import hashlib
import os
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from models.errors import LoraChanged, Refused, SetupError
from models.loading.checkpoint import Checkpoint
from models.loading.components.survey import survey
from models.loading.lora.folder import pin
from models.loading.options import LoadOptions, Lora, LoraDir
from models.spec import Spec
from tests.models.loading.replacing import replacements
from tests.models.parity import TOLERANCE, load, relative_error, shared
from tests.tiny.lora import factors, merged_by_hand, wan_lora
from tests.tiny.wan import save_wan

SPEC = Spec("a red circle", 32, 16, 5, 16, 4, guidance_scale=4.0, noise_seed=3, step_dump=True)
INK = replace(SPEC, lora={"ink": 0.7})
TEXT_LAYER = "encoder.block.0.layer.0.SelfAttention.v"


@pytest.fixture(scope="module")
def wan(saved):
    return saved(save_wan, "2.2-t2v-a14b")


@pytest.fixture(scope="module")
def root(wan, tmp_path_factory):
    """The LoRA "ink", for both experts and the text encoder, and the model with it merged in by hand."""
    root = tmp_path_factory.mktemp("ink")
    (root / "both").mkdir()
    (tensors, deltas), (up, down) = wan_lora(0), factors(32, (32,), 0)
    tensors |= {
        f"text_encoder.{TEXT_LAYER}.lora_B.weight": up,
        f"text_encoder.{TEXT_LAYER}.lora_A.weight": down,
    }
    save_file(tensors, root / "both/ink.safetensors")
    text = {f"{TEXT_LAYER}.weight": up @ down}
    merged_by_hand(wan, root / "by_hand", 0.7, transformer=deltas, transformer_2=deltas, text_encoder=text)
    return root


def merging(root):
    return {"ink": Lora(str(root / "both/ink.safetensors"), expert="both", merge=True, strength=0.7)}


def folder_of(path, max_bytes=2**20):
    return LoraDir(str(path), max_bytes, two_experts=True)


def error(got, want):
    return relative_error(got.steps[-1], want.steps[-1])


@pytest.mark.parametrize("quant", [None, "int8"])
def test_a_merged_lora_is_in_the_weights_before_they_are_quantised(wan, root, quant):
    pipeline, want = load(wan, loras=merging(root), quant=quant), shared(root / "by_hand", quant=quant)
    output = pipeline.generate([SPEC])
    assert (
        error(output, want.generate([SPEC])) < TOLERANCE < error(output, shared(wan).generate([SPEC])) / 100
    )
    layer = pipeline.denoiser.loader.modules["transformer_2"].blocks[1].attn1.to_v
    assert (hasattr(layer.weight, "qdata"), len(layer._forward_hooks)) == (bool(quant), 0)
    sha256 = hashlib.sha256((root / "both/ink.safetensors").read_bytes()).hexdigest()
    assert (
        output.trace.effective.items()
        >= {"merged_loras": {"ink": 0.7}, "lora_sha256": {"ink": sha256}}.items()
    )


def test_a_folder_lora_equals_the_merge_on_every_rank_and_leaves_no_trace(wan, root, ranks):
    want, options = shared(root / "by_hand").generate([SPEC]), {"lora_dir": folder_of(root)}
    for output in ranks.generate((2, 2), wan, [INK], **options):
        assert error(output, want) < TOLERANCE
    pipeline = shared(wan, **options)
    assert error(pipeline.generate([INK]), want) < TOLERANCE
    assert error(pipeline.generate([SPEC]), shared(wan).generate([SPEC])) == 0


@pytest.mark.parametrize("quant", [None, "fp8"])
@pytest.mark.parametrize("offload", ["none", "model", "sequential"])
def test_with_offload_and_quant(gpu, wan, root, offload, quant):
    want, options = (
        shared(root / "by_hand").generate([SPEC]),
        {"device": "cuda", "offload": offload, "quant": quant},
    )
    tolerance = 0.05 if quant else TOLERANCE
    assert error(load(wan, loras=merging(root), **options).generate([SPEC]), want) < tolerance
    pipeline = load(wan, lora_dir=folder_of(root), **options)
    plain = pipeline.generate([SPEC])
    gc.collect()
    before = gpu.allocated()
    assert error(pipeline.generate([INK]), want) < tolerance < error(plain, want)
    assert (gpu.allocated() > before) == (offload == "none")
    assert error(pipeline.generate([SPEC]), plain) == 0
    assert gpu.allocated() == before


def test_dora_on_quantised_layers(wan, tmp_path):
    tensors, _ = wan_lora(0)
    tensors["diffusion_model.blocks.1.self_attn.v.dora_scale"] = torch.full((48, 1), 3.0)
    save_file(tensors, tmp_path / "ink.safetensors")
    want = load(wan, lora_dir=folder_of(tmp_path)).generate([INK])
    assert error(load(wan, lora_dir=folder_of(tmp_path), quant="int8").generate([INK]), want) < 0.01


def test_a_replaced_denoiser_is_merged_into_unless_its_file_is_quantised(wan, root, tmp_path):
    files, reference = replacements(wan, tmp_path, {"transformer_2": "Q8_0"})
    with pytest.raises(SetupError, match=r"merge cannot be combined .* defaults\.lora"):
        survey(Checkpoint.open(str(wan)), LoadOptions(components=files, loras=merging(root)))  # as plan does
    want = load(reference, loras=merging(root)).generate([SPEC])
    assert error(load(wan, components=files, lora_dir=folder_of(root)).generate([INK]), want) < TOLERANCE
    unquantised = {"transformer_2": str(next((reference / "transformer_2").glob("*.safetensors")))}
    assert error(load(wan, components=unquantised, loras=merging(root)).generate([SPEC]), want) < TOLERANCE


def test_the_cache_is_bounded_and_a_request_gets_the_bytes_it_was_pinned_to(wan, tmp_path):
    for seed, name in enumerate("abc"):
        save_file(wan_lora(seed)[0], tmp_path / f"{name}.safetensors")
    folder = folder_of(tmp_path, 6000)  # each has 2,692 bytes of tensors
    pipeline, held = load(wan, lora_dir=folder), []
    specs = {n: replace(SPEC, lora={n: 1.0}, lora_files=pin(folder, [n], "fp32")) for n in "abc"}
    outputs = {}
    for name, spec in specs.items():
        outputs[name] = pipeline.generate([spec])
        (lora,) = pipeline.denoiser._adapters.prepare(spec)
        held.append(weakref.ref(lora.patches[0][1]))
    del lora
    assert [patch() is not None for patch in held] == [False, True, True]
    with pytest.raises(Refused, match="lora_dir_gib allows"):
        pin(folder, "abc", "fp32")

    for name in "ac":
        save_file(wan_lora(9)[0], tmp_path / f"{name}.safetensors")
    assert error(pipeline.generate([specs["c"]]), outputs["c"]) == 0
    with pytest.raises(LoraChanged):
        pipeline.generate([specs["a"]])
    assert replace(specs["c"], lora_files=pin(folder, "c", "fp32")).batch_key() != specs["c"].batch_key()


def test_only_regular_files_are_loras(tmp_path):
    os.mkfifo(tmp_path / "pipe.safetensors")
    with pytest.raises(Refused, match="no longer in lora_dir"):
        pin(folder_of(tmp_path), ["pipe"], "fp32")


def test_a_second_expert_that_the_model_lacks_stops_start_up(saved, root):
    with pytest.raises(SetupError, match=r"loras\.ink.*one expert"):
        load(saved(save_wan, "2.1-t2v"), loras=merging(root))
