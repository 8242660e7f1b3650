"""Makes a file that replaces a component, and a checkpoint that has the same weights dequantised by hand."""

import shutil

import torch

from models.loading.checkpoint import Checkpoint
from models.loading.loader import Loader
from models.loading.options import LoadOptions
from models.parallel.mesh import Mesh
from tests.tiny.weight_files import write


def loader(folder, **options):
    return Loader(Checkpoint.open(str(folder)), LoadOptions(**options), Mesh())


def other_weights(model):
    """A state dict that differs from the model's in every tensor, and keeps tied ones equal."""
    generator = torch.Generator().manual_seed(7)
    for tensor in {id(t): t for t in model.state_dict(keep_vars=True).values()}.values():
        if tensor.is_floating_point():
            tensor.data = tensor.data + 0.02 * torch.rand(tensor.shape, generator=generator)
    return model.state_dict()


def without_weights(folder, copy, *components):
    shutil.copytree(folder, copy)
    for path in (path for name in components for path in (copy / name).glob("*.safetensors")):
        path.unlink()
    return copy


def replacements(folder, scratch, forms, names=dict):
    """Files for these components, and a copy of the checkpoint that has their weights in float32.

    `names` must only rename the keys.
    """
    reference, files = shutil.copytree(folder, scratch / "reference"), {}
    for component, form in forms.items():
        model = loader(folder).model(component)
        state = other_weights(model)
        path = scratch / f"{component}.{'gguf' if form.isupper() else 'safetensors'}"
        values = write(path, names(state), form)
        model.load_state_dict(dict(zip(state, values.values(), strict=True)))
        model.save_pretrained(reference / component)
        files[component] = str(path)
    return files, reference
