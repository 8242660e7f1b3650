"""Lists the tensors of safetensors, GGUF and pickle files. Values are memory-mapped, and read on use."""

import pickle
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from huggingface_hub.utils import build_hf_headers
from safetensors import safe_open

from models.errors import SetupError
from models.loading.checkpoint import refuse_pointer
from models.loading.components.location import PICKLES, WeightFiles
from models.out_of_memory import is_out_of_memory

FLOATS = ("F64", "F32", "F16", "BF16")
FP8 = ("F8_E4M3", "F8_E5M2")
_TORCH_KINDS = dict(
    zip(
        (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
        (*FLOATS, *FP8),
        strict=True,
    )
)
_GGUF_HEADER_BYTES = 2**24  # a text encoder's header holds its vocabulary, which takes up to 7 MB


@dataclass(frozen=True)
class Stored:
    """One tensor of a file."""

    shape: tuple[int, ...]
    kind: str  # the number format, as safetensors or GGUF names it
    read: Callable[[], torch.Tensor]  # GGUF blocks come as bytes
    gguf_type: int | None = None  # set if it is in GGUF blocks
    block_bytes: int = 0  # the size of all those blocks
    architecture: str | None = None  # what a GGUF file says that it is for
    scale: "Stored | None" = None

    @property
    def quantised(self) -> bool:
        return self.kind in FP8 or self.gguf_type is not None


def list_tensors(files: WeightFiles, *, map_each: bool = False) -> dict[str, Stored]:
    """Of a hub file that has not been downloaded only the header is fetched, so `read` does not work.

    `map_each` maps a safetensors file anew for each read, so that dropping a tensor releases its pages.
    """
    tensors: dict[str, Stored] = {}
    for name in files.names:
        try:
            found = _list_file(files, name, map_each)
        except SetupError:
            raise
        except Exception as error:  # each reader, and the hub client, has classes of its own
            if is_out_of_memory(error):
                raise
            if files.on_disk(name):
                raise SetupError(f"{name} is damaged or incomplete; download it again: {error}") from error
            raise SetupError(
                f"cannot read {name} of {files.home.source}; check the URL, the network and HF_TOKEN: {error}"
            ) from error
        if twice := sorted(found.keys() & tensors.keys()):
            raise SetupError(f"two shards of {files} both hold {twice[0]}")
        tensors |= found
    return tensors


def _list_file(files: WeightFiles, name: str, map_each: bool) -> dict[str, Stored]:
    path, home = files.on_disk(name), files.home
    if path:
        refuse_pointer(path)
    if name.lower().endswith(".gguf"):
        return _gguf(path) if path else _remote_gguf(files, name)
    if name.lower().endswith(PICKLES):
        assert path is not None, "a pickle has no header, so it must be downloaded first"
        return _pickle(path, name)
    if path is None:
        header = hub.parse_safetensors_file_metadata(home.source, name, revision=home.revision)
        return {key: Stored(tuple(t.shape), t.dtype, _not_downloaded) for key, t in header.tensors.items()}
    file = safe_open(path, "pt")
    slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    read = (lambda key: safe_open(path, "pt").get_tensor(key)) if map_each else file.get_tensor
    return {
        key: Stored(tuple(part.get_shape()), part.get_dtype(), partial(read, key))
        for key, part in slices.items()
    }


def _not_downloaded() -> torch.Tensor:
    raise RuntimeError("only the file's header has been fetched")


def _pickle(path: Path, name: str) -> dict[str, Stored]:
    try:
        # Stable Diffusion's .ckpt files name this class in their training state. An empty one stands in.
        callback = type("Callback", (), {}), "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"
        with torch.serialization.safe_globals([callback]):
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise SetupError(
            f"{name} holds more than tensors, and loading it could run code; use a .safetensors file"
        ) from None
    content = content.get("state_dict", content) if isinstance(content, dict) else {}
    return {
        str(key): Stored(tuple(t.shape), _TORCH_KINDS.get(t.dtype, str(t.dtype)), t.detach)
        for key, t in content.items()
        if isinstance(t, torch.Tensor)
    }


def _gguf_package() -> Any:
    try:
        import gguf
    except ImportError as error:
        raise SetupError(
            "GGUF files need the gguf package: run pip install '.[gguf]' in the project"
        ) from error
    return gguf


def _gguf(path: Path) -> dict[str, Stored]:
    reader = _gguf_package().GGUFReader(path, "c")  # copy-on-write, since torch wants writable memory
    architecture = (field := reader.get_field("general.architecture")) and field.contents()
    tensors = {}
    for tensor in reader.tensors:
        # ComfyUI's converter reshapes a tensor whose rows are not a whole number of blocks.
        original = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = tuple(map(int, original.contents() if original else reversed(tensor.shape)))
        kind, data = tensor.tensor_type.name, torch.from_numpy(tensor.data)
        data = data.view(torch.bfloat16) if kind == "BF16" else data
        if data.dtype == torch.uint8:
            stored = Stored(shape, kind, data.detach, int(tensor.tensor_type), data.numel(), architecture)
        else:
            stored = Stored(shape, kind, partial(data.reshape, shape), architecture=architecture)
        tensors[tensor.name] = stored
    return tensors


def _remote_gguf(files: WeightFiles, name: str) -> dict[str, Stored]:
    """The reader maps a whole file, so it gets a sparse one of the right size that has only the header."""
    _gguf_package()
    url = hub.hf_hub_url(files.home.source, name, revision=files.home.revision)
    size = hub.get_hf_file_metadata(url).size or 0
    headers = build_hf_headers() | {"Range": f"bytes=0-{min(size, _GGUF_HEADER_BYTES) - 1}"}
    answer = hub.get_session().get(url, headers=headers, timeout=60, follow_redirects=True)
    answer.raise_for_status()
    with tempfile.NamedTemporaryFile() as file:
        file.write(answer.content)
        file.truncate(size)
        file.flush()
        return _gguf(Path(file.name))
