"""LoRAs, quantisation, offload, tiling and compilation, alone and in pairs."""

from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from models.errors import GenerationError, OutOfMemory, SetupError
from models.options import Lora
from models.spec import Spec
from tests.models.parity import TOLERANCE, assert_matches, load, relative_error, run_stock
from tests.tiny.lora import save_lora
from tests.tiny.wan import save_wan

SPEC = Spec("a red circle", 32, 16, 5, 16, 4, guidance_scale=4.0, noise_seed=3, step_dump=True)
WAN = {"num_frames": 5, "guidance_scale": 4.0}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return save_wan("2.2-t2v-a14b", tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="module")
def loras(wan, tmp_path_factory):
    layers = ["to_q", "to_k", "to_v", "ffn.net.2"]
    one, two = (save_lora(wan, tmp_path_factory.mktemp("lora"), seed, transformer=layers) for seed in (1, 2))
    return {"one.v1": Lora(str(one)), "two": Lora(str(two.parent), two.name, "low")}


@pytest.fixture(scope="module")
def plain(wan):
    return load(wan).generate([SPEC])


def error(got, want):
    return relative_error(got.steps[-1], want.steps[-1])


def test_loras_equal_diffusers_own_and_leave_no_trace(wan, loras, plain, ranks):
    stock = diffusers.WanPipeline.from_pretrained(wan)
    stock.load_lora_weights(loras["one.v1"].source, adapter_name="a")
    stock.load_lora_weights(loras["two"].source, adapter_name="b", load_into_transformer_2=True)
    stock.set_adapters(["a", "b"], [0.7, 1.3])
    steps, want = run_stock(stock, SPEC, **WAN)
    both = replace(SPEC, lora={"one.v1": 0.7, "two": 1.3})

    pipeline = load(wan, loras=loras)
    adapted = pipeline.generate([both])
    assert_matches(adapted, steps, want.frames)
    assert error(adapted, plain) > 0.01
    assert error(pipeline.generate([replace(SPEC, lora={"two": 1.3})]), adapted) > 0.01
    assert np.array_equal(pipeline.generate([SPEC]).frames, plain.frames)
    assert np.array_equal(pipeline.generate([both]).frames, adapted.frames)
    for output in ranks.generate((2, 2), wan, [both], loras=loras):
        assert_matches(output, steps, want.frames)


def test_a_lora_that_matches_no_layer_stops_start_up(wan, loras, tmp_path):
    tensors = load_file(loras["one.v1"].source)
    for prefix in ("transformer.elsewhere.", "unet."):
        save_file(
            {k.replace("transformer.", prefix): t for k, t in tensors.items()}, tmp_path / "x.safetensors"
        )
        with pytest.raises(SetupError, match=r"loras\.wrong"):
            load(wan, loras={"wrong": Lora(str(tmp_path / "x.safetensors"))})


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_quant_stores_bytes_and_stays_close(wan, loras, plain, quant, ranks):
    pipeline = load(wan, quant=quant, loras=loras)
    output = pipeline.generate([SPEC])
    block = pipeline.denoiser.loader.modules["transformer_2"].blocks[1]
    assert block.ffn.net[0].proj.weight.qdata.element_size() == 1
    assert output.trace.effective["quant"] == quant
    assert TOLERANCE / 10 < error(output, plain) < 0.05
    assert error(pipeline.generate([replace(SPEC, lora={"one.v1": 1.0})]), output) > 0.01
    assert error(load(wan, quant=quant, dtype="bf16", offload="model").generate([SPEC]), plain) < 0.1
    assert error(ranks.generate((1, 2), wan, [SPEC], quant=quant)[1], output) < TOLERANCE


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_offload_changes_nothing(wan, loras, offload, device):
    """On a CPU the hooks run but have nowhere to move weights to."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    spec, options = replace(SPEC, lora={"two": 1.0}), {"loras": loras, "device": device, "vae_tiling": True}
    pipeline = load(wan, offload=offload, **options)
    output = pipeline.generate([spec])
    assert error(output, load(wan, **options).generate([spec])) < 1e-6
    assert output.trace.effective["offload"] == offload
    for engine in (pipeline.text, pipeline.denoiser, pipeline.vae):
        assert all(p.is_cpu for module in engine.loader.modules.values() for p in module.parameters())


@pytest.mark.parametrize("memory", [{"offload": "sequential"}, {"offload": "model", "quant": "fp8"}])
def test_all_options_together(wan, loras, memory):
    spec = replace(SPEC, width=288, lora={"one.v1": 1.0}, scheduler="DPMSolverMultistepScheduler")
    want = load(wan, loras=loras).generate([spec])
    got = load(wan, loras=loras, dtype="bf16", attention="_native_math", vae_tiling=True, **memory).generate(
        [spec]
    )
    assert TOLERANCE < error(got, want) < 0.05
    assert got.trace.effective.items() >= {"dtype": "bf16", "vae_tiling": True, **memory}.items()


def test_model_offload_holds_one_expert_at_a_time(wan):
    pipeline, moves = load(wan, offload="model"), []
    for name, module in pipeline.denoiser.loader.modules.items():
        module.to = lambda device, name=name: moves.append((name, "out" if device == "cpu" else "in"))
    pipeline.generate([SPEC])
    assert moves == [(name, way) for name in ("transformer", "transformer_2") for way in ("in", "out")]


def test_tiling_equals_stock_and_starts_when_a_decode_does_not_fit(wan):
    spec = replace(SPEC, width=288, num_frames=9, steps=1)
    stock = diffusers.WanPipeline.from_pretrained(wan)
    stock.vae.enable_tiling()
    steps, want = run_stock(stock, spec, num_frames=9, guidance_scale=4.0)
    assert_matches(load(wan, vae_tiling=True).generate([spec]), steps, want.frames)

    def fail_on_whole_later_frames(_, args):
        if args[0].shape[-1] == 288 and args[0].shape[2] > 1:
            failures.append(1)
            raise torch.OutOfMemoryError

    def cramped(**options):
        pipeline = load(wan, **options)
        pipeline.vae.loader.modules["vae"].decoder.conv_out.register_forward_pre_hook(
            fail_on_whole_later_frames
        )
        return pipeline

    failures, pipeline = [], cramped()
    first, second = pipeline.generate([spec]), pipeline.generate([spec])
    assert np.array_equal(first.frames[:, 1:], second.frames[:, 1:])  # frame 0 had already gone out
    assert_matches(second, steps, want.frames)
    assert len(failures) == 1
    assert first.trace.effective["vae_tiling"] is True
    assert pipeline.generate([SPEC]).trace.effective["vae_tiling"] is False
    with pytest.raises(OutOfMemory, match="vae_decoder ran out of memory"):
        cramped(vae_tiling=False).generate([spec])


def test_an_attention_backend_is_applied_or_refused(wan, loras, plain):
    output = load(wan, attention="_native_math", loras=loras).generate([SPEC])
    assert output.trace.effective["attention"] == "_native_math"
    assert 0 < error(output, plain) < TOLERANCE
    with pytest.raises(SetupError, match=r"unknown; valid: auto, .*native"):
        load(wan, attention="quick")
    with pytest.raises(SetupError, match="does not run on this cpu"):
        load(wan, attention="flash")


@pytest.mark.parametrize(
    ("stage", "component", "cause"),
    [("text", "text_encoder", "text encoder"), ("denoiser", "transformer", "step 1"), ("vae", "vae", "VAE")],
)
def test_nan_is_an_error_that_names_its_stage(wan, stage, component, cause):
    pipeline = load(wan)
    for parameter in getattr(pipeline, stage).loader.modules[component].parameters():
        parameter.fill_(torch.nan)
    with pytest.raises(GenerationError, match=f"{cause} produced NaN"):
        pipeline.generate([SPEC])


def test_the_default_negative_is_reused_only_when_asked(wan, plain):
    pipeline = load(wan, cache_negative=True)
    output = pipeline.generate([SPEC])
    assert (plain.report.notes[0].cache, output.report.notes[0].cache) == ([], ["fixed_negative_embedding"])
    assert error(output, plain) < TOLERANCE
    for other in (replace(SPEC, negative_prompt="blue"), replace(SPEC, guidance_scale=1.0)):
        assert pipeline.generate([other]).report.notes[0].cache == []


@pytest.mark.slow
def test_compiled_blocks_match(wan, plain):
    from models.checkpoint import Checkpoint
    from models.families import find_family
    from models.local import LocalPipeline
    from models.options import LoadOptions

    family = find_family(Checkpoint.open(str(wan)))
    family.card = replace(family.card, defaults={**family.card.defaults, "width": 32, "height": 16, **WAN})
    torch._dynamo.utils.counters.clear()
    output = LocalPipeline(family, LoadOptions(threads=1, compile=True)).generate([SPEC])
    assert output.trace.effective["compile"] is True
    assert error(output, plain) < TOLERANCE
    # Both experts and all blocks share graphs: one for the first block and one for the rest, per text length.
    assert 0 < torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 4
