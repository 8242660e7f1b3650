"""`timesteps` and `sigmas` against the stock pipelines, and FastWan's DMD sampling."""

import inspect
import json
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch

from models.spec.custom_schedules import count_steps
from models.spec.scheduler_names import FLOW_EULER, FLOW_LCM
from tests.models.families.image_parity import open_family, request, stock
from tests.models.parity import TOLERANCE, assert_matches, relative_error, shared
from tests.tiny.flux import save_flux
from tests.tiny.generic import save_generic
from tests.tiny.ltx import save_ltx
from tests.tiny.ltx2 import save_ltx2
from tests.tiny.sd import save_sd
from tests.tiny.wan import save_wan

SIGMAS, TIMESTEPS = {"sigmas": (1.0, 0.8, 0.3)}, {"timesteps": (990.0, 700.0, 250.0)}
EULER_SIGMAS = {"sigmas": (14.0, 3.0, 0.5, 0.0)}
CLIP = {"width": 64, "height": 32, "num_frames": 5, "fps": 25}
STILL = {"width": 32, "height": 16}
LTX2_CLIP = CLIP | {"fps": 24, "audio_guidance_scale": 7.0}
# The saver, the form, the request's fields, and whether the stock call can take the schedule itself.
CASES = {
    "wan-unipc": (save_wan, "2.2-t2v-a14b", CLIP | SIGMAS, False),
    "wan-euler": (save_wan, "2.2-t2v-a14b", CLIP | TIMESTEPS | {"scheduler": FLOW_EULER}, False),
    "flux-sigmas": (save_flux, "dev", STILL | SIGMAS, True),
    "flux-timesteps": (save_flux, "dev", STILL | TIMESTEPS, False),
    "klein": (save_flux, "klein-base", STILL | SIGMAS, True),
    "sdxl-sigmas": (save_sd, "sdxl", STILL | EULER_SIGMAS, True),
    "sdxl-timesteps": (save_sd, "sdxl", STILL | TIMESTEPS, True),
    "sd-dpm": (save_sd, "sdxl", STILL | TIMESTEPS | {"scheduler": "DPMSolverMultistepScheduler"}, True),
    "sd-lcm": (save_sd, "sd-lcm", STILL | TIMESTEPS, True),
    "ltx": (save_ltx, "0.9.0", CLIP | TIMESTEPS, False),
    "ltx-condition-timesteps": (save_ltx, "0.9.5", CLIP | TIMESTEPS, True),
    "ltx-condition-sigmas": (save_ltx, "0.9.5", CLIP | SIGMAS, False),
    "ltx2": (save_ltx2, "2.0", LTX2_CLIP | SIGMAS, True),
    "sd3": (save_generic, "sd3", STILL | SIGMAS, True),
    "z-image": (save_generic, "z-image", STILL | TIMESTEPS, False),
    "qwen-image": (save_generic, "qwen-image", STILL | SIGMAS | {"true_cfg_scale": 2.0}, True),
    "flux2": (save_generic, "flux2", STILL | SIGMAS, True),
    "hunyuan-video": (save_generic, "hunyuan-video", STILL | SIGMAS | {"true_cfg_scale": 2.0}, True),
    "mochi": (save_generic, "mochi", STILL | TIMESTEPS, False),
}


@pytest.fixture(scope="module")
def fastwan(tmp_path_factory):
    folder = save_wan("2.1-t2v", tmp_path_factory.mktemp("fastwan"))
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"_class_name": "WanDMDPipeline"}))
    return folder


def stock_run(folder, spec, takes_it):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    if spec.scheduler:
        shift = {"shift": 3.0} if spec.scheduler == FLOW_EULER else {}
        pipeline.scheduler = getattr(diffusers, spec.scheduler).from_config(
            pipeline.scheduler.config, **shift
        )
    known = inspect.signature(pipeline.__call__).parameters
    options = {k: v for k, v in getattr(open_family(folder), "options", {}).items() if k in known}
    options |= {"stg_scale": 0.0, "audio_stg_scale": 0.0} if "stg_scale" in known else {}
    schedule = {"sigmas": np.array(spec.sigmas)} if spec.sigmas else {"timesteps": list(spec.timesteps)}
    if takes_it:
        return stock(pipeline, spec, **options, **schedule)
    original = pipeline.scheduler.set_timesteps

    def set_timesteps(num_inference_steps=None, device=None, sigmas=None, timesteps=None, mu=None):
        original(**schedule, device=device, mu=mu)

    pipeline.scheduler.set_timesteps = set_timesteps
    return stock(pipeline, spec, **options)


@pytest.mark.parametrize("case", CASES)
def test_a_given_schedule_matches_stock(saved, case):
    save, form, fields, takes_it = CASES[case]
    spec, pipeline = request(guidance_scale=3.0, **fields), shared(saved(save, form))
    spec = replace(spec, negative_prompt="blue") if spec.true_cfg_scale else spec
    card, name = pipeline.denoiser.card, "sigmas" if spec.sigmas else "timesteps"
    assert name in card.settings and count_steps(card, spec.scheduler, name, fields[name]) == 3
    output = pipeline.generate([spec])
    assert_matches(output, *stock_run(saved(save, form), spec, takes_it))
    usual = pipeline.generate([replace(spec, sigmas=None, timesteps=None)])
    assert relative_error(usual.steps[0], output.steps[0]) > TOLERANCE


def test_two_experts_on_four_ranks(saved, ranks):
    path, spec = saved(save_wan, "2.2-t2v-a14b"), request(guidance_scale=3.0, **CLIP | SIGMAS)
    want = stock_run(path, spec, False)
    for output in ranks.generate((2, 2), path, [spec]):
        assert_matches(output, *want)


def test_acceleration_skips_steps_of_a_given_schedule(saved, tolerant_presets):
    sigmas, pipeline = tuple(np.linspace(1, 0.1, 16) ** 0.8), shared(saved(save_wan, "2.1-t2v"))
    spec = request(guidance_scale=3.0, steps=16, sigmas=sigmas, **STILL)
    exact, fast = (pipeline.generate([replace(spec, acceleration=a)]) for a in ("exact", "fast"))
    assert len(fast.steps) == 16 and fast.trace.effective["skipped_steps"]
    assert 0 < relative_error(fast.steps[-1], exact.steps[-1]) < 0.1


@pytest.mark.parametrize(
    ("save", "form", "fields"),
    [
        (save_sd, "sd-turbo", {"sigmas": (80.0, 40.0, 1.0, 0.0)}),  # the first two share timestep 999
        (save_generic, "qwen-image", {"steps": 1, "sigmas": (1.0,)}),  # its scheduler has a shift_terminal
    ],
)
def test_schedules_on_which_stock_fails(saved, save, form, fields):
    spec = request(guidance_scale=1.0, **STILL | fields)
    output = shared(saved(save, form)).generate([spec])
    assert len(output.steps) == spec.steps and output.frames.std() > 2


@pytest.mark.parametrize(
    ("fields", "timesteps"),
    [
        ({}, (1000, 757, 522)),
        ({"steps": 2, "timesteps": (900.0, 400.0)}, (900, 400)),
        ({"steps": 2, "timesteps": None}, (1000, 522)),
    ],
)
@torch.no_grad()
def test_fastwan_predicts_clean_latents_and_noises_them_again(fastwan, ranks, fields, timesteps):
    spec = request(**open_family(fastwan).card.defaults | CLIP | fields)
    assert spec.scheduler == FLOW_LCM
    reference = diffusers.WanPipeline.from_pretrained(fastwan)
    text = reference.encode_prompt(spec.prompt, do_classifier_free_guidance=False, max_sequence_length=512)[0]
    generator, want = torch.Generator().manual_seed(spec.noise_seed), []
    x = torch.randn(1, 4, 2, 4, 8, generator=generator)
    for now, following in zip(timesteps, (*timesteps[1:], 0), strict=True):
        clean = x - now / 1000 * reference.transformer(x, torch.tensor([now]), text).sample
        x = torch.lerp(clean, torch.randn(x.shape, generator=generator), following / 1000)
        want.append(x)
    outputs = [shared(fastwan).generate([spec]), *(() if fields else ranks.generate((1, 2), fastwan, [spec]))]
    for output in outputs:
        assert max(relative_error(*pair) for pair in zip(output.steps, want, strict=True)) < TOLERANCE


def test_fastwan_still_runs_its_files_scheduler(fastwan):
    spec = request(guidance_scale=5.0, flow_shift=3.0, **CLIP)
    assert_matches(
        shared(fastwan).generate([spec]), *stock(diffusers.WanPipeline.from_pretrained(fastwan), spec)
    )
