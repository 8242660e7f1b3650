"""Writes a checkpoint with a model's real dimensions and random weights, without downloading its weights.

    python -m models.check.random_weights Wan-AI/Wan2.1-T2V-1.3B-Diffusers FOLDER

It takes the time and memory of the trained model, and generates noise.
"""

import argparse
import importlib
import math
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from models import demo, private_api
from models.check import released_wan
from models.check.released_wan import write_configs
from models.errors import SetupError
from models.loading.checkpoint import INDEX, Checkpoint
from models.loading.options import DTYPES
from models.memory.stage import GIB

SHARD_BYTES = GIB  # one shard is in memory at a time
CHUNK = 2**20  # random numbers drawn at a time
CONFIG_PATTERNS = ("*.json", "*.txt", "*.model", "*.jinja")
CHAT_TEMPLATE = "{{ messages[-1].content }}"


def write_checkpoint(source: str, folder: Path, dtype: str = "bf16", revision: str | None = None) -> Path:
    """`source` is a hub id or a folder, of a diffusers pipeline or a transformers model."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SetupError(f"{folder} exists already; give a new or empty folder")
    if source.lower() == released_wan.HUB_ID.lower() and revision is None:
        write_configs(released_wan.config_files(), folder)
    else:
        _copy_configs(source, revision, folder)
    return add_weights(folder, dtype)


def add_weights(folder: Path, dtype: str) -> Path:
    """Adds random weights to a folder of config files. VAEs are float32, as most released ones are."""
    checkpoint = Checkpoint(str(folder.resolve()))
    if checkpoint.file(INDEX):
        _add_missing_tokenizers(checkpoint)
        classes = checkpoint.components()
    else:
        classes = {"": ("transformers", checkpoint.json("config.json").get("architectures", ["?"])[0])}
    planned = []
    for name, (library, class_name) in classes.items():
        if (module := _empty_module(folder / name, library, class_name)) is not None:
            stored = getattr(torch, DTYPES["fp32" if "vae" in name or name == "vocoder" else dtype])
            stem = "diffusion_pytorch_model" if hasattr(module, "save_config") else "model"
            planned.append((folder / name, stem, _stored_tensors(module, stored)))
    needed = sum(tensor.nbytes for *_, tensors in planned for tensor in tensors.values())
    if needed > (free := shutil.disk_usage(folder).free):
        raise SetupError(
            f"random weights need {needed / GIB:.1f} GiB in {folder}, which has {free / GIB:.1f} GiB free; "
            "use a larger disk (`check` writes where TMPDIR says)"
        )
    bits = np.random.SFC64(0)
    for path, stem, tensors in planned:
        _write_shards(path, stem, tensors, bits)
    return folder


def _copy_configs(source: str, revision: str | None, folder: Path) -> None:
    if Path(source).expanduser().exists() or source.startswith(("/", ".", "~")):
        root = Path(Checkpoint.open(source, revision).source)
    else:
        try:
            root = Path(snapshot_download(source, revision=revision, allow_patterns=list(CONFIG_PATTERNS)))
        except Exception as error:  # the hub client has a class for each cause
            raise SetupError(
                f"cannot fetch the config files of {source} ({type(error).__name__}); "
                "check the name, the network and HF_TOKEN"
            ) from error
    if not any((root / name).is_file() for name in (INDEX, "config.json")):
        raise SetupError(
            f"random weights need a checkpoint in the diffusers or transformers layout, and {source} has "
            f"neither {INDEX} nor config.json; check it with its own weights"
        )
    for path in [path for pattern in CONFIG_PATTERNS for path in root.rglob(pattern)]:
        if ".index." not in path.name:  # an index would list the original checkpoint's shards
            copy = folder / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def _add_missing_tokenizers(checkpoint: Checkpoint) -> None:
    """Uses the demo's tokenizer where one is missing. Its few token ids are valid in any vocabulary."""
    folder, index = Path(checkpoint.source), checkpoint.json(INDEX)
    for name in checkpoint.components():
        vocabularies = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
        if not name.startswith("tokenizer") or any(any((folder / name).glob(v)) for v in vocabularies):
            continue
        shutil.copytree(demo.FOLDER / "tokenizer", folder / name, dirs_exist_ok=True)
        file = f"{name}/tokenizer_config.json"
        config = checkpoint.json(file) | {"chat_template": CHAT_TEMPLATE}
        positions = checkpoint.config(name.replace("tokenizer", "text_encoder")).get(
            "max_position_embeddings"
        )
        config["model_max_length"] = min(config["model_max_length"], positions or math.inf)
        index[name] = ["transformers", config["tokenizer_class"]]
        write_configs({file: config, INDEX: index}, folder)


def _empty_module(folder: Path, library: str, class_name: str) -> Any:
    """Builds a module with real buffers and meta parameters. None for a component that has no weights."""
    library, class_name = private_api.current_class(library, class_name)
    package = library if library in ("diffusers", "transformers") else f"diffusers.pipelines.{library}"
    try:
        cls = getattr(importlib.import_module(package), class_name)
        if not issubclass(cls, torch.nn.Module):
            return None
        with init_empty_weights(include_buffers=False):
            if hasattr(cls, "load_config"):
                return cls.from_config(cls.load_config(folder))
            return cls(cls.config_class.from_pretrained(folder))
    except Exception as error:
        raise SetupError(f"cannot build a {library}.{class_name} from its config file: {error}") from error


def _stored_tensors(module: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    tied = getattr(module, "all_tied_weights_keys", {})  # transformers restores these when it loads
    return {
        name: tensor.to(dtype) if tensor.is_meta and tensor.is_floating_point() else tensor
        for name, tensor in module.state_dict().items()
        if name not in tied
    }


def _write_shards(folder: Path, stem: str, tensors: dict[str, torch.Tensor], bits: np.random.SFC64) -> None:
    shards: list[list[str]] = [[]]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += tensor.nbytes
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}" if len(shards) > 1 else stem
        weight_map |= dict.fromkeys(names, f"{file}.safetensors")
        shard = {name: _filled(name, tensors[name], bits) for name in names}
        save_file(shard, folder / f"{file}.safetensors", metadata={"format": "pt"})
        del shard  # before the next one is made
    if len(shards) > 1:
        metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        write_configs(
            {f"{stem}.safetensors.index.json": {"metadata": metadata, "weight_map": weight_map}}, folder
        )


def _filled(name: str, like: torch.Tensor, bits: np.random.SFC64) -> torch.Tensor:
    """Random values scaled like torch's default initialisation, so activations stay near 1 at any depth."""
    if not like.is_meta:
        return like.contiguous().clone()
    if name.endswith("bias"):
        bound = 0.02
    elif like.numel() == max(like.shape, default=1) and not (name.endswith("weight") and like.ndim > 1):
        return torch.ones(like.shape, dtype=like.dtype)  # the scale of a norm
    else:
        bound = (like.numel() / max(1, len(like))) ** -0.5
        # T5 does not scale attention by 1/sqrt(64), so its weights must.
        if name.endswith("SelfAttention.q.weight"):
            bound /= 8
    tensor = torch.empty(like.shape, dtype=like.dtype)
    for chunk in tensor.view(-1).split(CHUNK):
        # Raw 16-bit integers are several times faster to draw than torch.rand's floats.
        integers = bits.random_raw(len(chunk) // 4 + 1).view(np.int16)[: len(chunk)]
        chunk.copy_(torch.from_numpy(integers) * (bound / 2**15))
    return tensor


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models.check.random_weights", description=__doc__)
    parser.add_argument("source", help=f"a hub id or a folder; {released_wan.HUB_ID} needs no network")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--dtype", choices=list(DTYPES), default="bf16")
    parser.add_argument("--revision")
    arguments = parser.parse_args()
    try:
        print(write_checkpoint(arguments.source, arguments.folder, arguments.dtype, arguments.revision))
    except (SetupError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
