"""A lasting CPU copy of each XLA tensor, which shares memory as PyTorch says that it should."""

from dataclasses import dataclass, field
from typing import Any

import torch

from explore.topics.split.locating.fault import Layout
from explore.topics.split.locating.op_history import Ref, Step, describe
from explore.topics.split.worker import xla


@dataclass(eq=False)
class Family:
    """Tensors that share memory, and the writes to it."""

    members: list[Any] = field(default_factory=list)  # weak references
    writes: list[Step] = field(default_factory=list)

    def is_shared(self) -> bool:
        living: list[Any] = []
        while self.members and len(living) < 2:
            if not (member := self.members.pop()).expired():
                living.append(member)
        self.members += living
        return len(living) > 1


@dataclass(eq=False)
class Twin:
    value: torch.Tensor
    ref: Ref
    family: Family
    origin: Step | None
    agreed_at: int  # the last op at which XLA was seen to hold the same values
    doubt: Any = None  # what is wrong with it, if anything comes of that


class Twins:
    """Keyed by the C++ tensor: the Python object of one that only autograd holds does not last.

    A weak reference to it keeps its address from being used again. Private calls, seen on torch
    2.9: `_cdata` and `_WeakTensorRef`.
    """

    def __init__(self) -> None:
        self._twins: dict[int, tuple[Any, Twin]] = {}
        self._sweep_at = 0

    def get(self, tensor: torch.Tensor) -> Twin | None:
        return self._twins.get(tensor._cdata, (None, None))[1]

    def add(
        self,
        tensor: torch.Tensor,
        value: torch.Tensor,
        now: int,
        origin: Step | None = None,
        view_of: Twin | None = None,
    ) -> Twin:
        if len(self._twins) > self._sweep_at:
            self._twins = {key: pair for key, pair in self._twins.items() if not pair[0].expired()}
            self._sweep_at = len(self._twins) * 9 // 8 + 8
        ref = describe(value, base=view_of.ref.owner if view_of else None)
        twin = Twin(value, ref, view_of.family if view_of else Family(), origin, now)
        weak = torch._C._WeakTensorRef(tensor)  # type: ignore[attr-defined]
        twin.family.members.append(weak)
        self._twins[tensor._cdata] = weak, twin
        return twin

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """The values on XLA.

        Keeping them there cuts the graph short, so that no op is computed twice. It also parts a
        view from its base, which is the kind of bug looked for, so an alias is only peeked at.
        """
        twin = self.get(tensor)
        return xla.peek(tensor) if twin and twin.family.is_shared() else tensor.cpu()


def lost_write(twin: Twin, actual: torch.Tensor) -> Step | None:
    """The first write since `twin` was right that covers a value which XLA now has wrong."""
    writes = [step for step in twin.family.writes if step.position > twin.agreed_at]
    if len(writes) > 1 and actual.shape == twin.value.shape:
        differs = (actual != twin.value) & ~(actual.isnan() & twin.value.isnan())
        stale = _addresses(Layout.of(twin.value))[differs]
        for step in writes:
            targets = [ref.layout for ref in step.written if ref.owner is twin.ref.owner]
            if any(torch.isin(_addresses(target), stale).any() for target in targets):
                return step
    return writes[0] if writes else None


def _addresses(layout: Layout) -> torch.Tensor:
    addresses = torch.tensor(layout.offset)
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        addresses = addresses[..., None] + stride * torch.arange(size)
    return addresses
