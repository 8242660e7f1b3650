"""Loads a VLM and its processor, and refuses checkpoints that would load but generate nonsense."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from models.errors import SetupError
from models.loading.device import device_for
from models.loading.options import DTYPES, LoadOptions
from models.vlm.weight_prepack import pack_linears


def load(
    source: str,
    revision: str | None = None,
    dtype: str = "auto",
    trust_remote_code: bool = False,
    gpu: bool = False,
) -> tuple[Any, Any]:
    """Returns the model and its processor."""
    if source.startswith(("/", ".")) and not Path(source).is_dir():
        raise SetupError(f"cannot load the VLM {source}: there is no such folder")
    device = device_for(LoadOptions(device="cuda" if gpu else "cpu"))
    dtype = _dtype_on(device, dtype)
    options = {"revision": revision, "trust_remote_code": trust_remote_code}
    try:
        processor = AutoProcessor.from_pretrained(source, **options)
        model, report = AutoModelForImageTextToText.from_pretrained(
            source,
            dtype=dtype,
            device_map=device.type,
            output_loading_info=True,
            # Otherwise, on a GPU, transformers downloads compiled kernels from the hub, and fails offline.
            use_kernels=False,
            **options,
        )
    except Exception as error:  # the hub, the file formats and the allocator raise unrelated classes
        raise SetupError(f"cannot load the VLM {source}: {str(error).strip()[:1000]}") from None
    if (
        problem := _bad_weights(report)
        or _unscaled_fp8_weight(source, revision)
        or _unsupported(model, processor)
    ):
        raise SetupError(f"cannot serve the VLM {source}: {problem}")
    pack_linears(model)
    # cuDNN builds a new attention plan for each sequence length, and decoding changes the length every step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return model.eval(), processor


def _dtype_on(device: torch.device, setting: str) -> str:
    """The `dtype` argument for `from_pretrained`, where "auto" means the checkpoint's dtype."""
    if device.type == "cpu":
        return DTYPES.get(setting, "float32")
    major, minor = torch.cuda.get_device_capability(device)
    if major >= 8:
        return DTYPES.get(setting, "auto")
    if setting == "bf16":
        raise SetupError(
            f"vlm.dtype bf16 needs a GPU of compute capability 8.0 (Ampere) or later, and "
            f"{torch.cuda.get_device_name(device)} has {major}.{minor}; valid: auto, fp16, fp32"
        )
    return DTYPES.get(setting, "float16")


def _bad_weights(report: dict[str, Any]) -> str | None:
    """Finds what transformers only logs: missing weights, which it randomises, and scales that it drops."""
    if missing := sorted(report["missing_keys"]):
        return f"the checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}"
    if scales := sorted(key for key in report["unexpected_keys"] if "scale" in key.rpartition(".")[2]):
        return (
            f"{len(scales)} quantised weights would be used without their scales, such as {scales[0]}; "
            "check quantization_config in config.json, or use the unquantised checkpoint"
        )
    return None


def _unscaled_fp8_weight(source: str, revision: str | None) -> str | None:
    """Finds an FP8 weight that has no scale. transformers would silently cast it unscaled."""

    def find(name: str) -> str | None:
        return cached_file(
            source,
            name,
            revision=revision,
            local_files_only=True,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )

    index = find(SAFE_WEIGHTS_INDEX_NAME)
    names = set(json.loads(Path(index).read_text())["weight_map"].values()) if index else {SAFE_WEIGHTS_NAME}
    dtypes: dict[str, str] = {}
    for path in filter(None, map(find, names)):
        with safe_open(path, "pt") as file:
            dtypes |= {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    scaled = {key.rpartition(".")[0] for key in dtypes if "scale" in key.rpartition(".")[2]}
    for key, dtype in dtypes.items():
        if dtype.startswith("F8") and key.rpartition(".")[0] not in scaled:
            return f"the FP8 weight {key} has no scale"
    return None


def _unsupported(model: Any, processor: Any) -> str | None:
    inputs = inspect.signature(model.forward).parameters
    if model.config.is_encoder_decoder or {"cross_attention_mask", "image_attention_mask"} & inputs.keys():
        return "it reads pictures by cross-attention; only decoder-only models are served"
    if not hasattr(processor, "image_processor"):
        return "it has no image processor"
    if not processor.chat_template:
        return "it has no chat template; use the instruction-tuned checkpoint"
    if not hasattr(processor.tokenizer, "backend_tokenizer"):
        return "its tokenizer is not a fast tokenizer (tokenizer.json)"
    return None
