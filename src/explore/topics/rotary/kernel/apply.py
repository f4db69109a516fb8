"""`apply_rotary`: checks its operands, then picks the implementation for their device."""

import functools
import importlib.util

import torch
from torch import Tensor

from explore.topics.rotary.kernel import cpu
from explore.topics.rotary.kernel.operands import (
    NAMES,
    Operands,
    in_plain_memory,
    require_alike,
    require_safe_outputs,
    working_dtype,
)


def apply_rotary(
    x1: Tensor, x2: Tensor, cos: Tensor, sin: Tensor, out1: Tensor, out2: Tensor, conj: bool
) -> None:
    """Write `out1 = x1 cos - x2 sin` and `out2 = x1 sin + x2 cos`. `conj` rotates the other way.

    All six have one dtype (fp32, fp16, bf16 or fp64) and device, and any strides. `cos` and `sin`
    broadcast to the shape of the other four. An output may be one of the inputs, but may not
    partly overlap one. fp16 and bf16 are computed in fp32 and rounded once.
    """
    operands = Operands(x1, x2, cos, sin, out1, out2)
    require_alike(operands)
    if conj not in (True, False):
        raise TypeError(f"conj must be True or False, not {conj!r}.")
    if torch.is_grad_enabled():
        for name, tensor in zip(NAMES, operands, strict=True):
            if tensor.requires_grad:
                raise ValueError(
                    f"{name} requires a gradient, and apply_rotary records none. "
                    "Use rotary.rotate, which does, or call this under torch.no_grad()."
                )
    if x1.numel() == 0:
        return
    if in_plain_memory(*operands):
        require_safe_outputs(operands, [tensor.data_ptr() for tensor in operands])
        if run_fused(operands, bool(conj)):
            return
    elif out1 is out2:
        raise ValueError("out1 and out2 overlap in memory. Give each its own elements.")
    eager(*operands, bool(conj))


def run_fused(operands: Operands, conj: bool) -> bool:
    """Run this device's fused kernel on valid operands, or return False if it has none.

    `cos` and `sin` may be in fp32 where the rest is narrower.
    """
    if any(map(Tensor.is_neg, operands)):  # such a view's memory holds the opposite values
        return False
    if operands.x1.is_cpu and cpu.supports(operands.x1.dtype):
        cpu.launch(operands, conj)
    elif operands.x1.is_cuda and _has_triton():
        from explore.topics.rotary.kernel import gpu

        with torch.cuda.device(operands.x1.device):
            gpu.launch(operands, conj)
    else:
        return False
    # So that autograd notices if a tensor that it saved has been overwritten.
    torch.autograd.graph.increment_version(operands[4:])
    return True


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def rotated(x1: Tensor, x2: Tensor, cos: Tensor, sin: Tensor, conj: bool) -> tuple[Tensor, Tensor]:
    """The formula in plain torch, in the working dtype."""
    wide = working_dtype(x1.dtype)
    x1, x2, cos, sin = (t if t.dtype == wide else t.to(wide) for t in (x1, x2, cos, sin))
    if conj:
        sin = -sin
    return x1 * cos - x2 * sin, x1 * sin + x2 * cos


def eager(
    x1: Tensor, x2: Tensor, cos: Tensor, sin: Tensor, out1: Tensor, out2: Tensor, conj: bool
) -> None:
    """`apply_rotary` in plain torch, for any device."""
    first, second = rotated(x1, x2, cos, sin, conj)
    out1.copy_(first)
    out2.copy_(second)
