"""The worker of a stage that shares its process, and so torch's global settings, with other stages."""

import contextlib
import threading
from collections.abc import Iterator

from deployments.runtime.worker import Worker
from models.errors import DeviceFailed

# While transformers and diffusers load a model, they change torch's default dtype and patch `nn.Module` for
# the whole process. So a load holds this lock, and starts only when no stage is computing.
_torch_lock = threading.Condition()
_computing: set["LocalWorker"] = set()


class LocalWorker(Worker):
    failure: Exception | None = None  # why the stage cannot work. No new process will replace it

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        with _torch_lock:
            _torch_lock.wait_for(lambda: not _computing)
            import torch  # here, so that planning works without torch

            yield
            self._threads = torch.get_num_threads()
            self._deterministic = torch.are_deterministic_algorithms_enabled()

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with _torch_lock:
            _computing.add(self)
        try:
            self._restore_torch_settings()
            yield
        except DeviceFailed as error:
            self.failure = error
            raise
        finally:
            with _torch_lock:
                _computing.discard(self)
                _torch_lock.notify_all()

    def claim_replica_index(self, deployment: str, index: int) -> bool:
        return True

    def gpu_count(self) -> int:
        return 1

    def gpu_share(self, requested: float) -> float:
        return requested

    def select_gpu(self, offset: int) -> str:
        return "0"

    def close(self) -> None:
        """Waits for the work in progress, and ends the thread."""
        self._thread.shutdown()

    def _restore_torch_settings(self) -> None:
        """A model that was loaded later may have changed them."""
        import torch

        from models.loading.device import set_deterministic

        set_deterministic(self._deterministic)
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
