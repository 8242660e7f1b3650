"""Reads a checkpoint's files, from a folder or from the Hugging Face Hub. It does not import torch."""

import json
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


@dataclass(frozen=True)
class Checkpoint:
    source: str  # an absolute folder or a hub id
    revision: str | None = None

    @classmethod
    def open(cls, source: str, revision: str | None = None) -> "Checkpoint":
        """A hub model is pinned to one commit, so that replicas started later load the same weights."""
        folder = Path(source).expanduser()
        if folder.is_dir():
            if revision is not None:
                raise SetupError(f"revision applies to hub ids, but {source} is a folder; remove it")
            return cls(str(folder.resolve()))
        if folder.exists() or source.startswith(("/", ".", "~")):
            raise SetupError(f"source {source} is not a folder; give a checkpoint folder or a hub id")
        if source.lower() in PINNED:
            return cls(source, revision or PINNED[source.lower()])
        index = cls(source, revision).file(INDEX)
        return cls(source, index.parent.name if index else revision)

    @property
    def local(self) -> bool:
        return Path(self.source).is_absolute()

    def file(self, name: str) -> Path | None:
        """The file on this machine, downloaded if need be; None if the checkpoint has no such file."""
        if self.local:
            path = Path(self.source, name)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.source, name, revision=self.revision))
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
            if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
                return None
            raise SetupError(
                f"source {self.source} is not a folder, and its {name} is not cached and cannot be "
                "downloaded from the hub; check the name, the network and HF_TOKEN"
            ) from error
        except EntryNotFoundError:
            return None

    def json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        if path is None:
            raise SetupError(
                f"{self.source} has no {name}; give a complete checkpoint in the diffusers layout"
            )
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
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
