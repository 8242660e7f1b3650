"""Chooses a stage's device, explains why a GPU is unusable, and applies the `deterministic` setting."""

import os

import torch

from models.errors import SetupError
from models.loading.options import LoadOptions
from models.out_of_memory import use_expandable_segments


def device_for(options: LoadOptions) -> torch.device:
    if options.device == "cpu":
        return torch.device("cpu")
    use_expandable_segments()
    if not torch.cuda.is_available():
        raise SetupError(f"this stage has a GPU that PyTorch cannot use: {_why_no_cuda()}")
    device = torch.device("cuda", torch.cuda.current_device())
    major, minor = torch.cuda.get_device_capability(device)
    for key in ("dtype", "vae_dtype"):
        if getattr(options, key) == "bf16" and major < 8:
            raise SetupError(
                f"{key}: bf16 needs an Ampere GPU or later (compute capability 8.0), but "
                f"{torch.cuda.get_device_name(device)} has {major}.{minor}; set {key}: fp16"
            )
    return device


def _why_no_cuda() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build"
    cause = "it finds no device"
    try:
        torch.cuda.init()  # unlike is_available, this raises the driver's own complaint
    except RuntimeError as error:
        cause = str(error).strip().rstrip(".")
    return (
        f"{cause}. This torch is built for CUDA {torch.version.cuda}, and the default wheels (CUDA 13) need "
        "NVIDIA driver 580 or later. Check nvidia-smi and CUDA_VISIBLE_DEVICES, and give a container --gpus"
    )


def set_deterministic(on: bool) -> None:
    """Makes a request give the same bits each time on the same hardware and parallel layout.

    It affects the whole process. Call it before the first matmul, which is when cuBLAS reads its setting.
    """
    if on:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False  # choosing kernels by timing them is not repeatable
    if on != torch.are_deterministic_algorithms_enabled():  # the call imports the compiler, which is slow
        torch.use_deterministic_algorithms(on)
        torch.backends.cudnn.deterministic = on
        # Deterministic mode would fill every `torch.empty`, which is slow. We never read one unwritten.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
