"""The calls that torch-xla lowers without the dispatcher, each compared as a whole.

The stepper sees no op of theirs, forward or backward, that the CPU could repeat.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from explore.topics.split.locating.op_history import Step, describe, mapped, tensors_of
from explore.topics.split.worker import xla
from explore.topics.split.worker.stepping.replay import Replay
from explore.topics.split.worker.stepping.stepper import Finding, Stepper

_WHOLES = ("einsum", "max_pool2d", "max_pool3d")


class Wholes(TorchFunctionMode):
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(fn, "__name__", "")
        returned = fn(*args, **kwargs)
        if name not in _WHOLES or not xla.is_xla(returned) or not self._stepper.is_searching:
            return returned
        self._stepper.ops += 1
        op, operands = getattr(torch.ops.aten, name).default, tensors_of((args, kwargs))
        step = Step("make", op, place=self._stepper.here(), position=self._stepper.ops)
        with _disable_current_modes():  # the cast is the one that autocast has made
            values = [xla.read(tensor).to(returned.dtype) for tensor in operands]

        def forward(*tensors: Tensor) -> Any:
            given = iter(tensors)  # in order, so that a tensor that is given twice counts twice
            placed, named = mapped(lambda _: next(given), (args, kwargs), only=Tensor)
            return fn(*placed, **named)

        def backward(gradient: Tensor, *tensors: Tensor) -> Any:
            leaves = [tensor.detach().requires_grad_() for tensor in tensors]
            with torch.enable_grad():
                return torch.autograd.grad(forward(*leaves), leaves, gradient)

        def after_backward(results: Any, gradients: Any) -> Any:
            with _disable_current_modes():
                given = [xla.read(gradients[0]), *values]
            backward_step = replace(step, place=replace(step.place, phase="backward"))
            return self._mended(backward_step, backward, given, list(results))

        if type(returned.grad_fn).__name__ == "CppFunction":  # or else it is made of other ops
            returned.grad_fn.register_hook(after_backward)
        if not (right := self._mended(step, forward, values, [returned])):
            return returned
        return right[0] + (returned - returned.detach())

    def _mended(self, step: Step, fn: Any, values: list[Tensor], results: list[Any]) -> Any:
        """Report `results` if they are not those of `fn`, and return right ones to go on with."""
        with _disable_current_modes(), torch.autocast("cpu", enabled=False):
            replay = Replay(fn, values, {}, {id(value): value for value in values})
            differences = replay.differences(mapped(xla.read, results, only=Tensor))
            step.args = list(map(describe, values))
            for mismatch in differences.values():
                self._stepper.report(Finding(step, mismatch, [], is_repeatable=False))
            if not any(mismatch.plain for mismatch in differences.values()):
                return None
            pairs = zip(replay.expected or (), results, strict=False)
            return tuple(None if own is None else right.to("xla") for right, own in pairs)
