"""A stand-in for `cuda:0` on a machine with no GPU. docs/contributing.md says what it can and cannot show.

Its tensors are plain `torch.Tensor`s whose device is `cuda:0` and whose bytes are in host memory. A dispatch
mode applies CUDA's rules to each operator, counts what it costs, and then runs the CPU kernel.
"""

from tests.gpu.standin.install import standin_gpu
from tests.gpu.standin.memory import hollow, is_hollow
from tests.gpu.standin.state import Device

__all__ = ["Device", "hollow", "is_hollow", "standin_gpu"]
