"""One op again on the CPU: what it should have given, in its own dtype and in fp64."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from explore.topics.split.op_arguments import flattened, mapped, named_arguments
from explore.topics.split.program import widened
from explore.topics.split.worker.op_difference import Departure, departure
from explore.topics.split.worker.rounding import nudged
from explore.topics.split.worker.unspecified import EMPTIES, RANKINGS
from explore.topics.split.worker.xla import is_xla


class Replay:
    """Runs `op` on `twins`, which has a CPU tensor for the id of each tensor argument.

    An op's results are the tensors that it writes to, and then whatever else it returns.
    """

    def __init__(self, op: Any, args: Any, kwargs: Any, twins: Mapping[int, Tensor]) -> None:
        self._op, self._arguments = op, (args, kwargs)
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
        if not torch.equal(state, torch.get_rng_state()):
            self.expected = None
            torch.set_rng_state(state)

    def results(self, returned: Any) -> list[Any]:
        return _results(self.written, returned)

    def departures(self, actual: list[Any]) -> dict[int, Departure]:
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
        found = {}
        for index, (ours, theirs) in enumerate(pairs):
            if torch.is_tensor(ours) and torch.is_tensor(theirs):
                exact = None if self._op.is_view else functools.partial(self._exact, index)
                found[index] = departure(labels[index], ours, theirs, exact)
        return {index: what for index, what in found.items() if what}

    def _picks(self, values: Tensor, indices: Tensor) -> bool:
        """Whether a ranking's `indices` pick its `values`, each from another place."""
        x, dim = self.before[id(self._named["self"])], self._named["dim"]
        if not x.ndim or not ((indices >= 0) & (indices < x.size(dim))).all():
            return False
        distinct = bool(indices.sort(dim).values.diff(dim=dim).all())
        return distinct and not departure("", x.gather(dim, indices), values, None)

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
