"""`reelserve check` on the forms of `source` that a stock pipeline does not load by itself."""

import pytest
import torch
from diffusers import DiffusionPipeline

from tests.reelserve.cli.test_check import ON_CPU, config, contained  # noqa: F401
from tests.tiny.all_in_one import all_in_one
from tests.tiny.sd import save_sd
from tests.tiny.weight_files import save


@pytest.mark.parametrize("form", ["variant", "file"])
def test_it_agrees_with_the_stock_pipeline(cli, config, tmp_path, form):  # noqa: F811
    folder = save_sd("sdxl", tmp_path / "folder")
    if form == "variant":
        half = DiffusionPipeline.from_pretrained(folder, dtype=torch.float16)
        half.save_pretrained(tmp_path / "half", variant="fp16")
        keys = {"source": str(tmp_path / "half"), "options": {"prediction_type": "v_prediction"}}
    else:
        state = all_in_one("sdxl", folder) | dict.fromkeys(("v_pred", "ztsnr"), torch.zeros(0))
        keys = {"source": str(save(tmp_path / "mix.safetensors", state)), "configs": str(folder)}
    result = cli("check", config(keys | ON_CPU), "--json", "--size", "16x16", "--steps", "2")
    [checked] = result.json["models"]
    assert (result.code, checked["status"]) == (0, "ok"), checked
