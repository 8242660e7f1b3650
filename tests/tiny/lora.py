import shutil

import diffusers
import torch
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file, save_file


def save_lora(folder, target, seed, **layers):
    """`layers` names, for each component, the modules to adapt."""
    torch.manual_seed(seed)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    weights = {}
    for component, names in layers.items():
        module = getattr(pipeline, component)
        module.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=names, init_lora_weights=False))
        state = {key: 2 * t for key, t in get_peft_model_state_dict(module).items()}  # plain to see
        text = component.startswith("text")
        weights[f"{component}_lora_layers"] = convert_state_dict_to_diffusers(state) if text else state
    type(pipeline).save_lora_weights(target, **weights)
    return target / "pytorch_lora_weights.safetensors"


def factors(rows, inputs, seed, rank=2):
    """A random `up` and `down`. `inputs` is the shape of one row of the weight."""
    generator = torch.Generator().manual_seed(seed)
    up = torch.randn(rows, rank, *[1] * (len(inputs) - 1), generator=generator)
    return up / 4, torch.randn(rank, *inputs, generator=generator) / 4


def wan_lora(seed, alpha=1.0):
    """The tensors of a LoRA for the tiny Wan in lightx2v's names, and what they add to each parameter."""
    up, down = factors(48, (48,), seed)
    generator = torch.Generator().manual_seed(seed)
    bias, norm, table = (torch.randn(shape, generator=generator) / 4 for shape in (4, 48, (1, 6, 48)))
    head_up, head_down = factors(16, (48,), seed + 1)
    tensors = {
        "blocks.1.self_attn.v.lora_up.weight": up,
        "blocks.1.self_attn.v.lora_down.weight": down,
        "blocks.1.self_attn.v.alpha": torch.tensor(alpha),
        "head.head.lora_up.weight": head_up,
        "head.head.lora_down.weight": head_down,
        "head.head.diff_b": bias.repeat(4),
        "blocks.0.norm3.diff": norm,
        "blocks.0.diff_m": table,
    }
    deltas = {
        "blocks.1.attn1.to_v.weight": alpha / 2 * up @ down,
        "proj_out.weight": head_up @ head_down,
        "proj_out.bias": bias.repeat(4),
        "blocks.0.norm2.weight": norm,
        "blocks.0.scale_shift_table": table,
    }
    return {f"diffusion_model.{name}": tensor for name, tensor in tensors.items()}, deltas


def merged_by_hand(folder, copy, strength=1.0, **deltas):
    """A copy of the checkpoint with `deltas`, given by component and then by parameter, added to it."""
    shutil.copytree(folder, copy)
    for component, changes in deltas.items():
        (file,) = (copy / component).glob("*.safetensors")
        weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name, delta in changes.items():
            weights[name] += strength * delta
        save_file(weights, file, {"format": "pt"})
    return copy
