"""Reads a checkpoint's files, from a folder or from the Hugging Face Hub. It does not import torch."""

import contextlib
import json
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from models.errors import SetupError

INDEX = "model_index.json"
# Models that we implement ourselves, and the commit whose layout we follow.
PINNED = {"sand-ai/magi-2-preview": "2dea51b64db47ee5b4402d36fd90829a0c58913b"}
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Checkpoint:
    source: str  # an absolute folder or a hub id
    revision: str | None = None
    subfolder: str = ""  # of a hub repository, if the pipeline is not at its root
    variant: str | None = None  # of the weight files, such as "fp16"; None is `auto`

    @classmethod
    def open(
        cls, source: str, revision: str | None = None, variant: str | None = None, configs: str | None = None
    ) -> "Checkpoint":
        """A hub model is pinned to one commit, so that replicas started later load the same weights."""
        from models.loading.sources import open_source

        return open_source(source, revision, variant, configs)

    @property
    def local(self) -> bool:
        return Path(self.source).is_absolute()

    @property
    def location(self) -> str:
        """The source with its subfolder or file, for names and messages."""
        return f"{self.source}/{self.subfolder}" if self.subfolder else self.source

    @property
    def layout(self) -> "Checkpoint":
        """The checkpoint that has the config files and tokenizers. Only an all-in-one file has another."""
        return self

    @property
    def bundled(self) -> dict[str, str]:
        """The components that are inside an all-in-one file, each with that file's path or URL."""
        return {}

    def path(self, name: str) -> str:
        """A file's or folder's path from the root of the repository."""
        return posixpath.join(self.subfolder, name)

    def file(self, name: str) -> Path | None:
        """The file on this machine, downloaded if need be; None if the checkpoint has no such file."""
        if self.local:
            path = Path(self.source, self.path(name))
            return path if path.is_file() else None
        with self.hub_errors(name):
            return Path(hf_hub_download(self.source, self.path(name), revision=self.revision))
        return None

    @contextlib.contextmanager
    def hub_errors(self, name: str) -> Iterator[None]:
        """Says what to do about the hub's refusal of a file. A missing file only ends the block."""
        try:
            yield
        except GatedRepoError:
            raise SetupError(
                f"{self.source} is gated: accept its terms at https://huggingface.co/{self.source}, "
                "then run `hf auth login` or set HF_TOKEN"
            ) from None
        except RevisionNotFoundError:
            raise SetupError(f"{self.source} has no revision {self.revision!r}") from None
        except (RepositoryNotFoundError, HFValidationError):
            raise SetupError(
                f"source {self.source} is neither a folder nor a hub model; check its spelling, "
                "or set HF_TOKEN if it is private"
            ) from None
        except (LocalEntryNotFoundError, HfHubHTTPError) as error:
            if isinstance(error, LocalEntryNotFoundError) or not isinstance(error, EntryNotFoundError):
                raise SetupError(
                    f"source {self.source} is not a folder, and its {name} is not cached and cannot be "
                    "downloaded from the hub; check the name, the network and HF_TOKEN"
                ) from error
        except EntryNotFoundError:
            pass

    def json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        if path is None:
            raise SetupError(
                f"{self.location} has no {name}; give a complete checkpoint in the diffusers layout"
            )
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            refuse_pointer(path)
            raise SetupError(f"{name} in {self.source} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise SetupError(f"{name} in {self.source} must hold a JSON object")
        return content

    def config(self, component: str) -> dict[str, Any]:
        name = "scheduler_config.json" if component.endswith("scheduler") else "config.json"
        return self.json(f"{component}/{name}")

    def components(self) -> dict[str, tuple[str, str]]:
        """The library and class of each component that the checkpoint has."""
        entries = self.json(INDEX).items()
        return {k: (v[0], v[1]) for k, v in entries if isinstance(v, list) and len(v) >= 2 and v[1]}


def refuse_pointer(path: Path) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_POINTER):
        raise SetupError(
            f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in that clone, "
            "or give the model's hub id"
        )
