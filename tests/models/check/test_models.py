"""Each model beside its stock pipeline."""

from dataclasses import replace

import pytest
import torch

from models import demo
from models.check import compare, released_wan
from models.check.cases import ModelCase, RequestOverrides, VlmCase, default_request, request_for
from models.check.random_weights import add_weights
from models.check.run import check_case
from models.errors import Refused
from models.families import find_family
from models.families.wan import Wan
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions, Lora
from models.memory.plan import STAGES, plan_single_gpu
from models.memory.stage import Budget
from models.vlm import scheduler
from tests.models.vlm import tiny as tiny_vlm
from tests.tiny.cogvideox import save_cogvideox
from tests.tiny.flux import save_flux
from tests.tiny.generic import save_generic
from tests.tiny.generic_inputs import save_as
from tests.tiny.lora import save_lora
from tests.tiny.ltx import save_ltx
from tests.tiny.ltx2 import save_ltx2
from tests.tiny.magi2 import save_magi2
from tests.tiny.sd import save_sd
from tests.tiny.wan import save_wan

SHORT_TEXT = {"max_sequence_length": 32}
# How to save it, its form, the family's options, and changes to the default request.
MODELS = {
    "wan": (save_wan, "2.1-t2v", {}, {}),
    "wan-i2v": (save_wan, "2.1-i2v", {}, {"scheduler": "FlowMatchEulerDiscreteScheduler", "flow_shift": 7.0}),
    "wan-experts": (save_wan, "2.2-t2v-a14b", {}, {"sigmas": (1.0, 0.7, 0.1), "steps": 3}),
    "cogvideox": (save_cogvideox, "1.5", {}, {}),
    "ltx": (save_ltx, "0.9.1", {}, {"timesteps": (1000, 600, 100), "steps": 3}),
    "ltx-old-distilled": (save_ltx, "0.9.1", {"distilled": True}, {}),
    "ltx-resaved": (save_ltx, "0.9.1", {"condition_pipeline": True}, {}),
    "ltx-distilled": (save_ltx, "0.9.5", {"distilled": True}, {}),
    "ltx2": (save_ltx2, "2.3", SHORT_TEXT, {}),
    "ltx2-distilled": (save_ltx2, "2.0", SHORT_TEXT | {"distilled": True}, {}),
    "flux": (save_flux, "dev", SHORT_TEXT, {"sigmas": (1.0, 0.8, 0.3), "steps": 3}),
    "flux2": (save_flux, "klein-base", SHORT_TEXT, {"negative_prompt": "blue"}),
    "sd": (save_sd, "sdxl-turbo", {}, {}),
    "modular": (save_generic, "sd3-without-t5", {}, {}),
    "whole": (save_generic, "pixart", {}, {}),
}


@pytest.fixture(scope="module")
def folder(saved):
    return lambda name: saved(*MODELS[name][:2])


@pytest.fixture
def case(folder):
    def make(name, size="32x32", **options):
        _, _, family_options, fields = MODELS[name]
        family = find_family(Checkpoint.open(str(folder(name))), options=family_options)
        frames = family.card.grid.nearest(num_frames=5)["num_frames"]
        spec = request_for(
            family, replace(default_request(family), **fields), "cpu", RequestOverrides(size, frames)
        )
        return ModelCase(name, family, dict.fromkeys(STAGES, LoadOptions(threads=1, **options)), spec)

    return make


def failed(result):
    return {(error.output, error.against.split(",")[0]) for error in result.errors if not error.passed}


def assert_compared_and_passed(result):
    assert (result.status, result.failures, result.warnings) == ("ok", [], []), result.errors
    assert {"latents", "pixels"} <= {error.output for error in result.errors if error.limit}


@pytest.mark.parametrize("name", MODELS)
def test_every_family_equals_its_stock_pipeline_in_float32(case, name):
    result = check_case(case(name))
    assert_compared_and_passed(result)
    assert ("sound" in [error.output for error in result.errors]) == name.startswith("ltx2")
    timed = [stage.stage for stage in result.stages if stage.speedup]
    assert timed == (["denoiser"] if name == "whole" else list(STAGES))


# How to save it, its form and kind, the pipeline that its index names, the family, and its first task.
WITH_INPUTS = {
    "flf2v": (save_wan, "2.1-flf2v", {}, None, "auto", "flf2v"),
    "vace": (save_wan, "2.1-vace", {}, None, "auto", "t2v"),
    "fill": (save_flux, "fill", {}, None, "auto", "inpaint"),
    "kontext": (save_flux, "kontext", {}, None, "auto", "t2v"),
    "inpainting": (save_sd, "sd1", {"kind": "inpainting"}, "StableDiffusionPipeline", "auto", "inpaint"),
    "refiner": (save_sd, "sdxl", {"kind": "refiner"}, None, "auto", "i2i"),
    "whole-v2v": (save_wan, "2.1-t2v", {}, "WanVideoToVideoPipeline", "generic", "v2v"),
}


@pytest.mark.parametrize("name", WITH_INPUTS)
def test_a_model_that_takes_inputs_is_compared_with_the_pipeline_for_its_task(saved, name):
    save, form, kind, index, chosen, task = WITH_INPUTS[name]
    folder = saved(save, form, **kind)
    folder = saved(save_as, index, source=folder) if index else folder
    options = SHORT_TEXT if save is save_flux else {}
    family = find_family(Checkpoint.open(str(folder)), chosen, options=options)
    overrides = RequestOverrides("32x16", 5 if save is save_wan else 1, None if name == "refiner" else 2)
    spec = request_for(family, default_request(family), "cpu", overrides)
    assert spec.task == task
    stage_options = dict.fromkeys(STAGES, LoadOptions(threads=1))
    assert_compared_and_passed(check_case(ModelCase(name, family, stage_options, spec)))


@pytest.mark.parametrize(("dtype", "against"), [("fp32", "stock"), ("bf16", "float32")])
def test_a_wrong_sampler_is_caught(monkeypatch, dtype, against):
    """On the demo, since the prompt hardly matters to an untrained model."""
    from models.families.wan import denoise

    family = demo.open_family(Checkpoint.open(str(demo.FOLDER)), {})
    spec = request_for(family, default_request(family), "cpu", RequestOverrides("32x32", 5, 3))
    case = ModelCase("demo", family, dict.fromkeys(STAGES, LoadOptions(dtype=dtype)), spec)
    assert_compared_and_passed(check_case(case))
    guide = denoise.apply_cfg
    monkeypatch.setattr(denoise, "apply_cfg", lambda predictions, scale: guide(predictions, 1.2 * scale))
    result = check_case(case)
    assert result.status == "failed" and ("latents", against) in failed(result)


def test_a_wrong_decoder_is_caught_by_the_pixels(case, monkeypatch):
    from models.families.wan.vae import WanVae

    decode = WanVae.decode_part
    monkeypatch.setattr(WanVae, "decode_part", lambda *given: (part + 0.02 for part in decode(*given)))
    assert failed(check_case(case("wan"))) == {("pixels", "stock")}


def test_half_precision_is_judged_against_float32_at_a_small_size(case):
    """FLUX's stock pipeline draws its noise in bf16, and takes its VAE to be in bf16 too."""
    result = check_case(case("flux", size="144x8", dtype="bf16", vae_dtype="fp32"))
    assert_compared_and_passed(result)
    [error] = [
        error for error in result.errors if (error.output, error.against) == ("latents", "float32, 128x8")
    ]
    assert 1e-4 < error.stock < 0.1 and error.limit == 1.5 * error.stock
    assert (result.settings["size"], result.settings["vae_dtype"]) == ("144x8", "fp32")


def test_loras_and_quantisation_are_applied_to_both_sides(case, folder, tmp_path):
    file = save_lora(folder("wan"), tmp_path, 1, transformer=["to_q", "ffn.net.2"])
    plain = case("wan", quant="int8", loras={"ink": Lora(str(file))})
    assert_compared_and_passed(check_case(replace(plain, spec=replace(plain.spec, lora={"ink": 0.7}))))


def test_a_model_with_no_stock_pipeline_runs_alone(case, tmp_path):
    class Own(Wan):
        def load_text(self, loader):
            return super().load_text(loader)

    wan = case("wan")
    magi2 = find_family(Checkpoint.open(str(save_magi2(tmp_path))))
    spec = request_for(magi2, default_request(magi2), "cpu", RequestOverrides())
    for alone in (replace(wan, family=Own(**vars(wan.family))), replace(wan, family=magi2, spec=spec)):
        result = check_case(alone)
        assert (result.status, result.errors) == ("ok", []) and "ran alone" in result.notes[0]
        assert all(stage.seconds and not stage.stock_seconds for stage in result.stages)
    with pytest.raises(Refused, match="96x64, 64x32"):
        request_for(magi2, spec, "cpu", RequestOverrides("96x32"))


def test_a_reference_too_large_for_the_host_is_left_out_with_a_warning(case, monkeypatch):
    half = case("wan", dtype="bf16")
    room = sum(half.family.weight_bytes(stage, 1, "bf16") for stage in STAGES)
    monkeypatch.setattr(compare, "free_host_bytes", lambda: room)
    result = check_case(half)
    assert result.status == "warning" and "not compared with the float32 reference" in result.warnings[0]
    assert {error.against for error in result.errors} == {"stock"}


def test_the_default_request_is_small_on_a_cpu_and_whole_on_a_gpu(folder):
    family = find_family(Checkpoint.open(str(folder("wan"))))
    specs = [
        request_for(family, default_request(family), device, RequestOverrides()) for device in ("cpu", "cuda")
    ]
    assert [(s.width, s.height, s.num_frames, s.steps) for s in specs] == [
        (128, 128, 9, 4),
        (832, 480, 81, 4),
    ]


def planned(case, device_bytes, **options):
    family = case.family
    size = {name: getattr(case.spec, name) for name in ("width", "height", "num_frames")}
    family.card = replace(family.card, defaults={**family.card.defaults, **size})
    options = LoadOptions("cuda", "bf16", threads=1, offload="auto", **options)
    return replace(case, stage_options=plan_single_gpu(family, options, device_bytes))


def test_on_a_gpu_each_peak_is_the_stages_own_and_nothing_stays(gpu, case):
    before, on_gpu = gpu.allocated(), planned(case("wan"), 24 * 2**30)
    ballast = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    result = check_case(on_gpu)
    del ballast
    assert_compared_and_passed(result)
    assert (result.settings["device"], result.settings["stock_offload"]) == ("cuda", "none")
    for stage in result.stages:
        weights = on_gpu.stage_options[stage.stage].budget.memory.weights
        assert weights <= stage.peak_bytes < 2**28 and weights < stage.planned_bytes
    assert gpu.allocated() == before


@pytest.mark.parametrize(("spare", "offload"), [(1.02, "model"), (0.9, "sequential")])
def test_stock_is_offloaded_until_it_fits(standin, tmp_path, spare, offload):
    files = released_wan.config_files()  # narrowed, but so that the weights still outweigh the activations
    files["text_encoder/config.json"] |= {
        "d_model": 32,
        "d_ff": 32,
        "num_heads": 1,
        "num_layers": 1,
        "vocab_size": 2**17,
    }
    files["transformer/config.json"] |= {
        "text_dim": 32,
        "num_attention_heads": 1,
        "num_layers": 3,
        "ffn_dim": 2**14,
    }
    files["vae/config.json"] |= {"base_dim": 4, "num_res_blocks": 1}
    released_wan.write_configs(files, tmp_path)
    family = find_family(Checkpoint(str(add_weights(tmp_path, "fp32"))))
    spec = request_for(family, default_request(family), "cpu", RequestOverrides("16x16", 1, 1))
    options = LoadOptions("cuda", threads=1)
    ours = compare.run_engines(
        case := ModelCase("demo", family, dict.fromkeys(STAGES, options), spec), [spec]
    )
    weights = [family.weight_bytes(stage, 1, "fp32") for stage in STAGES]
    # With room for all the weights it first runs out of memory; with less it does not try.
    standin.limit = spare * (sum(weights) if offload == "model" else max(weights))
    stock = compare.run_stock(case, [spec], ours.effective)
    assert (stock.offload, standin.live) == (offload, 0)
    assert all(
        error.passed for error in compare.tolerances.float32_errors(*ours.runs, *stock.runs, same_tiles=True)
    )


@pytest.mark.parametrize(("budget", "status"), [(2**30, "warning"), (1, "failed")])
def test_a_peak_above_the_plan_is_reported(standin, case, monkeypatch, budget, status):
    monkeypatch.setattr(compare, "WORKSPACE_BYTES", 0)
    monkeypatch.setattr(compare, "stock_class", lambda *_: None)
    on_gpu = planned(case("wan"), 24 * 2**30)
    vae = on_gpu.stage_options["vae_decoder"]
    too_low = replace(vae.budget.memory, modules=(), activations=lambda *_: 0)
    options = dict.fromkeys(STAGES, replace(vae, budget=None)) | {
        "vae_decoder": replace(vae, budget=Budget(budget, too_low))
    }
    result = check_case(replace(on_gpu, stage_options=options))
    [line] = result.warnings + result.failures
    assert result.status == status and line.startswith("the vae_decoder took")


def test_running_out_of_memory_fails_the_model_with_the_cause(standin, case):
    standin.limit = 1000
    result = check_case(case("wan", device="cuda"))
    assert result.status == "failed" and "memory" in result.failures[0]


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return VlmCase("vlm", tiny_vlm.save("qwen3_vl", tmp_path_factory.mktemp("vlm")), on_gpu=False)


def test_a_vlm_answers_as_generate_does_and_a_wrong_one_is_caught(vlm, monkeypatch):
    result = check_case(vlm)
    assert result.status == "ok" and result.errors[0].limit == 1e-3 and result.stages[0].speedup
    sample = scheduler.sample
    monkeypatch.setattr(scheduler, "sample", lambda samplers, logits: sample(samplers, logits * 1.5))
    assert failed(check_case(vlm)) == {("log-probabilities", "generate")}


def test_a_vlm_with_random_weights_on_a_gpu(gpu, vlm):
    result = check_case(replace(vlm, on_gpu=True, dtype="bf16"), random_weights=True)
    assert (result.status, result.settings["dtype"]) == ("ok", "bfloat16"), result
    assert result.errors and result.stages[0].peak_bytes > 0
