"""Builds, steps and saves diffusers schedulers. They keep state, so each batch gets a new one."""

import inspect
from collections.abc import Mapping
from typing import Any

import diffusers
import numpy as np
import torch

from models import private_api
from models.sampling.noise import Noise
from models.sampling.state_tree import is_state
from models.spec import Spec
from models.spec.scheduler_names import default_shift, shift_key

# Several solvers have these settings, but each with values of its own.
_SOLVER_VALUES: dict[str, dict[str, tuple[Any, ...]]] = {
    "DPMSolverMultistepScheduler": {
        "algorithm_type": ("dpmsolver", "dpmsolver++", "sde-dpmsolver", "sde-dpmsolver++"),
        "solver_type": ("midpoint", "heun"),
        "solver_order": (1, 2, 3),
    },
    "UniPCMultistepScheduler": {
        "solver_type": ("bh1", "bh2"),
        "lower_order_final": (True,),  # otherwise its last step, to no noise, is infinite
    },
}


def make_scheduler(config: Mapping[str, Any], spec: Spec) -> Any:
    own = config["_class_name"]
    name = spec.scheduler or own
    config = config if name == own else _carried_over(config, name)
    changes: dict[str, Any] = {}
    if name != own and own.startswith("FlowMatch"):  # multistep solvers need flow matching turned on
        changes = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
    shift = default_shift(config) if spec.flow_shift is None else spec.flow_shift
    if shift is not None:
        changes[shift_key(name)] = shift
    if spec.steps == 1:  # a lone sigma cannot be both the first and the terminal one: diffusers gives NaN
        changes["shift_terminal"] = None
    cls = getattr(diffusers, name)
    known = inspect.signature(cls.__init__).parameters
    return cls(**{key: value for key, value in {**config, **changes}.items() if key in known})


def _carried_over(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """What the scheduler `name` can take from the config of another."""
    valid = _SOLVER_VALUES.get(name, {})
    kept = {key: value for key, value in config.items() if key not in valid or value in valid[key]}
    return {"clip_sample": False} | kept  # DDIM's default suits pixels, and would cut latents off at 1


def custom_schedule(spec: Spec) -> dict[str, Any]:
    """The request's own schedule as arguments of `set_timesteps`; empty if it gives only `steps`."""
    if spec.sigmas:
        return {"sigmas": np.array(spec.sigmas)}  # UniPC does arithmetic on it
    return {"timesteps": list(spec.timesteps)} if spec.timesteps else {}


def scheduler_step(
    scheduler: Any, prediction: torch.Tensor, timestep: torch.Tensor, latents: torch.Tensor, noise: Noise
) -> torch.Tensor:
    """Returns the next latents. Any noise comes from the batch's generators, so all ranks agree."""
    accepted = inspect.signature(scheduler.step).parameters
    stock = {
        "generator": noise.generators,
        "eta": 0.0,
    }  # pipelines pass eta=0 whatever the scheduler's default
    extra = {name: value for name, value in stock.items() if name in accepted}
    return scheduler.step(prediction, timestep, latents, return_dict=False, **extra)[0]


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    """Its position, history and schedule. Their names vary by class, so we take all its plain data."""
    attributes = private_api.scheduler_attributes(scheduler)
    return {name: value for name, value in attributes.items() if is_state(value)}


def load_scheduler_state(scheduler: Any, state: Mapping[str, Any]) -> None:
    """Moves a new scheduler, whose timesteps are set, to where `scheduler_state` found another."""
    own, attributes = scheduler_state(scheduler), private_api.scheduler_attributes(scheduler)
    # An attribute that is None may have become a helper object, which the next step builds again.
    if missing := [name for name, value in own.items() if value is not None and name not in state]:
        raise ValueError(f"the state lacks the scheduler's {', '.join(missing)}")
    for name, value in state.items():
        # A state from a CPU stage does not say which tensors the scheduler keeps off the GPU.
        placed = torch.is_tensor(own.get(name)) and torch.is_tensor(value)
        attributes[name] = value.to(own[name].device) if placed else value
