"""Run a program on XLA one op at a time, and each op on the CPU twins of its inputs.

After each op the twins take XLA's values. So both sides always start from the same bits, rounding
never adds up, and an input that no longer equals its twin has been hurt by a write elsewhere.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from explore.errors import one_line
from explore.topics.split.op_arguments import flattened, mapped
from explore.topics.split.op_history import Ref, Step, describe
from explore.topics.split.worker import xla
from explore.topics.split.worker.modes import identical
from explore.topics.split.worker.op_difference import Departure, departure
from explore.topics.split.worker.replay import Replay
from explore.topics.split.worker.source_lines import Places
from explore.topics.split.worker.twins import Twin, Twins, lost_write
from explore.topics.split.worker.xla import is_xla


@dataclass(frozen=True)
class Finding:
    step: Step
    departure: Departure
    shown: list[Ref]  # the tensors that show it
    values: dict[Ref, Tensor] = field(default_factory=dict)  # the op's inputs, if they matter


class Found(Exception):
    """Unwinds the program at its first wrong op."""


class Stepper(TorchDispatchMode):
    def __init__(self, places: Places) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.history: list[Step] = []
        self.ops = 0
        self.uncompared: dict[str, None] = {}
        self.finding: Finding | None = None
        self.least_precise: Finding | None = None
        self.raised: tuple[Exception, Finding] | None = None
        self._places, self._twins = places, Twins()
        self._syncs = xla.syncs()
        self._last_write: Step | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        on_xla = any(map(is_xla, flattened((args, kwargs))))
        if self.finding or not on_xla or op.name() == "aten::_propagate_xla_data":
            return op(*args, **kwargs)
        if self._syncs != (syncs := xla.syncs()):
            self._syncs = syncs
            self.history.append(Step("sync", position=self.ops))
        return self._step(op, args, kwargs)

    def finish(self, results: Iterable[Tensor]) -> None:
        """Look at what the program leaves behind, which no further op will read."""
        for tensor in map(xla.unwrapped, results):
            if twin := self._twins.get(tensor):
                self._verify(tensor, twin)
                if twin.doubt:
                    self._stop(twin.doubt)

    def _step(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = {id(t): t for t in flattened((args, kwargs)) if isinstance(t, Tensor)}
        inputs = {key: self._twin(t) for key, t in tensors.items() if is_xla(t)}
        refs = {
            k: inputs[k].ref if is_xla(t) else describe(t, on_xla=False) for k, t in tensors.items()
        }
        replay = Replay(op, args, kwargs, tensors | {k: twin.value for k, twin in inputs.items()})
        values = {refs[key]: value for key, value in replay.before.items()}
        described = mapped(lambda t: refs[id(t)], (args, kwargs), only=Tensor)
        self.ops += 1
        step = Step(
            "write" if replay.written else "view" if op.is_view else "make",
            op,
            args=described[0],
            kwargs=described[1],
            place=self._places.here(),
            position=self.ops,
            written=[refs[id(t)] for t in replay.written],
        )
        self.history.append(step)
        try:
            returned = op(*args, **kwargs)
            results = replay.results(returned)
            if op.is_view:
                self._add_views(step, results, replay.expected, inputs.get(id(args[0])))
            actual = [self._twins.read(t) if is_xla(t) else t for t in results]
        except Exception as error:
            fresh = (replay.expected or [])[len(step.written) :]
            step.made = [describe(t) if torch.is_tensor(t) else None for t in fresh]
            raising = Departure(f"it raises {one_line(error)}", 0.0)
            self.raised = error, Finding(step, raising, [], values)
            raise  # the program may catch it

        departures = replay.departures(actual)
        made = self._adopt(step, results, actual)
        if replay.expected is None:
            self.uncompared[op.name()] = None
            return returned
        doubt = next((twin.doubt for twin in inputs.values() if twin.doubt), None)
        for index, found in departures.items():
            twin = made[index]
            finding = Finding(step, found, [twin.ref] if twin else [], values)
            # A side result, such as saved statistics, may follow the backend's own convention.
            aside = index > len(step.written) and len(op._schema.returns) > 1
            if not found.plain:
                if not self.least_precise or found.excess > self.least_precise.departure.excess:
                    self.least_precise = finding
            elif twin and (aside or (doubt and op.is_view)):
                twin.value, twin.doubt = replay.expected[index], finding if aside else doubt
            else:
                self._stop(doubt or finding)
        return returned

    def _twin(self, tensor: Tensor) -> Twin:
        if twin := self._twins.get(tensor):
            self._verify(tensor, twin)
            return twin
        return self._twins.add(tensor, xla.peek(tensor), self.ops)

    def _verify(self, tensor: Tensor, twin: Twin) -> None:
        """Stop if a write has changed `tensor` on one side only."""
        if twin.doubt or not self._last_write or self._last_write.position <= twin.agreed_at:
            return
        actual = self._twins.read(tensor)
        if found := departure("alias", actual, twin.value, None):
            write = lost_write(twin, actual)
            origin = twin.origin
            other = f"the result of {origin.op.name()} ({origin.place._where()})" if origin else ""
            how = "does not reach" if write else "also changes"
            sharing = "the same memory" if write else "other memory"
            detail = f"the write {how} {other or 'an input'}, which has {sharing}: {found.detail}"
            aliasing = Departure(detail, found.max_abs)
            self._stop(Finding(write or self._last_write, aliasing, [twin.ref]))
        twin.agreed_at = self.ops

    def _add_views(
        self, step: Step, views: list[Any], values: list[Any] | None, of: Twin | None
    ) -> None:
        for view, value in zip(views, values or map(xla.peek, views), strict=True):
            if is_xla(view) and not self._twins.get(view):
                self._twins.add(view, value, self.ops, step, of)

    def _adopt(self, step: Step, results: list[Any], actual: list[Any]) -> list[Twin | None]:
        """Give each result a twin that holds XLA's values."""
        made: list[Twin | None] = []
        is_view = step.kind == "view"
        for index, (result, value) in enumerate(zip(results, actual, strict=True)):
            twin = self._twins.get(result) if torch.is_tensor(result) else None
            if twin and index < len(step.written):
                if twin.value.shape == value.shape:
                    twin.value.copy_(value)
                else:
                    twin.value = value
                twin.agreed_at, self._last_write = self.ops, step
                twin.family.writes.append(step)
            # XLA's `copy` returns its own input, overwritten.
            elif torch.is_tensor(result) and not (
                twin and (is_view or identical(twin.value, value))
            ):
                twin = self._twins.add(result, value, self.ops, step)
            made.append(twin)
        step.made = [twin.ref if twin else None for twin in made[len(step.written) :]]
        if step.kind == "make" and not any(map(is_xla, results)):
            step.kind = "read"
        return made

    def _stop(self, finding: Finding) -> NoReturn:
        self.finding = finding
        raise Found
