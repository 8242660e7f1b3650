"""Reads the tensor names of one weight file, on disk or on the hub, without torch."""

import pickletools
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import huggingface_hub as hub

from models.errors import SetupError
from models.loading.checkpoint import Checkpoint, refuse_pointer
from models.loading.components.location import PICKLES, WeightFiles

_MAX_PICKLE_BYTES = 2**26  # it holds only names and shapes; Stable Diffusion's is under 1 MB
_LEGACY_PICKLES = 4  # torch's format before 1.6 has three short pickles ahead of the object's own


@dataclass(frozen=True)
class Header:
    shapes: dict[str, tuple[int, ...]]  # a pickle's shapes are unknown, and empty
    metadata: dict[str, str] = field(default_factory=dict)

    def has(self, prefix: str) -> bool:
        return any(key.startswith(prefix) for key in self.shapes)

    def inputs(self, key: str) -> int | None:
        """A layer's input width, if the header tells."""
        shape = self.shapes.get(key, ())
        return shape[1] if len(shape) > 1 else None


def pin(home: Checkpoint, name: str) -> Checkpoint:
    """`home` at the commit that its revision stands for now or, without the hub, in the cache."""
    if home.local:
        return home
    with home.hub_errors(name):
        try:
            # This also records the commit in the cache, where a later start without the hub looks for it.
            pinned = replace(
                home, revision=hub.resolve_revision(home.source, revision=home.revision).resolved
            )
            if not WeightFiles(pinned, (name,)).on_disk(name):
                hub.get_hf_file_metadata(hub.hf_hub_url(home.source, name, revision=pinned.revision))
            return pinned
        except hub.errors.HfHubHTTPError:
            raise
        except Exception as error:  # the hub client has a class for each way of being offline
            raise hub.errors.LocalEntryNotFoundError(str(error)) from error
    raise SetupError(f"{home.source} has no file {name}; check the URL")


def read_header(home: Checkpoint, name: str) -> Header:
    """A pickle has no header, so one on the hub is downloaded."""
    pickled = name.lower().endswith(PICKLES)
    path = home.file(name) if pickled else WeightFiles(home, (name,)).on_disk(name)
    if path:
        refuse_pointer(path)
    try:
        if path and pickled:
            return Header(dict.fromkeys(_pickled_strings(path), ()))
        if path:
            header = hub.parse_local_safetensors_file_metadata(path)
        else:
            header = hub.parse_safetensors_file_metadata(home.source, name, revision=home.revision)
    except Exception as error:  # each reader, and the hub client, has classes of its own
        advice = "it is damaged or incomplete, so download it again" if path else "check the network"
        raise SetupError(f"cannot read {home.source}/{name}; {advice}: {error}") from error
    return Header({key: tuple(tensor.shape) for key, tensor in header.tensors.items()}, header.metadata or {})


def _pickled_strings(path: Path) -> list[str]:
    """The pickle's opcodes are only listed, never run."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            (entry,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            opcodes = list(pickletools.genops(archive.open(entry).read(_MAX_PICKLE_BYTES)))
    else:
        with path.open("rb") as file:
            opcodes = [opcode for _ in range(_LEGACY_PICKLES) for opcode in pickletools.genops(file)]
    return [argument for _, argument, _ in opcodes if isinstance(argument, str)]
