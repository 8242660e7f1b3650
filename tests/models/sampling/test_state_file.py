"""A sampler's state comes back from its file as it was, or not at all."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from models.sampling import state_file
from models.sampling.state_file import DamagedState, read_state, write_state
from models.sampling.state_tree import decode_state, encode_state
from models.wire import SavedRun
from tests.models.pausing import through_file

CPU = torch.device("cpu")


def saved_run(state):
    tree, arrays = encode_state(state, CPU)
    return SavedRun(3, arrays, {"state": tree})


def round_trip(state, path):
    saved = through_file(saved_run(state), path / "state")
    return decode_state(saved.values["state"], saved.arrays, CPU)


@pytest.fixture
def data(tmp_path):
    write_state(saved_run([torch.arange(4), torch.ones(2, dtype=torch.bfloat16)]), tmp_path / "state")
    return (tmp_path / "state").read_bytes()


def test_tensors_keep_their_dtype_and_memory_layout(tmp_path):
    block = torch.randn(2, 3, 4, 5)
    tensors = [block.bfloat16(), block.mT, block[:, 1:], block[:1].expand(3, -1, -1, -1), block > 0]
    tensors += [block.contiguous(memory_format=torch.channels_last), torch.tensor(2.5), torch.empty(1, 0)]
    for got, want in zip(round_trip(tensors, tmp_path), tensors, strict=True):
        assert (got.dtype, got.stride()) == (want.dtype, want.stride())
        assert torch.equal(got, want)


def test_other_values_keep_their_type(tmp_path):
    state = {1: (np.float32(0.1), np.float64(2), np.eye(2)), ("a",): [float("inf"), 1.0, 1, None, b"", b"x"]}
    assert repr(round_trip(state, tmp_path)) == repr(state)
    with pytest.raises(TypeError, match="cannot hold a set"):
        saved_run({"seen": {1}})


def test_every_flipped_bit_is_noticed(data):
    assert read_state(data).step == 3
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DamagedState):
            read_state(bytes(flipped))


def test_every_truncation_is_noticed(data):
    for length in range(len(data)):
        with pytest.raises(DamagedState, match="cut short"):
            read_state(data[:length])


def test_an_unknown_format_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as later_version:
        later_version.setattr(state_file, "FORMAT", "2")
        write_state(saved_run([]), tmp_path / "state")
    with pytest.raises(DamagedState, match="format is 2, and this version reads format 1"):
        read_state((tmp_path / "state").read_bytes())


def test_it_is_a_safetensors_file_that_needs_no_torch(data):
    assert json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["format"] == "1"
    code = (
        "import sys, models.sampling.state_file, models.families.protocol; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
