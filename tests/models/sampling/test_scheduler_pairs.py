"""Every scheduler that a card offers runs, whichever one the checkpoint was saved with."""

import json
from dataclasses import replace

import diffusers
import pytest
import torch
from diffusers.schedulers import KarrasDiffusionSchedulers

from models.families import sd
from models.sampling.noise import Noise
from models.sampling.schedulers import make_scheduler, scheduler_step
from models.spec import Spec
from models.spec.scheduler_names import FLOW_EULER, FLOW_SCHEDULERS, scheduler_choices
from tests.models.families.image_parity import open_family
from tests.released import released
from tests.tiny.sd import BETAS

NEED_PACKAGES = {"DPMSolverSDEScheduler", "LMSDiscreteScheduler"}
# An EDM checkpoint is offered no other scheduler.
NAMES = {s.name for s in KarrasDiffusionSchedulers} - {*NEED_PACKAGES, "EDMEulerScheduler"}
NAMES |= {"LCMScheduler", "TCDScheduler", "SASolverScheduler"}
FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
SOLVERS = [
    "DEISMultistepScheduler",
    "DPMSolverMultistepScheduler",
    "DPMSolverSinglestepScheduler",
    "SASolverScheduler",
    "UniPCMultistepScheduler",
]
SAVED = [
    *((name, BETAS, sd.SCHEDULERS) for name in sorted(NAMES)),
    *((name, BETAS | {"prediction_type": "v_prediction"}, sd.SCHEDULERS) for name in sorted(NAMES)),
    *((name, BETAS | {"use_karras_sigmas": True}, sd.SCHEDULERS) for name in SOLVERS),
    ("UniPCMultistepScheduler", BETAS | {"solver_order": 4}, sd.SCHEDULERS),
    (
        "DPMSolverSinglestepScheduler",
        BETAS | {"algorithm_type": "dpmsolver", "final_sigmas_type": "sigma_min"},
        sd.SCHEDULERS,
    ),
    ("DDPMScheduler", BETAS | {"variance_type": "fixed_large"}, sd.SCHEDULERS),
    (
        "DDIMScheduler",
        BETAS
        | {"rescale_betas_zero_snr": True, "prediction_type": "v_prediction", "timestep_spacing": "trailing"},
        sd.SCHEDULERS,
    ),
    *((name, FLOW, FLOW_SCHEDULERS) for name in SOLVERS),
    *(
        (name, {"shift": 3.0}, FLOW_SCHEDULERS)
        for name in (FLOW_EULER, "FlowMatchHeunDiscreteScheduler", "FlowMatchLCMScheduler")
    ),
    *(
        (FLOW_EULER, {"use_dynamic_shifting": True, "time_shift_type": kind}, FLOW_SCHEDULERS)
        for kind in ("exponential", "linear")
    ),
    (FLOW_EULER, {"shift": 3.0, "shift_terminal": 0.1}, FLOW_SCHEDULERS),
]
SPEC = Spec(prompt="a", width=8, height=8, num_frames=1, fps=1, steps=6, noise_seed=1)


def saved_config(name, settings):
    return json.loads(getattr(diffusers, name)(**settings).to_json_string())


@pytest.mark.filterwarnings("ignore:__array_wrap__")  # diffusers gives tensors to numpy
@pytest.mark.parametrize(("own", "settings", "others"), SAVED)
def test_every_pair_runs(own, settings, others):
    config = saved_config(own, settings)
    for name in scheduler_choices(config, others):
        scheduler, noise = make_scheduler(config, replace(SPEC, scheduler=name)), Noise([1])
        scheduler.set_timesteps(SPEC.steps, **{"mu": 1.0} if config.get("use_dynamic_shifting") else {})
        latents = noise.draw(4, 4, 4)
        for timestep in scheduler.timesteps:
            latents = scheduler_step(scheduler, 0.1 * torch.tanh(latents), timestep, latents, noise)
        assert latents.isfinite().all(), name


@pytest.mark.parametrize("own", sorted(NEED_PACKAGES))
def test_a_scheduler_that_lacks_its_package_is_not_offered(tmp_path, monkeypatch, caplog, own):
    monkeypatch.setattr("models.spec.scheduler_names.find_spec", lambda _: None)
    index = released("stable-diffusion-v1-4", tmp_path) / "model_index.json"
    index.write_text(index.read_text().replace("PNDMScheduler", own))
    assert open_family(index.parent).card.schedulers == sd.SCHEDULERS
    assert f"{own} needs `pip install" in caplog.text


def test_dpm_on_a_deis_checkpoint_is_dpm_solver_plus_plus():
    config = saved_config("DEISMultistepScheduler", BETAS)
    made = make_scheduler(config, replace(SPEC, scheduler="DPMSolverMultistepScheduler")).config
    assert (made.algorithm_type, made.solver_type, made.beta_end) == ("dpmsolver++", "midpoint", 0.012)


def test_ddim_does_not_clip_latents_unless_the_checkpoint_says_so():
    config = saved_config("EulerDiscreteScheduler", BETAS)
    assert not make_scheduler(config, replace(SPEC, scheduler="DDIMScheduler")).config.clip_sample
