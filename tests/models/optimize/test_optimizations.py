"""LoRAs, quantisation, offload and tiling, alone and in pairs."""

from dataclasses import replace
from itertools import groupby

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from models.errors import GenerationError, OutOfMemory, SetupError
from models.loading.options import Lora
from models.memory.stage import Budget, StageMemory
from models.spec import Spec
from tests.gpu.standin import standin_gpu
from tests.models.parity import TOLERANCE, assert_matches, load, picture, relative_error, run_stock, shared
from tests.tiny.lora import save_lora
from tests.tiny.wan import save_wan

SPEC = Spec("a red circle", 32, 16, 5, 16, 4, guidance_scale=4.0, noise_seed=3, step_dump=True)
WAN = {"num_frames": 5, "guidance_scale": 4.0}


@pytest.fixture(scope="module")
def wan(saved):
    return saved(save_wan, "2.2-t2v-a14b")


@pytest.fixture(scope="module")
def loras(wan, tmp_path_factory):
    layers = ["to_q", "to_k", "to_v", "ffn.net.2"]
    one, two = (save_lora(wan, tmp_path_factory.mktemp("lora"), seed, transformer=layers) for seed in (1, 2))
    return {"one.v1": Lora(str(one)), "two": Lora(str(two.parent), two.name, "low")}


@pytest.fixture(scope="module")
def plain(wan):
    return shared(wan).generate([SPEC])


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
    assert error(load(wan, quant=quant, dtype="bf16").generate([SPEC]), plain) < 0.1
    assert error(ranks.generate((1, 2), wan, [SPEC], quant=quant)[1], output) < TOLERANCE


@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_offload_changes_nothing_and_leaves_the_gpu_empty(gpu, wan, loras, offload):
    spec, options = replace(SPEC, lora={"two": 1.0}), {"loras": loras, "device": "cuda", "vae_tiling": True}
    want, before = load(wan, **options).generate([spec]), gpu.allocated()
    pipeline = load(wan, offload=offload, **options)
    output = pipeline.generate([spec])
    assert error(output, want) == 0
    assert np.array_equal(output.frames, want.frames)
    forms = {"offload": offload, "text_encoder_offload": offload, "vae_offload": "model"}
    assert output.trace.effective.items() >= forms.items()
    for engine in (pipeline.text, pipeline.denoiser, pipeline.vae):
        assert all(p.is_pinned() for module in engine.loader.modules.values() for p in module.parameters())
    assert gpu.allocated() - before <= 1024  # the VAE's latent mean and deviation


def _with_and_without_offload(mesh, folder):
    with standin_gpu():
        return [load(folder, mesh, device="cuda", offload=o).generate([SPEC]) for o in ("sequential", "none")]


@pytest.mark.parametrize("layout", [(1, 2), (1, 1, 2)], ids=["ulysses", "ring"])
def test_offload_changes_nothing_on_several_ranks(wan, ranks, plain, layout):
    for got, want in ranks.run(layout, _with_and_without_offload, wan):
        assert got.trace.effective["offload_bytes_per_step"] > 0
        assert error(got, want) == 0
        assert error(got, plain) < TOLERANCE


def test_a_stage_on_the_cpu_reports_no_offload(wan):
    effective = load(wan, offload="sequential").generate([SPEC]).trace.effective
    assert [effective[key] for key in ("offload", "text_encoder_offload", "vae_offload")] == ["none"] * 3


@pytest.mark.parametrize(
    "memory", [{"offload": "sequential", "quant": "int8"}, {"offload": "model", "quant": "fp8"}]
)
def test_all_options_together(gpu, wan, loras, memory):
    spec = replace(SPEC, width=288, lora={"one.v1": 1.0}, scheduler="DPMSolverMultistepScheduler")
    want = shared(wan, loras=loras).generate([spec])
    options = {"device": "cuda", "dtype": "bf16", "attention": "_native_math", "vae_tiling": True}
    got = load(wan, loras=loras, **options, **memory).generate([spec])
    assert TOLERANCE < error(got, want) < 0.05
    assert got.trace.effective.items() >= {"dtype": "bf16", "vae_tiling": True, **memory}.items()


def test_a_lora_with_biases_loads_on_quantised_layers(wan, loras, plain, tmp_path):
    tensors = load_file(loras["one.v1"].source)
    ups = {name: t for name, t in tensors.items() if name.endswith("lora_B.weight")}
    tensors |= {name.replace(".weight", ".bias"): torch.full([len(t)], 0.1) for name, t in ups.items()}
    save_file(tensors, tmp_path / "biased.safetensors")
    options = {"loras": {"biased": Lora(str(tmp_path / "biased.safetensors"))}}
    spec = replace(SPEC, lora={"biased": 1.0})
    want = load(wan, **options).generate([spec])
    assert error(want, shared(wan, loras=loras).generate([replace(SPEC, lora={"one.v1": 1.0})])) > 1e-3
    assert error(load(wan, quant="int8", **options).generate([spec]), want) < error(plain, want) / 2


@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_offload_holds_one_expert_at_a_time(gpu, wan, offload):
    pipeline, seen = load(wan, device="cuda", offload=offload), []
    experts = pipeline.denoiser.loader.modules

    def note(*_):
        seen.append([name for name, module in experts.items() if any(p.is_cuda for p in module.parameters())])

    for module in experts.values():
        module.proj_out.register_forward_hook(note)
    pipeline.generate([SPEC])
    assert [names for names, _ in groupby(seen)] == [["transformer"], ["transformer_2"]]


WIDE = replace(SPEC, width=288, num_frames=9, steps=1)


def test_tiling_equals_stock_and_follows_the_budget(wan):
    stock = diffusers.WanPipeline.from_pretrained(wan)
    stock.vae.enable_tiling()
    steps, want = run_stock(stock, WIDE, num_frames=9, guidance_scale=4.0)
    assert_matches(load(wan, vae_tiling=True).generate([WIDE]), steps, want.frames)

    memory = StageMemory((), lambda spec, batch, tiled: spec.width * batch, can_tile=True)
    tight, enough = (load(wan, budget=Budget(size, memory)) for size in (WIDE.width - 1, WIDE.width))
    assert_matches(tight.generate([WIDE]), steps, want.frames)
    assert tight.generate([SPEC]).trace.effective["vae_tiling"] is False
    assert enough.generate([WIDE]).trace.effective["vae_tiling"] is False


def cramp(part, failures, applies):
    """Makes `part` run out of memory `failures` times, on the inputs that `applies` to."""
    left = iter(range(failures))

    def fail(_, args):
        if applies(args[0]) and next(left, None) is not None:
            raise torch.OutOfMemoryError

    return part.register_forward_pre_hook(fail)


def test_a_decode_that_runs_out_of_memory_is_tried_again_and_only_then_tiled(wan, monkeypatch):
    monkeypatch.setattr("models.engines.vae.RETRY_PAUSES_S", (0, 0))
    whole, tiled = shared(wan).generate([WIDE]), load(wan, vae_tiling=True).generate([WIDE])
    assert not np.array_equal(whole.frames, tiled.frames)

    def cramped(pipeline, failures):
        last = pipeline.vae.loader.modules["vae"].decoder.conv_out
        with cramp(last, failures, lambda x: x.shape[-1] == 288 and x.shape[2] > 1):  # whole, later frames
            return pipeline.generate([WIDE])

    pipeline = load(wan)
    assert np.array_equal(cramped(pipeline, 2).frames, whole.frames)
    fallen_back = cramped(pipeline, 3)
    assert fallen_back.trace.effective["vae_tiling"] is True
    assert np.array_equal(fallen_back.frames[:, 1:], tiled.frames[:, 1:])  # frame 0 had already gone out
    assert np.array_equal(pipeline.generate([WIDE]).frames, whole.frames)
    with pytest.raises(OutOfMemory, match="vae_decoder ran out of memory"):
        cramped(load(wan, vae_tiling=False), 3)


def test_a_picture_is_encoded_in_tiles_only_if_it_would_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("models.engines.vae.RETRY_PAUSES_S", (0, 0))
    folder, spec = save_wan("2.1-i2v", tmp_path), replace(WIDE, task="i2v", num_frames=5)

    def encode(engine):
        encoded = engine.encode([spec], [picture()])
        return encoded.trace.effective["vae_encode_tiling"], encoded.pictures[0]["latents"].data.tobytes()

    engine = load(folder, vae_tiling=True).vae
    whole = encode(engine)
    with cramp(engine.loader.modules["vae"].encoder, 3, lambda x: x.shape[-1] == 288):
        tiled = encode(engine)
    assert (whole[0], tiled[0]) == (False, True)
    assert whole[1] != tiled[1]
    assert encode(engine) == whole
    tight = Budget(1, StageMemory((), lambda spec, batch, tiled: spec.width, can_tile=True))
    assert encode(load(folder, budget=tight).vae) == tiled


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


def test_the_default_negative_is_reused_only_when_asked(gpu, wan):
    pipeline = load(wan, device="cuda", cache_negative=True)
    spec = replace(SPEC, negative_prompt=pipeline.text.card.defaults.get("negative_prompt"))
    output, plain = pipeline.generate([spec]), load(wan, device="cuda").generate([spec])
    assert (plain.report.notes[0].cache, output.report.notes[0].cache) == ([], ["fixed_negative_embedding"])
    assert error(output, plain) < TOLERANCE
    for other in (replace(spec, negative_prompt="blue"), replace(spec, guidance_scale=1.0)):
        assert pipeline.generate([other]).report.notes[0].cache == []
