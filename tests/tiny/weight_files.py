"""Writes a state dict in the formats that people share, and returns the weights dequantised by hand."""

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from tests.tiny.original_names import prefixed

# Where a block's float16 scales are, for the types that the gguf package reads and cannot make.
_SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def write(path, state, form, architecture="wan"):
    """`form` is a float type, a kind of fp8 file, or a GGUF type."""
    if form.isupper():
        return _gguf(path, state, gguf.GGMLQuantizationType[form], architecture)
    stored, values = {}, {}
    for key, tensor in state.items():
        stored[key] = values[key] = tensor
        if not tensor.is_floating_point():
            continue
        if hasattr(torch, form):
            stored[key] = tensor.to(getattr(torch, form))
            values[key] = stored[key].float()
        elif _is_matrix(key, tensor):
            layer, values[key] = _scaled_fp8(tensor, form)
            stored |= prefixed(key.removesuffix("weight"), layer)
    if form == "scale_weight":
        stored["scaled_fp8"] = torch.zeros(2).to(torch.float8_e4m3fn)
    save(path, stored)
    return values


def save(path, state):
    state = {key: tensor.contiguous().clone() for key, tensor in state.items()}
    (save_file if path.suffix == ".safetensors" else torch.save)(state, path)
    return path


def _is_matrix(key, tensor):
    return tensor.ndim == 2 and key.endswith(".weight")


def _scaled_fp8(weight, form):
    scale = (weight.abs().amax(1, keepdim=True) if form == "row_scales" else weight.abs().max()) / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    if form == "scale_weight":
        layer = {"scale_weight": scale, "scale_input": torch.tensor(1.0)}
    else:
        note = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
        layer = {"weight_scale": scale, "input_scale": torch.tensor(0.5), "comfy_quant": note}
    return {"weight": codes, **layer}, codes.float() * scale


def gguf_blocks(values, kind):
    """Rows of blocks for these values. The K types get random blocks, whatever the values."""
    if kind.name not in _SCALES_AT:
        return gguf.quants.quantize(values, kind)
    numbers, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(values.size).integers(0, 256, (values.size // numbers, size), np.uint8)
    for at in _SCALES_AT[kind.name]:
        blocks[:, at : at + 2] = np.array([1e-4], np.float16).view(np.uint8)
    return blocks.reshape(len(values), -1)


def _gguf(path, state, kind, architecture):
    writer, numbers, values = gguf.GGUFWriter(path, architecture), gguf.GGML_QUANT_SIZES[kind][0], {}
    for key, tensor in state.items():
        array, values[key] = tensor.contiguous().numpy(), tensor
        if not _is_matrix(key, tensor) or array.size % numbers:
            writer.add_tensor(key, array)
            continue
        if array.shape[1] % numbers:  # as ComfyUI's converter does
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(array.shape))
            array = array.reshape(-1, numbers)
        blocks = gguf_blocks(array, kind)
        writer.add_tensor(key, blocks, raw_dtype=kind)
        values[key] = torch.from_numpy(gguf.quants.dequantize(blocks, kind)).reshape(tensor.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
