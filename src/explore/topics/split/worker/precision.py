"""The precision at which a device multiplies fp32 matrices, and the CPU imitating it.

A TPU rounds the operands of a matmul or a convolution to bf16 unless it is told otherwise, and so
does Neuron's compiler under `--auto-cast`. That is no fault, so the CPU's own error, which is the
yardstick for rounding, is measured with its operands rounded in the same way.
"""

import contextlib
import os
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from explore import packages
from explore.topics.split.locating.op_history import mapped
from explore.topics.split.worker import xla

FP32_BITS = 24  # significant bits, with the implicit one
_TPU_BITS = {"default": 8, "high": 14, "highest": 22}  # as torch_xla.backends documents them
_NEURON_BITS = {"bf16": 8, "fp16": 11, "tf32": 11, "fp8_e4m3": 4}
_NEURON_STOPS_CASTING = (2, 22)  # the neuronx-cc of Neuron 2.27
# The CPU has fused kernels for attention and recurrent layers, whose matmuls cannot be seen.
_MULTIPLIES = re.compile(
    r"aten::(_?(add|badd)?b?mm|(add)?mv|v?dot|_trilinear|_addmm_activation)$"
    r"|convolution|attention|transformer_encoder|rnn_layer"
)


@dataclass(frozen=True)
class Precision:
    bits: int = FP32_BITS  # that are kept of each fp32 operand
    setting: str = ""  # in the device's own words; empty on the CPU, which has no such setting
    every_op: bool = False

    def operands(self, op: Any, args: Any) -> Any:
        """The positional arguments of `op`, rounded as the device would round them."""
        name = op._schema.name
        rounds = self.every_op or _MULTIPLIES.search(name)
        if self.bits == FP32_BITS or not rounds or op.is_view or op._schema.is_mutable:
            return args
        addends = 1 if "add" in name and not self.every_op else 0  # a bias is not multiplied
        return [*args[:addends], *mapped(self._rounded, args[addends:], only=torch.Tensor)]

    def imitated(self) -> contextlib.AbstractContextManager[Any]:
        """Inside this context, the CPU multiplies at this precision."""
        return contextlib.nullcontext() if self.bits == FP32_BITS else _RoundingOperands(self)

    def _rounded(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != torch.float32:
            return tensor
        fraction, exponent = torch.frexp(tensor.double())
        rounded = (fraction * 2**self.bits).round() / 2**self.bits
        return torch.mul(rounded, torch.exp2(exponent.double())).float()


def in_force() -> Precision:
    """Read it after `prepare`, which is where a user changes it."""
    device = xla.device_type()
    if device == "TPU":
        name = xla.matmul_precision()
        return Precision(_TPU_BITS[name], f"matmul precision {name!r}")
    if device == "NEURON":
        compiler = packages.find("neuronx-cc")
        return on_neuron(
            os.environ.get("NEURON_CC_FLAGS", ""), compiler.version if compiler else ""
        )
    return Precision()


def on_neuron(flags: str, compiler_version: str) -> Precision:
    """From the flags that neuronx-cc is given, and its version, which decides their defaults."""
    options = dict(re.findall(r"--(auto-cast(?:-type)?)[=\s]+['\"]?(\w+)", flags))
    release = tuple(map(int, re.findall(r"\d+", compiler_version)[:2]))
    casts_by_default = bool(release) and release < _NEURON_STOPS_CASTING
    scope = options.get("auto-cast", "matmult" if casts_by_default else "none")
    if scope == "none":
        return Precision(setting="--auto-cast=none")
    dtype = options.get("auto-cast-type", "bf16")
    if dtype not in _NEURON_BITS:
        raise ValueError(f"NEURON_CC_FLAGS has an unknown --auto-cast-type, {dtype!r}")
    return Precision(_NEURON_BITS[dtype], f"--auto-cast={scope} to {dtype}", scope == "all")


class _RoundingOperands(TorchDispatchMode):
    def __init__(self, precision: Precision) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._precision = precision

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*self._precision.operands(op, args), **(kwargs or {}))
