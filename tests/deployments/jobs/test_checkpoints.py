import asyncio
import pickle
import tracemalloc
from types import SimpleNamespace

import numpy as np

from deployments.jobs.checkpoints import JobCheckpoints
from deployments.runtime.budgets import MIB
from deployments.storage.files import FileStorage
from models.wire import Array, SavedRun


def test_a_loaded_checkpoint_waits_on_the_disk(tmp_path):
    data = np.random.default_rng(0).integers(0, 256, 16 * MIB, np.uint8)
    job = SimpleNamespace(id="job", folder="videos/job", runs=1, request={"fields": {"steps": 4}})
    checkpoints = JobCheckpoints(job, FileStorage(str(tmp_path / "data")), tmp_path, 30, lambda: None)
    asyncio.run(checkpoints.store(7, SavedRun(2, {"latents": Array(data, "uint8", data.shape)}, {})))
    tracemalloc.start()
    try:
        saved = asyncio.run(checkpoints.load(7))
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2 * MIB and peak > data.nbytes
    assert np.array_equal(pickle.loads(pickle.dumps(saved)).arrays["latents"].data, data)
