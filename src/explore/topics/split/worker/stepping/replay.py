"""One op again on the CPU: what it should have given, and whether XLA's result is as good."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from explore.topics.split.worker import draws, judging, sensitivity, xla
from explore.topics.split.worker.operands import identical, mapped, results_of, written_by
from explore.topics.split.worker.sensitivity import is_inexact, wide_dtype, widened


class Difference(NamedTuple):
    """The fields are those of a `Finding`."""

    detail: str
    max_abs: float
    excess: float = 0.0


def difference(name: str, actual: Tensor, expected: Tensor, exact: bool) -> Difference | None:
    """None if `actual` is within the dtype's tolerance, or with `exact`, if it is the same."""
    if actual.dtype == expected.dtype and identical(actual, expected):
        return None
    # XLA flushes subnormal numbers to zero.
    exactly = (0.0, torch.finfo(actual.dtype).tiny if is_inexact(actual) else 0.0)
    comparison = judging.compare(name, actual, expected, *(exactly if exact else ()))
    return None if comparison.ok else Difference(repr(comparison), comparison.max_abs)


def is_only_wider(actual: Tensor, expected: Tensor) -> bool:
    """The right values in a wider dtype, which the next op may well cast back."""
    is_wider = is_inexact(actual) and is_inexact(expected) and actual.itemsize > expected.itemsize
    return is_wider and not difference("", actual.to(expected.dtype), expected, exact=False)


class Replay:
    """Runs `op` on `twins`, which has a CPU tensor for the id of each tensor argument.

    `op` is one of PyTorch's, or else a function that writes to nothing.
    """

    def __init__(self, op: Any, args: Any, kwargs: Any, twins: Mapping[int, Tensor]) -> None:
        self._op, self._arguments = op, (args, kwargs)
        targets = written_by(op, args, kwargs) if hasattr(op, "_schema") else []
        self._labels, self.written = [name for name, _ in targets], [t for _, t in targets]
        self.before = {**twins, **{id(t): twins[id(t)].clone() for t in self.written}}
        unshared = {id(t): t.clone() for t in self.written if not xla.is_xla(t)}

        self.expected: list[Any] | None  # None if the op is random, or the CPU cannot run it
        state = torch.get_rng_state()
        try:
            self.expected = self._run({**twins, **unshared})
        except Exception:  # only XLA has it; or it is misused, and will raise there as well
            self.expected = None
        self.is_random = not torch.equal(state, torch.get_rng_state())
        if self.is_random:
            self.expected = None
            torch.set_rng_state(state)

    def wrong_draws(self, actual: list[Any]) -> str | None:
        """What is wrong with a random op on XLA, as far as that does not depend on its draws."""
        args, kwargs = mapped(lambda t: self.before[id(t)], self._arguments, only=Tensor)
        if self._op is torch.ops.aten.native_dropout.default:
            right = args[0] * actual[1].bool() / (1 - args[1] or 1)
            if mismatch := difference("output", actual[0], right, exact=False):
                return f"it scales the values that it keeps wrongly: {mismatch.detail}"
        return draws.all_equal(self._op, args, kwargs)

    def substitute(self) -> list[Any] | None:
        """Results to go on with in place of XLA's, or None if the CPU cannot give any."""
        if self.expected is not None:
            return mapped(torch.clone, self.expected, only=Tensor)  # type: ignore[no-any-return]
        # An op that falls back to the CPU raises if that has no kernel for its integers.
        with contextlib.suppress(Exception):
            results = self._run({key: t.double() for key, t in self.before.items()})
            dtype = next(iter(self.before.values())).dtype
            return mapped(lambda t: t.to(dtype), results, only=Tensor)  # type: ignore[no-any-return]
        return None

    def differences(self, actual: list[Any]) -> dict[int, Difference]:
        """Those of XLA's results that are not right, by position."""
        returned = len(actual) - len(self._labels)
        outputs = [f"output[{n}]" for n in range(returned)] if returned > 1 else ["output"]
        labels = self._labels + outputs
        is_view = getattr(self._op, "is_view", False)
        pairs = dict(enumerate(zip(actual, self.expected or (), strict=False)))
        differences = {
            index: mismatch
            for index, pair in pairs.items()
            if all(map(torch.is_tensor, pair))
            if (mismatch := difference(labels[index], *pair, exact=is_view))
        }
        if is_view or not differences:
            return differences

        def again(varied: sensitivity.Varied) -> dict[int, Any]:
            operands = {key: tensor.clone() for key, tensor in self.before.items()}
            with varied:
                return dict(enumerate(self._run(operands)))

        reaches, _ = sensitivity.reaches({index: pairs[index] for index in differences}, again)
        for index, reach in reaches.items():
            seen = differences[index]
            # Where the CPU happens to be exact, as in a sum that cancels, no run has moved.
            is_exact = math.isinf(reach.excess)
            limit = self._half_the_digits() if is_exact else math.inf
            may_be_rounding = reach.is_inexact and seen.max_abs < limit
            if reach.explains:
                del differences[index]
            elif may_be_rounding and not self._is_wrong_in_fp64(index, *pairs[index]):
                how = "" if is_exact else f", {reach.excess:,.1f} times what rounding explains"
                detail = f"it loses precision{how}: {seen.detail}"
                excess = 1.0 if is_exact else reach.excess
                differences[index] = Difference(detail, seen.max_abs, excess)
        return differences

    def _half_the_digits(self) -> float:
        """Of the largest operand, as an absolute error."""
        operands = [t for t in self.before.values() if is_inexact(t) and t.numel()]
        peaks = [(widened(t).abs().nan_to_num(0, 0).max().item(), t.dtype) for t in operands]
        return max((peak * math.sqrt(torch.finfo(dtype).eps) for peak, dtype in peaks), default=0.0)

    def _is_wrong_in_fp64(self, index: int, actual: Tensor, expected: Tensor) -> bool:
        """A loss of precision goes away in a wider dtype. A wrong formula is as wrong there."""
        wide = {key: widened(tensor).clone() for key, tensor in self.before.items()}
        moved = {key: tensor.to("xla") for key, tensor in wide.items()}
        try:
            on_xla = self._run(moved, wide_dtype)[index].cpu()
            on_cpu = self._run(wide, lambda value: xla.cpu_for_xla(wide_dtype(value)))[index]
        except Exception:  # no fp64 kernel, so nothing shows that precision is to blame
            return True
        error = (widened(actual) - widened(expected)).nan_to_num(0, 0, 0).norm()
        return bool((on_xla - on_cpu).nan_to_num(0, 0, 0).norm() > error / 10)

    def _run(
        self, tensors: Mapping[int, Tensor], other: Callable[[Any], Any] = xla.cpu_for_xla
    ) -> list[Any]:
        """The results on these `tensors`. Each other argument goes through `other`."""
        args, kwargs = mapped(
            lambda v: tensors[id(v)] if torch.is_tensor(v) else other(v), self._arguments
        )
        try:
            returned = self._op(*args, **kwargs)
        except RuntimeError:
            if self.written:
                raise
            # Every XLA tensor claims to be contiguous, so `reshape` has asked for a `view`.
            returned = self._op(*mapped(Tensor.contiguous, args, only=Tensor), **kwargs)
        # PyTorch's lazy zeros have no memory, and inside a dispatch mode nothing else knows that.
        returned = torch.zeros_like(returned) if "zerotensor" in str(self._op) else returned
        return results_of([tensors[id(t)] for t in self.written], returned)
