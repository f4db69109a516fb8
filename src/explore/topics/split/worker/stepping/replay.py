"""One op again on the CPU: what it should have given, in its own dtype and in fp64."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from explore.measure.comparison import compare_at
from explore.topics.split.locating.op_history import flattened, mapped, named_arguments
from explore.topics.split.program import widened
from explore.topics.split.worker import unspecified
from explore.topics.split.worker.modes import identical
from explore.topics.split.worker.precision import Precision
from explore.topics.split.worker.rounding import ROUNDING_FACTOR, nudged, worth_judging
from explore.topics.split.worker.unspecified import EMPTIES, RANKINGS, SIGNED_FACTORS
from explore.topics.split.worker.xla import is_xla

# The op in fp64: on its inputs, and on inputs nudged by a rounding.
Exact = Callable[[], tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Difference:
    detail: str
    max_abs: float
    excess: float = math.inf  # the error in roundings of the inputs; inf if none is to blame

    @property
    def plain(self) -> bool:
        return self.excess == math.inf


def difference(
    name: str, actual: torch.Tensor, expected: torch.Tensor, in_fp64: Exact | None
) -> Difference | None:
    """None if `actual` is right. Without `in_fp64` the op only moves values, and must be exact."""
    if actual.dtype != expected.dtype:
        dtypes = f"{actual.dtype}, expected {expected.dtype}".replace("torch.", "")
        return Difference(f"{name} is {dtypes}", 0.0)
    if identical(actual, expected):
        return None
    inexact = actual.is_floating_point() or actual.is_complex()
    # XLA flushes subnormal numbers to zero.
    exactly = (0.0, torch.finfo(actual.dtype).tiny if inexact else 0.0)
    comparison = compare_at(name, actual, expected, *((None, None) if in_fp64 else exactly))
    if comparison.ok:
        return None
    plainly = Difference(repr(comparison), comparison.max_abs)
    if not in_fp64 or not inexact or not math.isfinite(comparison.max_abs):
        return plainly
    eps = torch.finfo(actual.dtype).eps
    actual, expected = widened(actual), widened(expected)
    try:
        exact, nearby = map(widened, in_fp64())
        judged = worth_judging(actual, expected, exact)
        xla_error, cpu_error, moved = (
            (values - exact)[judged].abs().nan_to_num(0, 0).norm().item()
            for values in (actual, expected, nearby)
        )
    except Exception:  # no fp64 kernel, so the dtype's tolerance has the last word
        return plainly
    # Where terms cancel, one rounding of the inputs moves the result by far more than eps.
    noise = max(cpu_error, moved, eps / 2 * exact[judged].norm().item())
    if xla_error <= max(ROUNDING_FACTOR * cpu_error, noise):
        return None
    if xla_error > noise / math.sqrt(eps):  # half of the digits are gone
        return plainly
    how = (
        f"{xla_error / cpu_error:,.0f} times as far from fp64 as the CPU"
        if cpu_error
        else "inexact"
    )
    detail = f"it loses precision, and is {how}: {comparison!r}"
    return Difference(detail, comparison.max_abs, xla_error / noise)


class Replay:
    """Runs `op` on `twins`, which has a CPU tensor for the id of each tensor argument.

    An op's results are the tensors that it writes to, and then whatever else it returns.
    """

    def __init__(
        self, op: Any, args: Any, kwargs: Any, twins: Mapping[int, Tensor], precision: Precision
    ) -> None:
        self._op, self._arguments, self._precision = op, (args, kwargs), precision
        self._named = named_arguments(op, args, kwargs)
        names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
        if op.name() == "aten::native_batch_norm" and self._named["training"]:
            names += ["running_mean", "running_var"]  # which its schema does not declare
        targets = [(n, t) for n in names for t in flattened(self._named[n]) if torch.is_tensor(t)]
        self._labels, self.written = [name for name, _ in targets], [t for _, t in targets]
        self.before = {**twins, **{id(t): twins[id(t)].clone() for t in self.written}}
        unshared = {id(t): t.clone() for t in self.written if not is_xla(t)}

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

    def results(self, returned: Any) -> list[Any]:
        return _results(self.written, returned)

    def equal_draws(self) -> str | None:
        """For a random op: what is wrong, if it draws one number for all of its values on XLA."""
        args, kwargs = mapped(lambda t: self.before[id(t)], self._arguments, only=Tensor)
        return unspecified.all_equal(self._op, args, kwargs)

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
        if self.expected is None or self._op.overloadpacket in EMPTIES:
            return {}
        pairs: list[tuple[Any, ...]] = list(zip(actual, self.expected, strict=False))
        if self._op.overloadpacket in RANKINGS and self._picks(*actual[:2]):
            # Ties may come in any order, and so may everything that is not asked to be sorted.
            del pairs[1:]
            if not self._named.get("sorted", True):
                pairs = [tuple(values.sort(self._named["dim"]).values for values in pairs[0])]
        returned = len(actual) - len(self._labels)
        labels = self._labels + [
            f"output[{n}]" if returned > 1 else "output" for n in range(returned)
        ]
        differences = {}
        for index, (on_xla, on_cpu) in enumerate(pairs):
            if index in SIGNED_FACTORS.get(self._op.overloadpacket, ()):
                continue
            if torch.is_tensor(on_xla) and torch.is_tensor(on_cpu):
                exact = None if self._op.is_view else functools.partial(self._exact, index)
                differences[index] = difference(labels[index], on_xla, on_cpu, exact)
        return {index: what for index, what in differences.items() if what}

    def _picks(self, values: Tensor, indices: Tensor) -> bool:
        """Whether a ranking's `indices` pick its `values`, each from another place."""
        x, dim = self.before[id(self._named["self"])], self._named["dim"]
        if not x.ndim or not ((indices >= 0) & (indices < x.size(dim))).all():
            return False
        distinct = bool(indices.sort(dim).values.diff(dim=dim).all())
        return distinct and not difference("", x.gather(dim, indices), values, None)

    def _exact(self, index: int) -> tuple[Tensor, Tensor]:
        exact, nearby = self._in_fp64
        return exact[index], nearby[index]

    @functools.cached_property
    def _in_fp64(self) -> list[list[Any]]:
        generator = torch.Generator().manual_seed(0)
        nearby = {key: nudged(t, generator) for key, t in self.before.items()}
        return [
            self._run({key: widened(t).clone() for key, t in inputs.items()}, wide=True)
            for inputs in (self.before, nearby)
        ]

    def _run(self, twins: Mapping[int, Tensor], wide: bool = False) -> list[Any]:
        def moved(value: Any) -> Any:
            if isinstance(value, Tensor):
                return twins[id(value)]
            if wide and isinstance(value, torch.dtype) and value.is_floating_point:
                return torch.float64
            return torch.device("cpu") if is_xla(value) else value

        args, kwargs = mapped(moved, self._arguments)
        args = self._precision.operands(self._op, args)
        try:
            returned = self._op(*args, **kwargs)
        except RuntimeError:
            if self.written:
                raise
            # Every XLA tensor claims to be contiguous, so `reshape` has asked for a `view`.
            returned = self._op(*mapped(Tensor.contiguous, args, only=Tensor), **kwargs)
        return _results([twins[id(t)] for t in self.written], returned)


def _results(written: list[Tensor], returned: Any) -> list[Any]:
    known = set(map(id, written))
    return [*written, *(leaf for leaf in flattened(returned) if id(leaf) not in known)]
