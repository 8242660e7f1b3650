import numpy as np
from safetensors.numpy import save

from deployments.generation.step_dump import StepDump


def test_the_file_is_what_safetensors_writes_and_a_repeated_step_replaces_the_first(tmp_path):
    latents = np.random.default_rng(0).random((4, 2, 3, 5), np.float32)
    dump = StepDump(tmp_path)
    for index, row in ((0, 0), (1, 1), (2, 2), (1, 3)):
        dump.add(index, latents[row])
    dump.save(path := tmp_path / "dump")
    assert path.read_bytes() == save({"step_000": latents[0], "step_001": latents[3], "step_002": latents[2]})
    assert list(tmp_path.iterdir()) == [path]
