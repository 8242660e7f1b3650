"""Loads the components that one stage needs from a checkpoint, in the configured dtype and device."""

import importlib
from pathlib import PurePath
from typing import Any

import torch

from models import private_api
from models.errors import SetupError
from models.loading.checkpoint import INDEX, Checkpoint
from models.loading.components.building import build, build_blank
from models.loading.components.leftovers import may_be_unused
from models.loading.components.location import WeightFiles
from models.loading.components.matching import Match, listed, match_tensors
from models.loading.components.stored import list_tensors
from models.loading.components.survey import about, check_divisible, check_names, check_quantised, own_files
from models.loading.device import device_for
from models.loading.digest import combined, module_digest
from models.loading.options import DTYPES, LoadOptions
from models.loading.per_rank import fill_per_rank
from models.loading.variants import choose_weights, variant_arguments
from models.optimize.lora.merging import Merger
from models.optimize.quant import DENOISERS, quantise, quantise_on_load
from models.out_of_memory import is_out_of_memory
from models.parallel.mesh import Mesh
from models.parallel.tensor import apply_tensor_plan
from models.parallel.tensor_plan import TensorPlan


class Loader:
    """What a family's `load_*` methods load their components with.

    With offload, modules come back on the CPU and move to the GPU only while they run. So a stage puts its
    inputs on `device`, and never asks a module for its device.
    """

    def __init__(self, checkpoint: Checkpoint, options: LoadOptions, mesh: Mesh) -> None:
        check_names(checkpoint, options)
        self.checkpoint = checkpoint
        self.options = options
        self.mesh = mesh
        self.dtype: torch.dtype = getattr(torch, DTYPES[options.dtype])
        self.device = device_for(options)
        self.weights_device = self.device if options.offload == "none" else torch.device("cpu")
        self.modules: dict[str, torch.nn.Module] = {}
        self.digests: dict[str, str] = {}  # of each module's weights; a family that shards one sets its own
        self.replaced: set[str] = set()  # modules that did not come from `from_pretrained`
        self.mapped: set[str] = set()  # modules that stay memory-mapped, being too large for pinned memory
        self.effective: dict[str, object] = {}  # settings that this stage reports in a response's `effective`
        self.merger = Merger(options.loras, checkpoint, self.device)

    def vae_dtype(self, reference: torch.dtype | None = None) -> torch.dtype:
        """The configured `vae_dtype`. Under `auto`: `reference` if the family gives one, else `dtype`."""
        name = self.options.vae_dtype
        dtype = getattr(torch, DTYPES[name]) if name else reference or self.dtype
        self.effective["vae_dtype"] = next(
            key for key, full in DTYPES.items() if getattr(torch, full) == dtype
        )
        return dtype

    def model(
        self, component: str, dtype: torch.dtype | None = None, tensor_plan: TensorPlan | None = None
    ) -> Any:
        """Loads a component that has weights, as the class that model_index.json names.

        Under `tensor_parallel` or `shard_weights`, a transformer gets only this rank's share of them.
        """
        arguments = self.loading_arguments(self._class(component))
        if component.startswith("transformer") and (self.mesh.shard_weights or self.mesh.tensor.size > 1):
            return self._per_rank(component, dtype or self.dtype, tensor_plan)
        if files := own_files(self.checkpoint, component, self.options):
            return self.adopt(component, self._from_files(component, files, dtype or self.dtype))
        arguments |= {"dtype": dtype or self.dtype, "output_loading_info": True}
        arguments |= self._variant_arguments(component, dtype or self.dtype)
        quantising = self._quantises(component)
        if after_merging := bool(quantising and self.merger.loras_for(component)):
            quantising = None
            arguments.pop("device_map", None)  # until it is quantised, it may not fit the GPU
        if quantising:
            arguments["quantization_config"] = quantise_on_load(quantising, self.outline(component))
        try:
            # Quantising a layer takes several times its size for a moment, so only one thread does it.
            with private_api.parallel_shard_loading(not quantising):
                module, info = self._load(component, **arguments)
        except SetupError as error:
            if not (arguments.pop("device_map", None) and isinstance(error.__cause__, NotImplementedError)):
                raise
            # With a device_map, a missing tensor gives an obscure error. Loading on the CPU names it.
            module, info = self._load(component, **arguments)
        if missing := sorted(info["missing_keys"]):
            raise SetupError(
                f"{component} in {self.checkpoint.source} lacks {len(missing)} tensors "
                f"({', '.join(missing[:5])}); download it again"
            )
        if unused := sorted(key for key in info["unexpected_keys"] if not may_be_unused(module, key)):
            fault = listed("the model has no use for", unused)
            raise SetupError(f"{component} in {self.checkpoint.source}: {fault}")
        self.adopt(component, module)
        if after_merging:
            quantise(self)
        return module

    def loading_arguments(self, cls: Any) -> dict[str, Any]:
        """Arguments for `cls.from_pretrained`. Without offload, they load weights straight to the GPU."""
        arguments: dict[str, Any] = {}
        if self.weights_device.type == "cuda":
            arguments["device_map"] = {"": self.weights_device}
        # transformers would otherwise download kernels from the hub for a GPU, and fail offline.
        if hasattr(cls, "set_use_kernels"):
            arguments["use_kernels"] = False
        return arguments

    def adopt(self, component: str, module: torch.nn.Module) -> Any:
        """Registers a module that the family loaded itself, so that offload and LoRAs apply to it."""
        if self.modules.get(component) is not module:  # a family may adopt what `model` gave it
            if component in self.modules or component not in self.digests:
                # Before merging, whose rounding varies with the device.
                self.digests[component] = module_digest(module)
            self.merger.merge_into(component, module)
        self.modules[component] = module.eval().requires_grad_(False)
        return module

    def weights_digest(self) -> str:
        """Identifies the weights that were loaded, without their LoRAs."""
        return combined(self.digests)

    def processor(self, component: str) -> Any:
        """A component without weights: a tokenizer or an image processor."""
        return self._load(component)

    def component(self, component: str) -> Any:
        """`model` or `processor`, whichever the component's class calls for."""
        has_weights = issubclass(self._class(component), torch.nn.Module)
        return self.model(component) if has_weights else self.processor(component)

    def outline(self, component: str) -> Any:
        """A component built on the meta device, without weights, for code that only reads its config."""
        cls, config = self._class(component), self.checkpoint.config(component)
        with torch.device("meta"):
            return cls.from_config(config) if hasattr(cls, "from_config") else cls(cls.config_class(**config))

    def match(self, component: str, files: WeightFiles, *, map_each: bool = False) -> tuple[Any, Match]:
        """The component's outline, and the tensor of `files` for each of its weights. No weight is read."""
        outline, pipeline = self.outline(component), str(self.checkpoint.json(INDEX).get("_class_name"))
        with about(f"{component} from {files}"):
            return outline, match_tensors(
                outline, list_tensors(files, map_each=map_each), component, pipeline
            )

    def _per_rank(self, component: str, dtype: torch.dtype, plan: TensorPlan | None) -> torch.nn.Module:
        if plan is None and self.mesh.tensor.size > 1:  # a plug-in may inherit a card, and load by itself
            raise SetupError(f"tensor_parallel: the family has no plan for its {component}; valid: 1")
        if files := own_files(self.checkpoint, component, self.options):
            outline, match = self._match_own_files(component, files, map_each=True)
        else:
            outline, match = self.match(component, self._folder_files(component, dtype), map_each=True)
            match.packed.clear()  # `own_files` has decided that plain fp8 is to be widened
        quantised_on_load = not (files or self.merger.loras_for(component))
        model, readers = build_blank(outline, match, dtype)
        apply_tensor_plan(model, plan or {}, self.mesh.tensor)
        self.digests[component] = fill_per_rank(self, component, model, readers, quantised_on_load)
        self.modules[component] = model.eval()
        return model

    def _folder_files(self, component: str, dtype: torch.dtype) -> WeightFiles:
        """The files that `from_pretrained` would read, downloaded."""
        checkpoint = self.checkpoint
        check_divisible(checkpoint, component)
        self._variant_arguments(component, dtype)
        if (weights := choose_weights(checkpoint, component, _dtype_name(dtype))) is None:
            raise SetupError(f"cannot load {component} from {checkpoint.location}: it has no weight files")
        repository = Checkpoint(checkpoint.source, checkpoint.revision)
        files = WeightFiles(repository, tuple(map(checkpoint.path, weights.names(checkpoint))))
        files.download()
        return files

    def _match_own_files(
        self, component: str, files: WeightFiles, map_each: bool = False
    ) -> tuple[Any, Match]:
        files.download()
        outline, match = self.match(component, files, map_each=map_each)
        if match.packed:
            check_quantised(component, self.options)
        self.replaced.add(component)
        self.effective[f"{component}_weights"] = f"{PurePath(str(files)).name} ({', '.join(match.formats)})"
        return outline, match

    def _from_files(self, component: str, files: WeightFiles, dtype: torch.dtype) -> torch.nn.Module:
        outline, match = self._match_own_files(component, files)
        # `quant` then moves a denoiser to the GPU a layer at a time, so it never has to fit there whole.
        to_quantise = self.options.quant and component.startswith(DENOISERS)
        return build(outline, match, dtype, torch.device("cpu") if to_quantise else self.weights_device)

    def _variant_arguments(self, component: str, dtype: torch.dtype) -> dict[str, Any]:
        arguments = variant_arguments(self.checkpoint, component, _dtype_name(dtype))
        if "variant" in arguments:
            self.effective[f"{component}_variant"] = arguments["variant"]
        return arguments

    def _quantises(self, component: str) -> str | None:
        """The setting `quant`, if diffusers can apply it while it loads this component."""
        library, _ = self.checkpoint.components()[component]
        if not (self.options.quant and component.startswith(DENOISERS) and library == "diffusers"):
            return None
        return None if self.checkpoint.config(component).get("quantization_config") else self.options.quant

    def _class(self, component: str) -> Any:
        entry = self.checkpoint.components().get(component)
        if entry is None:
            raise SetupError(f"model_index.json in {self.checkpoint.source} lists no {component}")
        library, name = entry
        try:
            return _component_class(library, name)
        except (ImportError, AttributeError) as error:
            raise SetupError(
                f"{component} in {self.checkpoint.source} is a {library}.{name}, which is not installed; "
                "code that comes with a checkpoint is never run"
            ) from error

    def _load(self, component: str, **kwargs: Any) -> Any:
        layout = self.checkpoint.layout
        source = layout.source
        kwargs |= {"subfolder": layout.path(component), "revision": layout.revision}
        load = self._class(component).from_pretrained
        try:
            return load(source, **kwargs)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if not layout.local:  # diffusers asks the hub about shards even when all are cached
                try:
                    return load(source, local_files_only=True, **kwargs)
                except Exception as second:
                    if is_out_of_memory(second):
                        raise
            raise SetupError(f"cannot load {component} from {source}: {error}") from error


def _dtype_name(dtype: torch.dtype) -> str:
    return next((key for key, full in DTYPES.items() if getattr(torch, full) == dtype), "fp32")


def _component_class(library: str, name: str) -> Any:
    # Any other library name is one of diffusers' pipeline packages, never code from the checkpoint.
    library, name = private_api.current_class(library, name)
    package = library if library in ("diffusers", "transformers") else f"diffusers.pipelines.{library}"
    return getattr(importlib.import_module(package), name)
