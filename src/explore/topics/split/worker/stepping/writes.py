"""Which in-place write reaches other tensors on XLA than it does on the CPU.

The stepper cannot see every such fault. It sits below functionalization, where no writes are left,
and `contiguous()` returns its input on XLA without running any op. So this watches the program's
own calls instead, once on each device, and compares the tensors that each write changed.
"""

import math
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from explore.errors import one_line
from explore.measure.comparison import compare_at
from explore.topics.split.locating.fault import Fault, Layout, Place
from explore.topics.split.locating.op_history import flattened
from explore.topics.split.program import Program
from explore.topics.split.worker import modes, xla
from explore.topics.split.worker.stepping.source_lines import Places

Key = tuple[int, int]  # the number of the call that made a tensor, and its position in the results


@dataclass(frozen=True)
class _Write:
    fault: Fault  # as it would be reported
    before: dict[Key, Tensor]  # the values of each living tensor
    after: dict[Key, Tensor]


def misdirected_write(program: Program) -> Fault | None:
    """The first write after which a tensor, right until then, differs from the CPU's."""
    return _watch(program, "xla", _watch(program, "cpu").writes).fault


def refused_call(program: Program) -> Fault | None:
    """The call at which the CPU raises."""
    return _watch(program, "cpu").fault


def _watch(program: Program, device: str, expected: list[_Write] | None = None) -> "_Watcher":
    tensors = program.tensors(device)[1]
    call = program.bind(tensors)
    inputs = {slot.name: tensor for slot, tensor in zip(program.slots, tensors, strict=True)}
    watcher = _Watcher(Places(call), inputs, expected)
    try:
        with watcher:
            modes.invoke(call)
    except Exception as error:
        if watcher.raised and watcher.raised[0] is error and expected is None:
            watcher.fault = watcher.raised[1]
    return watcher


class _Watcher(TorchFunctionMode):
    """Records each write. Given the CPU's record as `expected`, it compares with that instead."""

    def __init__(
        self, places: Places, inputs: dict[str, Tensor], expected: list[_Write] | None
    ) -> None:
        self.writes: list[_Write] = []
        self.fault: Fault | None = None
        self.raised: tuple[Exception, Fault] | None = None
        self._places, self._expected = places, expected
        self._calls = 0
        self._living: weakref.WeakValueDictionary[Key, Tensor] = weakref.WeakValueDictionary()
        self._living.update({(0, n): tensor for n, tensor in enumerate(inputs.values())})
        self._names = {(0, n): name for n, name in enumerate(inputs)}
        self._seen: dict[Key, tuple[int, Tensor]] = {}  # a tensor's version, and its values then

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [t for t in flattened((args, kwargs)) if isinstance(t, Tensor)]
        versions = [tensor._version for tensor in tensors]
        name, place = getattr(fn, "__name__", str(fn)), self._places.from_stack()
        may_write = name.endswith("_") or "out" in kwargs or kwargs.get("inplace")
        before = self._snapshot() if may_write and name not in ("__get__", "__getitem__") else {}
        try:
            returned = fn(*args, **kwargs)
        except Exception as error:
            detail = f"the CPU refuses this call, and XLA accepts it: {one_line(error)}"
            self.raised = error, self._fault(name, place, tensors, detail)
            raise
        results = [t for t in flattened(returned) if isinstance(t, Tensor)]
        written = [t for t, version in zip(tensors, versions, strict=True) if t._version != version]
        if written and before and not self.fault:
            self._after_write(self._fault(name, place, tensors, ""), before)
        if results and not written:
            self._calls += 1
            for position, result in enumerate(results):
                self._living[self._calls, position] = result
                self._names[self._calls, position] = f"the result of {name} ({place._where()})"
        return returned

    def _fault(self, name: str, place: Place, tensors: list[Tensor], detail: str) -> Fault:
        layouts = tuple(map(Layout.of, tensors))
        return Fault(
            **vars(place),
            op=name,
            position=self._calls + 1,
            detail=detail,
            inputs=layouts,
            outputs=(),
        )

    def _snapshot(self) -> dict[Key, Tensor]:
        """The values of each living tensor. Only those that were written to are read again."""
        seen = {}
        for key, tensor in list(self._living.items()):
            version, values = self._seen.get(key, (None, tensor))
            if version != tensor._version:
                is_lazy_view = xla.is_xla(tensor) and not torch._is_functional_tensor(tensor)
                values = xla.peek(tensor) if is_lazy_view else tensor.detach().cpu().clone()
            seen[key] = tensor._version, values
        self._seen = seen
        return {key: values for key, (_, values) in seen.items()}

    def _after_write(self, fault: Fault, before: dict[Key, Tensor]) -> None:
        self.writes.append(on_xla := _Write(fault, before, self._snapshot()))
        if self._expected is None or len(self.writes) > len(self._expected):
            return
        on_cpu = self._expected[len(self.writes) - 1]
        if (on_xla.fault.op, on_xla.fault.position) != (on_cpu.fault.op, on_cpu.fault.position):
            return  # the program takes another path on XLA
        for key in sorted(
            set(on_xla.before).intersection(on_xla.after, on_cpu.before, on_cpu.after)
        ):
            name = self._names[key]
            if _differs(name, on_xla.before[key], on_cpu.before[key]):
                continue
            if difference := _differs("it", on_xla.after[key], on_cpu.after[key]):
                if modes.identical(on_cpu.before[key], on_cpu.after[key]):
                    what = f"also changes {name}, which has other memory on the CPU"
                elif modes.identical(on_xla.before[key], on_xla.after[key]):
                    what = f"does not reach {name}, which has the same memory"
                else:
                    what = f"leaves wrong values in {name}"
                self.fault = replace(on_cpu.fault, detail=f"the write {what}: {difference}")
                return


def _differs(name: str, actual: Tensor, expected: Tensor) -> str | None:
    """Loosely, since the rounding of everything before has added up on both sides."""
    inexact = expected.is_floating_point() or expected.is_complex()
    rtol = math.sqrt(torch.finfo(expected.dtype).eps) if inexact else 0.0
    peak = expected.abs().nan_to_num(0, 0).max().item() if inexact and expected.numel() else 0.0
    comparison = compare_at(name, actual, expected, rtol, rtol * peak)
    return None if comparison.ok else repr(comparison)
