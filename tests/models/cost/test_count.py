"""The general rule, and what cannot be counted. tests/gpu/test_cost_counts.py checks the other rules."""

import diffusers
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from models.cost.count import count_step
from models.cost.transformers import Tokens, general
from models.cost.work import CannotCount
from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions
from models.loading.weight_sizes import TensorInfo
from models.memory.components import Component
from tests.released import released
from tests.tiny.generic import save_generic

VIDEO, TEXT = 4096, 300


def shapes_of(model):
    tensors = {name: TensorInfo(tuple(t.shape), t.nbytes, True) for name, t in model.state_dict().items()}
    return Component("transformer", type(model).__name__, dict(model.config), tensors)


def run_pixart():
    model = diffusers.PixArtTransformer2DModel(num_layers=4, use_additional_conditions=False)
    return model, lambda: model(torch.empty(1, 4, 128, 128), torch.empty(1, TEXT, 1152), torch.empty(1))


def run_chroma():
    model = diffusers.ChromaTransformer2DModel(num_layers=2, num_single_layers=2)
    inputs = torch.empty(1, VIDEO, 64), torch.empty(1, TEXT, 4096), torch.empty(1)
    return model, lambda: model(*inputs, torch.empty(VIDEO, 3), torch.empty(TEXT, 3))


@pytest.mark.parametrize("build", [run_pixart, run_chroma])
def test_the_general_rule_suits_cross_attention_and_joint_attention(build):
    with torch.device("meta"), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        model, run = build()
        with FlopCounterMode(display=False) as counter:
            run()
    branch = general(shapes_of(model), Tokens(VIDEO, TEXT, 16))
    flops = branch.linear_flops + branch.attention_flops + branch.repeated_flops
    assert flops == pytest.approx(counter.get_total_flops(), rel=0.05)


@pytest.mark.parametrize("form", ["sd3", "qwen-image", "z-image", "sana", "hunyuan-video"])
def test_an_architecture_without_a_rule_is_marked_as_rough(saved, form):
    family = find_family(Checkpoint.open(str(saved(save_generic, form))))
    step = count_step(family, LoadOptions(), family.card.default_spec())
    assert step.flops > 0 and step.rough == (form != "sd3")


def test_what_has_no_rule_is_refused(tmp_path):
    family = find_family(Checkpoint.open(str(released("LTX-Video", tmp_path))))
    with pytest.raises(CannotCount, match="two_stage"):
        count_step(family, LoadOptions(), family.card.default_spec(two_stage=True))
    mlp = Component("transformer", "Mixer", {}, {"blocks.0.mlp.weight": TensorInfo((8, 8), 256, True)})
    with pytest.raises(CannotCount, match="Mixer has no blocks with attention"):
        general(mlp, Tokens(VIDEO, TEXT, 16))
