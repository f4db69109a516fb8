"""Run a program on XLA one op at a time, and each op on the CPU twins of its inputs.

After each op the twins take XLA's values. So both sides always start from the same bits, rounding
never adds up, and an input that no longer equals its twin has been hurt by a write elsewhere.
"""

import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import _WeakTensorRef  # type: ignore[attr-defined]
from torch.utils._python_dispatch import TorchDispatchMode

from explore.errors import one_line
from explore.topics.split.fault import Fault, Layout, Place, Search
from explore.topics.split.worker import xla
from explore.topics.split.worker.operands import flattened, identical, mapped, results_of
from explore.topics.split.worker.stepping.history import Finding, Ref, Step
from explore.topics.split.worker.stepping.replay import Replay, difference, is_only_wider
from explore.topics.split.worker.xla import is_xla


@dataclass(eq=False)
class Twin:
    """A lasting CPU copy of an XLA tensor, which shares memory as PyTorch says it should."""

    value: Tensor
    ref: Ref
    aliases: list[Any]  # one list for all XLA tensors with this memory, of weak references to them
    agreed_at: int  # the last op at which XLA was seen to hold the same values
    doubt: Finding | None = None  # what is wrong with it, if anything comes of that


class Twins:
    """Keyed by torch-xla's id, which a tensor shares with what `detach()` and `.data` make of it.

    A twin lasts while one of those C++ tensors does: the Python object of one that only autograd
    holds does not. Private calls, seen on torch 2.9: `_cdata` and `_WeakTensorRef`.
    """

    def __init__(self) -> None:
        self._twins = weakref.WeakValueDictionary[int, Twin]()
        self._held: dict[int, tuple[Any, Twin]] = {}  # by the address of a C++ tensor
        self._sweep_at = 0

    def get(self, tensor: Any) -> Twin | None:
        twin = self._twins.get(xla.tensor_id(tensor)) if is_xla(tensor) else None
        if twin:
            self._held[tensor._cdata] = _WeakTensorRef(tensor), twin
        return twin

    def add(self, tensor: Tensor, value: Tensor, now: int, view_of: Twin | None = None) -> Twin:
        if len(self._held) > self._sweep_at:
            self._held = {key: pair for key, pair in self._held.items() if not pair[0].expired()}
            self._sweep_at = len(self._held) * 9 // 8 + 8
        owner, aliases = (view_of.ref.owner, view_of.aliases) if view_of else (None, [])
        aliases.append(weak := _WeakTensorRef(tensor))
        self._held[tensor._cdata] = weak, (twin := Twin(value, Ref(value, owner), aliases, now))
        if is_xla(tensor):
            self._twins[xla.tensor_id(tensor)] = twin
        return twin

    def read(self, tensor: Tensor) -> Tensor:
        """The values on XLA.

        Keeping them there cuts the graph short, so that no op is computed twice. It also parts a
        view from its base, which is the kind of bug looked for, so an alias is only peeked at.
        """
        aliases = twin.aliases if (twin := self.get(tensor)) else []
        living: list[Any] = []
        while aliases and len(living) < 2:
            if not (alias := aliases.pop()).expired():
                living.append(alias)
        aliases += living
        return xla.peek(tensor) if len(living) > 1 else tensor.cpu()


def _lost_write(history: list[Step], twin: Twin, actual: Tensor) -> Step | None:
    """The first write since `twin` was right that covers a value which XLA now has wrong."""
    writes = [
        (step, ref.layout)
        for step in history
        for ref in step.written
        if step.position > twin.agreed_at and ref.owner is twin.ref.owner
    ]
    if len(writes) > 1 and actual.shape == twin.value.shape:
        differs = (actual != twin.value) & ~(actual.isnan() & twin.value.isnan())
        stale = _addresses(Layout.of(twin.value))[differs]
        for step, target in writes:
            if torch.isin(_addresses(target), stale).any():
                return step
    return writes[0][0] if writes else None


def _addresses(layout: Layout) -> Tensor:
    addresses = torch.tensor(layout.offset)
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        addresses = addresses[..., None] + stride * torch.arange(size)
    return addresses


class Found(Exception):
    """Unwinds the program at its first wrong op."""


class _Crashes(Exception):
    """Stands in for an op that killed the process in an earlier run."""


class Stepper(TorchDispatchMode):
    """Compares each op that runs inside this context, and keeps its `findings`."""

    def __init__(self, search: Search) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._search = search
        self.here: Callable[[], Place] = Place  # tells where the op now running comes from
        self.cut_short = ""
        self.raising_line: Fault | None = None  # where the program raised, if not inside an op
        self.history: list[Step] = []
        self.ops = 0
        self.uncompared: dict[str, None] = {}
        self.findings: list[Finding] = []
        self.least_precise: Finding | None = None
        self.raised: tuple[Exception, Finding] | None = None
        self._twins = Twins()
        self._syncs = xla.count("MarkStep")
        self._last_write: Step | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        on_xla = any(map(is_xla, flattened((args, kwargs))))
        if not self.is_searching or not on_xla or op.name() == "aten::_propagate_xla_data":
            return op(*args, **kwargs)
        if time.monotonic() > self._search.deadline:
            raise TimeoutError("raise the timeout")
        if self._syncs != (syncs := xla.count("MarkStep")):
            self._syncs = syncs
            self.history.append(Step("sync", position=self.ops))
        return self._step(op, args, kwargs)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.compile` would compile nothing

    @property
    def is_searching(self) -> bool:
        return self._search.go_on or not self.findings

    def note(self, finding: Finding) -> None:
        """Keep a finding, unless the same op on the same line has one already."""
        if self.is_searching and all(f.step.site != finding.step.site for f in self.findings):
            self.findings.append(finding)

    def finish(self, results: Iterable[Tensor]) -> None:
        """Look at what the program leaves behind, which no further op will read."""
        for tensor in map(xla.unwrapped, results):
            if self.is_searching and (twin := self._twins.get(tensor)):
                self._verify(tensor, twin)
                if twin.doubt:
                    self.report(twin.doubt)

    def _step(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = {id(t): t for t in flattened((args, kwargs)) if isinstance(t, Tensor)}
        inputs = {key: self._twin(t) for key, t in tensors.items() if is_xla(t)}
        refs = {k: inputs[k].ref if is_xla(t) else Ref(t, on_xla=False) for k, t in tensors.items()}
        on_cpu = tensors | {key: twin.value for key, twin in inputs.items()}
        replay = Replay(op, args, kwargs, on_cpu)
        doubted = {k: self._twins.read(tensors[k]) for k, twin in inputs.items() if twin.doubt}
        values = {refs[key]: value for key, value in replay.before.items()}
        self.ops += 1
        step = Step("write" if replay.written else "view" if op.is_view else "make", op)
        step.args, step.kwargs = mapped(lambda t: refs[id(t)], (args, kwargs), only=Tensor)
        step.place, step.position = self.here(), self.ops
        step.written = [refs[id(t)] for t in replay.written]
        self.history.append(step)
        self._announce(step.site)
        try:
            if step.site in self._search.crashes:
                raise _Crashes(f"it crashes: {self._search.crashes[step.site]}")
            returned = op(*args, **kwargs)
            results = results_of(replay.written, returned)
            if op.is_view:
                views = replay.expected or map(xla.peek, results)
                for view, value in zip(results, views, strict=True):
                    if is_xla(view) and not self._twins.get(view):
                        self._twins.add(view, value, self.ops, inputs.get(id(args[0])))
            elif step.kind == "make" and len(op._schema.returns) > 1:
                xla.compute(list(filter(is_xla, results)))
            actual = [self._twins.read(t) if is_xla(t) else t for t in results]
            self._announce("")
        except Exception as error:
            fresh = (replay.expected or [])[len(step.written) :]
            step.made = [Ref(t) if torch.is_tensor(t) else None for t in fresh]
            ending = str(error) if isinstance(error, _Crashes) else f"it raises {one_line(error)}"
            self.raised = error, Finding(step, ending, values=values)
            if not self._search.go_on or (right := replay.substitute()) is None:
                raise  # the program may catch it
            self.note(self.raised[1])
            return self._substituted(op, replay.written, right)

        differences = replay.differences(actual)
        right = replay.substitute() if differences and self._search.go_on else None
        made = self._adopt(step, results, actual)
        if replay.expected is None:
            if replay.is_random and (problem := replay.wrong_draws(actual)):
                self.report(Finding(step, problem, is_repeatable=False))
            if not op.name().startswith("xla::max_pool"):  # it is compared as a whole
                self.uncompared[op.name()] = None
            return returned
        doubt = next((twin.doubt for twin in inputs.values() if twin.doubt), None)
        if doubt and differences and not op.is_view:
            # A doubtful input is to blame only if the op is right on XLA's own values of it.
            own = {key: tensor.clone() for key, tensor in (replay.before | doubted).items()}
            doubt = None if Replay(op, args, kwargs, own).differences(actual) else doubt
        for index, mismatch in differences.items():
            twin = made[index]
            finding = Finding(step, *mismatch, shown=[twin.ref] if twin else [], values=values)
            # A side result, such as saved statistics, may follow the backend's own convention.
            aside = index > len(step.written) and len(op._schema.returns) > 1
            may_not_matter = aside or is_only_wider(actual[index], replay.expected[index])
            if mismatch.excess:
                self.report(finding)
            elif twin and (may_not_matter or (doubt and op.is_view)):
                twin.value = replay.expected[index]
                twin.doubt = finding if aside else doubt or finding
            else:
                self.report(doubt or finding)
                return self._substituted(op, replay.written, right or [])
        return returned

    def _announce(self, site: str) -> None:
        with self._search.trail.open("a") as trail:
            print(site, file=trail)

    def _substituted(self, op: Any, written: list[Tensor], right: list[Any]) -> Any:
        """What `op` should have returned, on XLA. The tensors that it writes to are mended too."""
        for tensor, value in zip(written, right, strict=False):
            tensor.copy_(value.to(tensor.device))
            if twin := self._twins.get(tensor):
                twin.value.copy_(value)
        fresh = mapped(lambda t: t.contiguous().to("xla"), right[len(written) :], only=Tensor)
        declared = op._schema.returns
        if len(declared) == 1 and "List" in str(declared[0].type):
            return fresh
        returned = [*written[: len(declared) - len(fresh)], *fresh]
        return tuple(returned) if len(returned) > 1 else next(iter(returned), None)

    def _twin(self, tensor: Tensor) -> Twin:
        if twin := self._twins.get(tensor):
            self._verify(tensor, twin)
            return twin
        return self._twins.add(tensor, xla.peek(tensor), self.ops)

    def _verify(self, tensor: Tensor, twin: Twin) -> None:
        """Report it if a write has changed `tensor` on one side only."""
        if twin.doubt or not self._last_write or self._last_write.position <= twin.agreed_at:
            return
        actual = self._twins.read(tensor)
        if mismatch := difference("alias", actual, twin.value, exact=True):
            origins = (step for step in self.history if twin.ref in step.made)
            names = (f"the result of {s.op.name()} ({s.place._where()})" for s in origins)
            write, other = _lost_write(self.history, twin, actual), next(names, "an input")
            how, sharing = ("does not reach", "the same") if write else ("also changes", "other")
            detail = f"the write {how} {other}, which has {sharing} memory: {mismatch.detail}"
            twin.doubt = Finding(write or self._last_write, detail, shown=[twin.ref])
            self.report(twin.doubt)
        twin.agreed_at = self.ops

    def _adopt(self, step: Step, results: list[Any], actual: list[Any]) -> list[Twin | None]:
        """Give each result a twin that holds XLA's values."""
        made: list[Twin | None] = []
        is_view = step.kind == "view"
        for index, (result, value) in enumerate(zip(results, actual, strict=True)):
            twin = self._twins.get(result)
            if twin and index < len(step.written):
                if twin.value.shape == value.shape:
                    twin.value.copy_(value)
                else:
                    twin.value = value
                twin.agreed_at, self._last_write = self.ops, step
            # XLA's `copy` returns its own input, overwritten.
            elif torch.is_tensor(result) and not (
                twin and (is_view or identical(twin.value, value))
            ):
                twin = self._twins.add(result, value, self.ops)
            made.append(twin)
        step.made = [twin.ref if twin else None for twin in made[len(step.written) :]]
        if step.kind == "make" and not any(map(is_xla, results)):
            step.kind = "read"
        return made

    def report(self, finding: Finding) -> None:
        """Keep a plain fault, and end the search at it. Of the imprecise ops, keep the worst."""
        if finding.excess:
            if not self.least_precise or finding.excess > self.least_precise.excess:
                self.least_precise = finding
            return
        self.note(finding)
        if not self._search.go_on:
            raise Found
