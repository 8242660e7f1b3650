"""Checks and sizes a model's `components` for planning, from file headers, as start-up would.

diffusers' converters need torch, so a process that has not imported it runs this file as a subprocess.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

from models.errors import SetupError
from models.loading.checkpoint import INDEX, Checkpoint
from models.loading.components.location import PICKLES, WeightFiles, locate
from models.loading.file_header import pin, read_header
from models.loading.hub_url import parse_hub_url
from models.loading.options import LoadOptions
from models.loading.variants import choose_weights
from models.loading.weight_sizes import TensorInfo, component_tensors, has_weights, is_reachable

Surveyed = dict[str, dict[str, TensorInfo] | None]  # None for a pickle that has not been downloaded
_CHILD_TIMEOUT_S = 900
_surveys: dict[str, Surveyed] = {}


def survey(checkpoint: Checkpoint, options: LoadOptions) -> Surveyed:
    """The weights, as they will be in memory, of each component that has `own_files`. Raises `SetupError`."""
    check_names(checkpoint, options)
    found = {name: own_files(checkpoint, name, options) for name in _with_weights(checkpoint)}
    if not (files := {name: each for name, each in found.items() if each}):
        return {}
    states = [path.stat() for each in files.values() for name in each.names if (path := each.on_disk(name))]
    key = repr((checkpoint, files, [(state.st_size, state.st_mtime_ns) for state in states]))
    if key not in _surveys:
        _surveys[key] = (_survey if "torch" in sys.modules else _survey_in_child)(checkpoint, files)
    for name, tensors in _surveys[key].items():
        if any(tensor.quantised for tensor in (tensors or {}).values()):
            check_quantised(name, options)
    return _surveys[key]


def pinned(components: Mapping[str, str]) -> dict[str, str]:
    """With each hub URL at one commit, so that replicas started later load the same weights."""
    found = dict(components)
    for name, where in components.items():
        if url := parse_hub_url(where):
            with about(f"components.{name}"):
                files = locate(name, where)
                commit = pin(files.home, files.names[0]).revision
            view = "blob" if files.names == (url.path,) else "tree"
            found[name] = f"https://huggingface.co/{url.repo}/{view}/{commit}/{quote(url.path)}".rstrip("/")
    return found


def check_names(checkpoint: Checkpoint, options: LoadOptions) -> None:
    for name in options.components:
        if name not in (valid := _with_weights(checkpoint)):
            raise SetupError(
                f"components: {checkpoint.source} has no {name} to replace; valid: {', '.join(valid)}"
            )


def own_files(checkpoint: Checkpoint, component: str, options: LoadOptions) -> WeightFiles | None:
    """The files of a component that is replaced, or is in fp8. None if `from_pretrained` can load it."""
    if where := options.components.get(component):
        with about(f"components.{component}"):
            return locate(component, where)
    if checkpoint.bundled:
        if component not in checkpoint.bundled:
            raise SetupError(f"{checkpoint.location} has no {component}; give one as components.{component}")
        return locate(component, checkpoint.bundled[component])
    tensors = component_tensors(checkpoint, component, options.dtype) or {}
    if not any(tensor.quantised for tensor in tensors.values()):
        return None
    if checkpoint.config(component).get("quantization_config"):  # a library's own format, which it loads
        return None
    scaled = any(name.endswith((".scale_weight", ".weight_scale")) for name in tensors)
    # Plain fp8 can also be widened as it loads, which these settings need.
    weights = choose_weights(checkpoint, component, options.dtype)
    if weights is None or (_clash(component, options) and not scaled):
        return None
    repository = Checkpoint(checkpoint.source, checkpoint.revision)
    return WeightFiles(repository, tuple(map(checkpoint.path, weights.names(checkpoint))))


def check_quantised(component: str, options: LoadOptions) -> None:
    """Refuses the settings that do not go with a component whose file is quantised."""
    if key := _clash(component, options):
        fix = "remove merge, and name the LoRA in defaults.lora" if key == "merge" else f"remove {key}"
        raise SetupError(f"{key} cannot be combined with a {component} whose file is quantised; {fix}")


def check_divisible(checkpoint: Checkpoint, component: str) -> None:
    """Only the library that wrote such a folder can read it, and it reads all of it."""
    if checkpoint.config(component).get("quantization_config"):
        raise SetupError(
            f"shard_weights and tensor_parallel cannot divide the {component} of {checkpoint.location}, "
            "which has a quantization_config; use the unquantised model, and set quant"
        )


def check_prediction(unet: str, prediction_type: str | None) -> None:
    """A v-prediction UNet has the usual weights and a marker. With the wrong scheduler it makes noise."""
    files = locate("unet", unet)
    marked = (
        files.names[0].endswith(".safetensors") and "v_pred" in read_header(files.home, files.names[0]).shapes
    )
    if marked and prediction_type != "v_prediction":
        raise SetupError(f"components.unet: {files} has v_pred; set options.prediction_type: v_prediction")


def _clash(component: str, options: LoadOptions) -> str | None:
    denoiser = component.startswith(("transformer", "unet"))
    expert = "low" if component == "transformer_2" else "high"
    if denoiser and any(lora.merge and lora.expert in (expert, "both") for lora in options.loras.values()):
        return "merge"
    keys = "quant", "compile", "cuda_graphs"
    return next((key for key in keys if denoiser and getattr(options, key)), None)


def _with_weights(checkpoint: Checkpoint) -> list[str]:
    indexed = is_reachable(checkpoint, INDEX) and checkpoint.file(INDEX)
    return [name for name in checkpoint.components() if has_weights(name)] if indexed else []


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """Says in a `SetupError` which component or file it is about."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{subject}: {error}") from error


def _survey(checkpoint: Checkpoint, files: Mapping[str, WeightFiles]) -> Surveyed:
    from models.loading.components.matching import loaded_tensors
    from models.loading.loader import Loader
    from models.parallel.mesh import Mesh

    loader, found = Loader(checkpoint, LoadOptions(), Mesh()), Surveyed()
    for name, each in files.items():
        if any(file.lower().endswith(PICKLES) and not each.on_disk(file) for file in each.names):
            found[name] = None
        else:
            found[name] = loaded_tensors(*loader.match(name, each))
    return found


def _survey_in_child(checkpoint: Checkpoint, files: Mapping[str, WeightFiles]) -> Surveyed:
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]))
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((checkpoint, files)),
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        timeout=_CHILD_TIMEOUT_S,
        check=False,
    )
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SetupError(f"components: the files could not be checked: {cause}")
    answer = pickle.loads(child.stdout)
    if isinstance(answer, SetupError):
        raise answer
    return answer


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        try:
            result: object = _survey(*pickle.load(sys.stdin.buffer))
        except SetupError as refusal:
            result = refusal
    pickle.dump(result, sys.stdout.buffer)
