"""How a stage takes its GPU and budget, with Ray's answers given by the test and real lock files."""

import pickle

import pytest

from deployments.planning.hardware import Node
from deployments.planning.service_plan import plan_service
from deployments.runtime.ray_worker import RayWorker
from deployments.runtime.stage_device import StageDevice
from deployments.settings.service import read_settings
from tests.nvml import pretend_driver


class OnOneGpu(RayWorker):
    def __init__(self, folder, share=None):
        self.shared_folder, self._share = folder, share

    def gpu_count(self):
        return 1

    def gpu_share(self, requested):
        return requested if self._share is None else self._share

    def select_gpu(self, offset):
        return "0"


@pytest.fixture
def setup(monkeypatch):
    pretend_driver(monkeypatch, 24)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    ((model, _),), _ = plan_service(
        read_settings({"models": [{"source": "demo"}], "vlm": None}), [Node("0", 1, 24)]
    )
    return model.stages["vae_decoder"]


def test_a_replacement_inherits_the_budget_once_the_old_replica_has_exited(setup, tmp_path):
    old_worker = OnOneGpu(tmp_path)
    old, new = StageDevice(setup, old_worker), StageDevice(setup, OnOneGpu(tmp_path))
    assert new.options.budget.bytes < old.options.budget.bytes
    assert new.inherit_planned_budget() is None
    old_worker._index_lock.close()  # as the kernel does when its process ends
    assert new.inherit_planned_budget().bytes == new.options.budget.bytes == old.options.budget.bytes
    assert OnOneGpu(tmp_path).claim_replica_index(setup.name, 1)


def test_a_stage_whose_gpu_was_configured_away_uses_the_cpu(setup, tmp_path):
    assert setup.options.device == "cuda"
    assert StageDevice(setup, OnOneGpu(tmp_path, share=0)).options.device == "cpu"


def test_a_worker_on_a_gpu_can_be_pickled_as_serve_does_after_start_up(setup, tmp_path):
    worker = OnOneGpu(tmp_path)
    StageDevice(setup, worker)
    worker.run_later(lambda: None)
    assert not OnOneGpu(tmp_path).claim_replica_index(setup.name, 0), "it holds a lock"
    assert vars(pickle.loads(pickle.dumps(worker))) == {}
