"""Components on the hub: planning reads headers only, and the replaced weights are never downloaded."""

import shutil

import pytest
import torch

from deployments.planning.served_models import open_models
from deployments.settings.model import ModelSettings
from models.errors import SetupError
from models.loading.loader import Loader
from models.optimize.quant import dequantize
from models.parallel.mesh import Mesh
from tests.models.loading.replacing import loader, replacements
from tests.tiny.wan import save_wan
from tests.tiny.weight_files import save

URL = "https://huggingface.co/someone/parts"


def opened(**components):
    (model,) = open_models([ModelSettings(source="someone/wan", components=components)], [])
    return model.family, model.load_options(on_gpu=False)


def test_files_and_folders_load_by_url_also_offline(hub, saved, tmp_path):
    folder, parts = saved(save_wan, "2.2-t2v-a14b"), tmp_path / "parts"
    _, reference = replacements(folder, parts, {"transformer": "Q8_0", "transformer_2": "scale_weight"})
    save(parts / "vae.pth", loader(folder).model("vae").state_dict())
    hub.add("someone/wan", folder)
    commit = hub.add("someone/parts", parts)
    urls = {
        "transformer": f"{URL}/blob/main/transformer.gguf",
        "transformer_2": f"{URL}/resolve/main/transformer_2.safetensors?download=true",
        "text_encoder": f"{URL}/tree/main/reference",
        "vae": f"{URL}/blob/main/vae.pth",
    }
    family, options = opened(**urls)
    assert all(commit in url for url in options.components.values())
    planned = [family.memory(stage, options).weights for stage in ("denoiser", "vae_decoder")]
    assert [name for name in hub.downloads if not name.endswith(".json")] == []

    for go_offline in (False, True):
        if go_offline:
            hub.go_offline()
            family, options = opened(**urls)
        for name in urls:
            got = Loader(family.checkpoint, options, Mesh()).model(name).state_dict()
            want = loader(reference).model(name).state_dict()
            torch.testing.assert_close({key: dequantize(t) for key, t in got.items()}, want, rtol=0, atol=0)
    assert hub.weights_downloaded() == [
        "reference/text_encoder/model.safetensors",
        "transformer_2.safetensors",
    ]
    assert [family.memory(stage, options).weights for stage in ("denoiser", "vae_decoder")] == planned


def test_planning_refuses_a_wrong_url_or_file(hub, saved, tmp_path):
    folder = saved(save_wan, "2.1-t2v")
    hub.add("someone/wan", folder)
    hub.add("someone/parts", shutil.copytree(folder / "vae", tmp_path / "parts"))
    with pytest.raises(SetupError, match=r"components\.vae: .* has no file absent\.pth"):
        opened(vae=f"{URL}/blob/main/absent.pth")
    with pytest.raises(SetupError, match="for another model"):
        opened(transformer=URL)
    assert hub.weights_downloaded() == []
