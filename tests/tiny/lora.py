import diffusers
import torch
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoraConfig, get_peft_model_state_dict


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
