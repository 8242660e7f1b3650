import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from models.check import random_weights, released_wan
from models.check.random_weights import add_weights, write_checkpoint
from models.errors import SetupError
from models.spec import Spec
from tests.models.parity import load
from tests.tiny.flux import save_flux


def test_the_built_in_wan_has_the_released_tensors(tmp_path, monkeypatch):
    stored = {}
    monkeypatch.setattr(random_weights, "snapshot_download", None)  # it must need no network
    monkeypatch.setattr(
        random_weights, "_write_shards", lambda path, _, tensors, __: stored.update({path.name: tensors})
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 2**40))
    write_checkpoint(released_wan.HUB_ID, tmp_path)
    millions = {name: sum(t.numel() for t in tensors.values()) // 10**6 for name, tensors in stored.items()}
    assert millions == {"text_encoder": 5680, "transformer": 1418, "vae": 126}
    assert (len(stored["text_encoder"]), len(stored["transformer"])) == (242, 825)
    dtypes = {name: {t.dtype for t in tensors.values()} for name, tensors in stored.items()}
    assert dtypes == {
        "text_encoder": {torch.bfloat16},
        "transformer": {torch.bfloat16},
        "vae": {torch.float32},
    }


def test_at_the_released_depth_it_loads_from_shards_and_stays_in_range_in_bf16(tmp_path, monkeypatch):
    files = released_wan.config_files()
    files["text_encoder/config.json"] |= {"d_model": 32, "d_ff": 32, "num_heads": 1, "vocab_size": 32}
    files["transformer/config.json"] |= {"text_dim": 32, "num_attention_heads": 1, "ffn_dim": 32}
    files["vae/config.json"]["base_dim"] = 4
    released_wan.write_configs(files, tmp_path)
    monkeypatch.setattr(random_weights, "SHARD_BYTES", 2**20)
    add_weights(tmp_path, "bf16")
    shards = list(tmp_path.glob("transformer/*.safetensors"))
    assert len(shards) > 1 and all(sum(t.nbytes for t in load_file(s).values()) <= 2**20 for s in shards)
    spec = Spec("a red circle", 16, 16, 1, 16, 2, guidance_scale=5.0, step_dump=True)
    output = load(tmp_path, dtype="bf16").generate([spec])
    assert 0.3 < output.steps[-1].std() < 3 and output.frames.std() > 2


def test_any_pipeline_is_built_from_its_config_files_alone(tmp_path):
    source = save_flux("dev", tmp_path / "flux")
    for path in [*source.rglob("*.safetensors"), *source.glob("tokenizer*/*")]:
        path.unlink()
    folder = write_checkpoint(str(source), tmp_path / "random", "fp32")
    assert json.loads((folder / "tokenizer/tokenizer_config.json").read_text())["model_max_length"] == 20
    spec = Spec("a red circle", 16, 16, 1, 1, 2, guidance_scale=3.5)
    assert load(folder).generate([spec]).frames.std() > 2


def test_what_cannot_be_written_is_refused(tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    with pytest.raises(SetupError, match="exists already"):
        write_checkpoint(released_wan.HUB_ID, tmp_path)
    with pytest.raises(SetupError, match="diffusers or transformers layout"):
        write_checkpoint(str(tmp_path / "empty"), tmp_path / "new")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 2**30))
    with pytest.raises(SetupError, match=r"need 13\.7 GiB .* has 1\.0 GiB free"):
        write_checkpoint(released_wan.HUB_ID, tmp_path / "new")
