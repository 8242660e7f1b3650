"""Loads a stage's components, and no others."""

import contextlib
import importlib
from typing import Any

import torch

from models.checkpoint import Checkpoint
from models.errors import SetupError
from models.options import DTYPES, LoadOptions
from models.parallel.mesh import Mesh


class Loader:
    """Handed to a family's loaders. Modules come back on the CPU; the engine then places them.

    So a stage puts its inputs on `device` and never asks a module where it is.
    """

    def __init__(self, checkpoint: Checkpoint, options: LoadOptions, mesh: Mesh) -> None:
        self.checkpoint = checkpoint
        self.options = options
        self.mesh = mesh
        self.dtype: torch.dtype = getattr(torch, DTYPES[options.dtype])
        self.device = device_for(options)
        self.modules: dict[str, torch.nn.Module] = {}
        self.effective: dict[str, object] = {}  # what the stage adds to an answer's `effective`

    def vae_dtype(self, reference: torch.dtype | None = None) -> torch.dtype:
        """The configured one. Under `auto` it is `reference`, where the stock pipeline differs from `dtype`."""
        name = self.options.vae_dtype
        dtype = getattr(torch, DTYPES[name]) if name else reference or self.dtype
        self.effective["vae_dtype"] = next(
            key for key, full in DTYPES.items() if getattr(torch, full) == dtype
        )
        return dtype

    def model(self, component: str, dtype: torch.dtype | None = None) -> Any:
        """A component with weights, as the class that the checkpoint names."""
        module, info = self._load(component, dtype=dtype or self.dtype, output_loading_info=True)
        if missing := sorted(info["missing_keys"]):
            raise SetupError(
                f"{component} in {self.checkpoint.source} lacks {len(missing)} tensors "
                f"({', '.join(missing[:5])}); download it again"
            )
        return self.adopt(component, module)

    def adopt(self, component: str, module: torch.nn.Module) -> Any:
        """Take charge of a module that the family loaded itself."""
        self.modules[component] = module.eval().requires_grad_(False)
        return module

    def processor(self, component: str) -> Any:
        """A component without weights: a tokenizer or an image processor."""
        return self._load(component)

    def component(self, component: str) -> Any:
        """`model` or `processor`, whichever the component's class calls for."""
        has_weights = issubclass(self._class(component), torch.nn.Module)
        return self.model(component) if has_weights else self.processor(component)

    def outline(self, component: str) -> Any:
        """Another stage's model without its weights, for code that reads its settings."""
        cls, config = self._class(component), self.checkpoint.config(component)
        with torch.device("meta"):
            return cls.from_config(config) if hasattr(cls, "from_config") else cls(cls.config_class(**config))

    def _class(self, component: str) -> Any:
        library, name = self.checkpoint.components()[component]
        try:
            return _component_class(library, name)
        except (ImportError, AttributeError) as error:
            raise SetupError(
                f"{component} in {self.checkpoint.source} is a {library}.{name}, which is not installed; "
                "code that comes with a checkpoint is never run"
            ) from error

    def _load(self, component: str, **kwargs: Any) -> Any:
        source = self.checkpoint.source
        entry = self.checkpoint.components().get(component)
        if entry is None:
            raise SetupError(f"model_index.json in {source} lists no {component}")
        kwargs |= {"subfolder": component, "revision": self.checkpoint.revision}
        load = self._class(component).from_pretrained
        try:
            return load(source, **kwargs)
        except Exception as error:
            if not self.checkpoint.local:  # diffusers asks the hub about shards even when all are cached
                with contextlib.suppress(Exception):
                    return load(source, local_files_only=True, **kwargs)
            raise SetupError(f"cannot load {component} from {source}: {error}") from error


def device_for(options: LoadOptions) -> torch.device:
    if options.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SetupError(
            "this stage has a GPU that PyTorch cannot use; install a build that suits the driver"
        )
    return torch.device("cuda", torch.cuda.current_device())


def _component_class(library: str, name: str) -> Any:
    # Any other library name is one of diffusers' pipeline packages, never code from the checkpoint.
    package = library if library in ("diffusers", "transformers") else f"diffusers.pipelines.{library}"
    return getattr(importlib.import_module(package), name)
