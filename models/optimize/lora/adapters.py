"""A stage's LoRAs: the configured ones, read at start-up, and a bounded cache of those in `lora_dir`."""

from collections.abc import Iterable
from typing import Any

import torch

from models.errors import BadLora, Refused
from models.families.protocol import Family
from models.loading.loader import Loader
from models.loading.lora.folder import pin
from models.loading.lora.sources import fetch
from models.optimize.lora.loading import LoadedLora, load
from models.optimize.lora.merging import naming
from models.optimize.lora.overlay import Overlay
from models.optimize.lora.reading import read_keys
from models.spec import Spec
from models.spec.lora_file import LoraFile


class LoraAdapters:
    """All are kept in host memory. Only those that are selected go to the device."""

    def __init__(self, loader: Loader, family: Family, stage: str) -> None:
        self._loader, self._family, self._is_denoiser = loader, family, stage == "denoiser"
        self._overlay = Overlay(loader.device, loader.dtype)
        self._configured: dict[str, LoadedLora] = {}
        self._merged = dict(loader.merger.merged)
        self._cached: dict[LoraFile, LoadedLora] = {}  # the least recently used first
        self._selected: list[tuple[LoadedLora, float]] = []
        for name, lora in loader.options.loras.items():
            with naming(name, lora):
                if name in self._merged:
                    self._check_all_parts_run(self._merged[name])
                    continue
                file = fetch(name, lora)
                # The denoiser reads every file, since it reports their hashes.
                if self._is_denoiser or any(key.is_text for key in read_keys(file).values()):
                    loaded = self._load(file)
                    if lora.merge and loaded.patches:
                        raise BadLora("it cannot be merged, since the family does not call Loader.adopt")
                    (self._merged if lora.merge else self._configured)[name] = loaded

    def prepare(self, spec: Spec) -> list[LoadedLora]:
        """Reads those of the request's files that are not cached. Raises `Refused` for a bad one."""
        options = self._loader.options
        files, folder = spec.lora_files, options.lora_dir
        if not files and (names := [name for name in spec.lora if name not in options.loras]):
            if folder is None:
                raise Refused(f"there is no lora {names[0]!r}", "lora")
            files = pin(folder, names, options.dtype)  # the spec did not come through the ingress
        files = tuple(f for f in files if self._is_denoiser or (f.text_values and self._loader.modules))
        if folder and any(file not in self._cached for file in files):
            self.deselect()  # or its hooks would keep evicted tensors alive
            self._evict_for(files, folder.max_bytes if self._is_denoiser else folder.max_text_bytes)
        for file in files:
            try:
                self._cached[file] = self._cached.pop(file) if file in self._cached else self._load(file)
            except BadLora as error:
                raise Refused(f"lora {file.label!r} cannot be used: {error}", "lora") from None
        configured = [self._configured[name] for name in sorted(spec.lora) if name in self._configured]
        return configured + [self._cached[file] for file in files]

    def select(self, spec: Spec) -> None:
        """Applies the request's LoRAs, and no others."""
        wanted = [(lora, spec.lora[lora.file.name]) for lora in self.prepare(spec)]
        if [(lora.file, s) for lora, s in wanted] == [(lora.file, s) for lora, s in self._selected]:
            return
        self.deselect()
        try:
            self._overlay.apply((t, patch, s) for lora, s in wanted if s for t, patch in lora.patches)
        except BaseException:
            self._overlay.remove()
            raise
        self._selected = wanted

    def prepare_to_compile(self, blocks: Iterable[torch.nn.Module]) -> None:
        """Lets requests change these blocks' LoRAs with no recompile."""
        if self._configured or self._loader.options.lora_dir:
            self._overlay.add_slots(blocks)

    def deselect(self) -> None:
        self._overlay.remove()
        self._selected = []

    def release(self) -> None:
        """Safe between steps. Without offload the plan has room for LoRAs on the GPU, so they stay there."""
        if self._loader.options.offload != "none":
            self._overlay.free_uploads()

    def end_request(self) -> None:
        if self._loader.options.offload != "none":
            self.deselect()

    def warnings(self) -> list[str]:
        return [warning for lora in self._in_use() for warning in lora.warnings]

    def effective(self) -> dict[str, Any]:
        """What a response says about the LoRAs in use; nothing if there are none."""
        used, loras = self._in_use(), self._loader.options.loras
        two_experts = "transformer_2" in self._loader.modules
        report = {
            "lora_sha256": {lora.file.label: lora.sha256 for lora in used},
            "lora_experts": {lora.file.label: lora.file.expert for lora in used if two_experts},
            "merged_loras": {name: loras[name].strength for name in self._merged},
        }
        return {key: value for key, value in report.items() if value}

    def identity(self) -> object:
        """What decides the effect of the LoRAs in use, besides the request's strengths."""
        configs = {lora.file.label: lora.file.peft_config for lora in self._in_use()}
        return self.effective(), configs

    def _in_use(self) -> list[LoadedLora]:
        return [*self._merged.values(), *(lora for lora, _ in self._selected)]

    def _load(self, file: LoraFile) -> LoadedLora:
        loader = self._loader
        lora = load(file, loader.checkpoint, loader.modules, loader.dtype)
        self._check_all_parts_run(lora)
        return lora

    def _check_all_parts_run(self, lora: LoadedLora) -> None:
        for component in sorted(lora.components - set(self._loader.modules)) if self._is_denoiser else ():
            if self._family.stage_of(component) != "text_encoder":
                raise BadLora(f"it is for the {component}, which this model does not run")

    def _evict_for(self, files: tuple[LoraFile, ...], limit: int) -> None:
        """Drops older versions of these files, then the least recently used, until all fit in `limit`."""

        def size() -> int:
            held = {*self._cached, *files}
            values = sum(file.values if self._is_denoiser else file.text_values for file in held)
            return values * self._loader.dtype.itemsize

        paths = {file.path for file in files}
        others = sorted((f for f in self._cached if f not in files), key=lambda f: f.path not in paths)
        for file in others:
            if file.path in paths or size() > limit:
                del self._cached[file]
