"""What CUDA refuses and allows. On a GPU these check the rules; without one, that the stand-in keeps them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def ones(*shape, dtype=torch.float32):
    return torch.ones(*shape, dtype=dtype, device="cuda")


def attend(kernel, keys=64, dtype=torch.float16, mask=None):
    q, k = ones(1, 2, 64, 64, dtype=dtype), ones(1, 2, keys, 64, dtype=dtype)
    with sdpa_kernel(kernel):
        return F.scaled_dot_product_attention(q, k, k, mask)


MIXED, NO_KERNEL = "same device|different from other tensors", "No available kernel|No viable backend"
REFUSED = {
    "add": (lambda: ones(3) + torch.ones(3), MIXED),
    "cat": (lambda: torch.cat([ones(3), torch.ones(3)]), MIXED),
    "linear": (lambda: torch.nn.Linear(3, 2)(ones(2, 3)), MIXED),
    "embedding": (lambda: F.embedding(torch.tensor([0]), ones(2, 3)), MIXED),
    "in place on the host": (lambda: torch.ones(3).add_(ones(())), MIXED),
    "device indices into the host": (lambda: torch.ones(3)[ones(1, dtype=torch.long)], MIXED),
    "numpy": (lambda: ones(3).numpy(), "can't convert cuda"),
    "host generator": (
        lambda: torch.randn(2, device="cuda", generator=torch.Generator()),
        "'cuda' device type",
    ),
    "device generator": (lambda: torch.randn(2, generator=torch.Generator("cuda")), "'cpu' device type"),
    "layer norm": (
        lambda: F.layer_norm(ones(2, 4, dtype=torch.bfloat16), [4], ones(4), ones(4)),
        "scalar type",
    ),
    "group norm": (
        lambda: F.group_norm(ones(2, 4, dtype=torch.bfloat16), 2, ones(4), ones(4)),
        "scalar type",
    ),
    "cuDNN with one key": (lambda: attend(SDPBackend.CUDNN_ATTENTION, keys=1), NO_KERNEL),
    "flash in float32": (lambda: attend(SDPBackend.FLASH_ATTENTION, dtype=torch.float32), NO_KERNEL),
    "flash with a mask": (lambda: attend(SDPBackend.FLASH_ATTENTION, mask=ones(64, 64) > 0), NO_KERNEL),
    "pinning a device tensor": (lambda: ones(3).pin_memory(), "cannot pin"),
    "moving a meta tensor": (lambda: torch.ones(3, device="meta").to("cuda"), "meta tensor"),
    "a card that is not there": (lambda: torch.ones(1, device="cuda:99"), "invalid device ordinal"),
}
ALLOWED = {
    "a host scalar": (lambda: ones(2) * torch.tensor(2.0), [2, 2]),
    "host indices": (lambda: torch.arange(3, device="cuda")[torch.tensor([2, 0])], [2, 0]),
    "a host mask": (lambda: torch.arange(3, device="cuda")[torch.tensor([True, False, True])], [0, 2]),
    "copying across": (lambda: ones(2).copy_(torch.zeros(2)), [0, 0]),
    "a list of device scalars": (lambda: torch.tensor([ones(()), ones(()) * 2], device="cuda"), [1, 2]),
    "a meta template": (lambda: torch.ones_like(torch.empty(2, device="meta"), device="cuda"), [1, 1]),
    "an out argument": (lambda: torch.add(ones(2), 1, out=ones(0)), [2, 2]),
    "a device generator": (
        lambda: torch.rand(2, device="cuda", generator=torch.Generator("cuda")) < 1,
        [1, 1],
    ),
    "batch norm": (lambda: F.batch_norm(ones(1, 2, 1, 1), ones(2), ones(2)).flatten(), [0, 0]),
    "efficient with one key": (lambda: attend(SDPBackend.EFFICIENT_ATTENTION, keys=1)[0, 0, 0, :2], [1, 1]),
    "another thread": (lambda: ThreadPoolExecutor(1).submit(lambda: ones(2) + 1).result(), [2, 2]),
}
MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


@MODES
@pytest.mark.filterwarnings("ignore::UserWarning")  # torch says why it passed over each attention kernel
@pytest.mark.parametrize("case", REFUSED)
def test_refused(gpu, case, mode):
    call, message = REFUSED[case]
    with mode(), pytest.raises((RuntimeError, TypeError), match=message):
        call()


@MODES
@pytest.mark.parametrize("case", ALLOWED)
def test_allowed(gpu, case, mode):
    call, expected = ALLOWED[case]
    with mode():
        result = call()
        assert result.device == torch.device("cuda", 0)
        assert result.tolist() == expected


def test_views_share_their_bytes_and_copies_do_not(gpu):
    host = torch.zeros(2, 2)
    x = host.cuda()
    x.T[0] = 1
    x.cpu().add_(5)
    assert (x.tolist(), host.tolist()) == ([[1, 0], [1, 0]], [[0, 0], [0, 0]])


def test_autocast_applies(gpu):
    with torch.autocast("cuda", torch.float16):
        assert (ones(2, 2) @ ones(2, 2)).dtype == torch.float16


def test_running_out_of_memory_passes(gpu):
    before = gpu.allocated()
    with gpu.limited(spare=2**25), pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**26, dtype=torch.uint8, device="cuda")
    assert gpu.allocated() == before
    kept = torch.empty(2**26, dtype=torch.uint8, device="cuda")
    assert gpu.allocated() == before + kept.nbytes


@MODES
def test_pinned_memory(gpu, mode):
    with mode():
        pageable = torch.ones(8)
        pinned = pageable.pin_memory()
        assert pinned.is_pinned() and pinned[2:].view(2, 3).is_pinned()
        assert pinned.pin_memory().data_ptr() == pinned.data_ptr()
        assert torch.empty(8, pin_memory=True).is_pinned() and torch.tensor([1], pin_memory=True).is_pinned()
        assert not (pageable.is_pinned() or pinned.clone().is_pinned() or pinned.cuda().is_pinned())


def test_registering_host_memory_pins_it_in_place(gpu):
    x, runtime = torch.ones(2**16), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(x.data_ptr(), x.nbytes, 0))
    assert x[5:].is_pinned()
    torch.cuda.check_error(runtime.cudaHostUnregister(x.data_ptr()))
    assert not x.is_pinned()


@pytest.mark.parametrize("library", ["diffusers", "transformers"])
def test_checkpoints_load_straight_to_the_device(gpu, library, tmp_path):
    if library == "diffusers":
        from diffusers import AutoencoderKL

        saved = AutoencoderKL(block_out_channels=[8], norm_num_groups=2)
    else:
        from transformers import T5Config, T5EncoderModel

        saved = T5EncoderModel(T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2))
    saved.save_pretrained(tmp_path)
    offline = {"use_kernels": False} if library == "transformers" else {}
    loaded = type(saved).from_pretrained(tmp_path, device_map="cuda", **offline).state_dict()
    for name, weight in saved.state_dict().items():
        assert loaded[name].is_cuda and torch.equal(loaded[name].cpu(), weight)
