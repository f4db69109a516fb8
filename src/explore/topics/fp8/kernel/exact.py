"""The fp64 run that calibrates the scales, and that errors are measured against."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from explore.topics.fp8.kernel import flash
from explore.topics.fp8.scaling import amax_of
from explore.topics.fp8.tensors import Tensors

_NOISE = 1e-12  # of a sum's terms: what fp64 leaves of a gradient that cancels exactly


@dataclass(frozen=True)
class Exact:
    outputs: dict[str, torch.Tensor]
    amax: dict[str, float]

    def errors(self, outputs: Mapping[str, torch.Tensor]) -> dict[str, float]:
        """Relative L2 errors; against a tensor of zeros, the absolute L2 error."""
        return {
            name: float(torch.dist(outputs[name].double(), right) / (right.norm() or 1.0))
            for name, right in self.outputs.items()
        }


class _Peaks(flash.Hooks):
    def __init__(self) -> None:
        self.seen: dict[str, list[float]] = defaultdict(list)

    def watch(self, name: str, x: torch.Tensor) -> None:
        self.seen[name].append(amax_of(x))

    def softmax_sums(self, row_sum: torch.Tensor) -> None:
        self.watch("S", 1 / row_sum)


def solve(inputs: Tensors) -> Exact:
    peaks = _Peaks()
    outputs = flash.run(inputs, peaks, torch.float64)
    names = ["Q", "K", "V", "P", "expP", "S", "O"]
    names += [] if inputs.grad_out is None else ["dO", "dS", "dP", "dQKV"]
    amax = {name: float(np.max(peaks.seen[name], initial=0.0)) for name in names}
    amax["QKV"] = float(np.max([amax[name] for name in "QKV"]))
    amax["D"] = amax["S"]  # there is no dropout
    if inputs.grad_out is not None:
        amax["dD"] = amax["dS"]
        noise = _NOISE * inputs.logit_scale * amax["dS"]
        if amax["dP"] < noise:
            amax["dP"] = 0.0
        for name, factor in (("dQ", inputs.k), ("dK", inputs.q)):
            if amax_of(outputs[name]) < noise * joint_amax(inputs.unpadded(factor)):
                outputs[name].zero_()
    return Exact(outputs, amax)


def joint_amax(tensors: Iterable[torch.Tensor]) -> float:
    return float(np.max([amax_of(x) for x in tensors], initial=0.0))
