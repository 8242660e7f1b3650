"""CPU replacements for the operators that only CUDA has, each with the limits of the original.

The attention kernels' limits are those of aten/src/ATen/native/transformers/cuda/sdp_utils.cpp in torch.
"""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.gpu.standin import state

aten = torch.ops.aten
SDPA = aten.scaled_dot_product_attention
_HALF = (torch.float16, torch.bfloat16)


def _flash_accepts(q, k, mask):
    return state.device.capability >= (8, 0) and q.dtype in _HALF and mask is None and q.shape[-1] <= 256


def _cudnn_accepts(q, k, mask):
    return state.device.capability >= (8, 0) and q.dtype in _HALF and k.shape[-2] != 1


def _efficient_accepts(q, k, mask):
    return q.dtype in (torch.float16, torch.float32) or (
        q.dtype == torch.bfloat16 and state.device.capability >= (8, 0)
    )


_BACKENDS = {
    SDPBackend.FLASH_ATTENTION: (torch.backends.cuda.flash_sdp_enabled, _flash_accepts),
    SDPBackend.EFFICIENT_ATTENTION: (torch.backends.cuda.mem_efficient_sdp_enabled, _efficient_accepts),
    SDPBackend.MATH: (torch.backends.cuda.math_sdp_enabled, lambda *_: True),
    SDPBackend.CUDNN_ATTENTION: (torch.backends.cuda.cudnn_sdp_enabled, _cudnn_accepts),
}


def _choice(q, k, v, attn_mask=None, *_, **__):
    first = [SDPBackend.CUDNN_ATTENTION] if state.device.capability[0] in (9, 10) else []
    for backend in [*first, *_BACKENDS]:
        enabled, accepts = _BACKENDS[backend]
        if enabled() and accepts(q, k, attn_mask):
            return int(backend)
    raise RuntimeError("No available kernel. Aborting execution.")


def _attention(q, k, v, attn_mask=None, *args, **kwargs):
    flags = torch.backends.cuda
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError(
            f"Expected query, key, and value to have the same dtype: {q.dtype, k.dtype, v.dtype}"
        )
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, q.dtype):
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    _choice(q, k, v, attn_mask)
    _count_attention(q, k, v)
    if q.is_meta:
        return _attention_output(q, v)
    if flags.math_sdp_enabled() and flags.flash_sdp_enabled():
        return SDPA(q, k, v, attn_mask, *args, **kwargs)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # the two that the CPU has
        return SDPA(q, k, v, attn_mask, *args, **kwargs)


def _count_attention(q, k, v):
    state.device.flops += 2 * q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1])


def _attention_output(q, v):
    """A fused kernel allocates its output and never the scores, as the meta kernel would."""
    return torch.empty_like(q) if q.shape[-1] == v.shape[-1] else q.new_empty(*q.shape[:-1], v.shape[-1])


def _with_logsumexp(name, accepts, lay_out):
    def kernel(q, k, v, *_, scale=None, **__):
        if not accepts(q, k, None):
            raise RuntimeError(f"{name} attention does not support {q.dtype} keys of {tuple(k.shape)} here")
        _count_attention(q, k, v)
        if q.is_meta:
            output, logsumexp = _attention_output(q, v), q.new_empty(q.shape[:3], dtype=torch.float32)
        else:
            output, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=scale)
        outputs = 4 if accepts is _efficient_accepts else 9  # the rest serve the backward pass
        unused = [0 if index in (4, 5) else q.new_empty(0) for index in range(2, outputs)]
        return output, lay_out(logsumexp), *unused

    return kernel


def _rms_norm(x, shape, weight, eps):
    return torch.empty_like(x) if x.is_meta else torch.rms_norm(x, shape, weight, eps), x.new_empty(0)


KERNELS = {
    SDPA: _attention,
    aten._scaled_dot_product_flash_attention: _with_logsumexp("Flash", _flash_accepts, lambda x: x),
    aten._scaled_dot_product_cudnn_attention: _with_logsumexp(
        "cuDNN", _cudnn_accepts, lambda x: x[..., None]
    ),
    aten._scaled_dot_product_efficient_attention: _with_logsumexp(
        "Efficient", _efficient_accepts, lambda x: torch.nn.functional.pad(x, (0, -x.shape[-1] % 32))
    ),
    aten._fused_sdp_choice: _choice,
    aten._fused_rms_norm: _rms_norm,
}
