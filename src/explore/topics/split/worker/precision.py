"""The precision at which a device multiplies fp32 matrices.

A TPU rounds the operands of a matmul or a convolution to bf16 unless it is told otherwise, and so
does Neuron's compiler under `--auto-cast`. That is no fault, so it counts as rounding.
"""

import os
import re
from dataclasses import dataclass
from typing import Any

from explore import packages
from explore.topics.split.worker import xla

FP32_BITS = 24  # significant bits, with the implicit one
_TPU_BITS = {"default": 8, "high": 14, "highest": 22}  # as torch_xla.backends documents them
_NEURON_BITS = {"bf16": 8, "fp16": 11, "tf32": 11, "fp8_e4m3": 4}
_NEURON_STOPS_CASTING = (2, 22)  # the neuronx-cc of Neuron 2.27
_MULTIPLIES = re.compile(
    r"aten::(_?(add|badd)?b?mm|(add)?mv|v?dot|_trilinear|_addmm_activation)$|convolution"
)


@dataclass(frozen=True)
class Precision:
    bits: int = FP32_BITS  # that are kept of each fp32 operand
    setting: str = ""  # in the device's own words; empty on the CPU, which has no such setting
    every_op: bool = False

    def eps(self, op: Any) -> float:
        """The relative spacing of the numbers that `op`'s operands are rounded to, or else zero."""
        rounds = self.every_op or _MULTIPLIES.search(op._schema.name)
        return 2.0 ** (1 - self.bits) if rounds and self.bits < FP32_BITS else 0.0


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
