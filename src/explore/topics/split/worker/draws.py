"""Giving the CPU and XLA the same random numbers, and a check of the ones that XLA would draw.

Private calls, seen on torch 2.9: `_scoped_library` and the list of a dispatch key's registrations.
"""

import contextlib
import functools
import random
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from explore.topics.split.worker import xla
from explore.topics.split.worker.operands import mapped, named_arguments, tensors_of, written_by

OpCall = tuple[Any, Any, Any]  # an op, its arguments and its keyword arguments

_aten = torch.ops.aten
_DROPOUT_TRIES = 1 << 18  # so that some are kept and some dropped, at any rate that is in use
EQUAL_DRAWS = "draws the same number"
_LEAST_DISTINCT = 8  # values on the CPU, for a continuous distribution
_LEAST_UNUSUAL = 16  # values other than the commonest, for a discrete one


def seed(number: int = 0) -> None:
    """Each run of a program starts here."""
    torch.default_generator.manual_seed(number)
    random.seed(number)
    numpy.random.seed(number)


def is_random(op: Any) -> bool:
    """Fused attention and recurrent layers have the tag too, but the CPU's never draw."""
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return is_seeded and not re.search("attention|rnn", op.name())


class OnCpu(TorchDispatchMode):
    """The reference's side. It keeps a call of each op that drew, in `calls`.

    With `repeat`, each draw starts from the same seed. That is for the modes which trace a graph
    several times and then reuse it, where nothing tells which draw of the program is meant.
    """

    supports_higher_order_operators = True

    def __init__(self, repeat: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: dict[str, OpCall] = {}
        self._repeat = repeat

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.cond` could not run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_random(op):
            return op(*args, **kwargs)
        given = mapped(torch.clone, (args, kwargs), only=Tensor)
        returned, drew = _draw(op, args, kwargs, self._repeat)
        if drew:
            self.calls.setdefault(op.name(), (op, *given))
        return returned


@contextlib.contextmanager
def on_xla(repeat: bool) -> Iterator[None]:
    """Inside this context, each random op of XLA gives what it gives inside `OnCpu(repeat)`."""

    def kernel(op: Any, original: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not written_by(op, args, kwargs) and not kwargs.get("generator"):
            with torch.random.fork_rng([]):  # only recorded, so that it raises if it would
                original.call_boxed(keys, *args, **kwargs)
        if op is not _aten.native_dropout.default:
            returned = _draw(op, args, kwargs, repeat)[0]
            return returned.to("xla") if torch.is_tensor(returned) else returned
        x, p, train = args
        if train is False:
            return original.call_boxed(keys, *args)
        # The CPU only says which places are kept. What they then hold is up to XLA's kernel.
        kept = _draw(_aten.bernoulli.p, (x, 1 - p), {}, repeat)[0].bool().to("xla")
        scales, flags = original.call_boxed(keys, x.new_ones(_DROPOUT_TRIES), p, train)
        picks = scales.argmax().where(kept, scales.argmin())
        return x * scales.take(picks), flags.take(picks)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            for op in _lowered_random_ops():
                own = functools.partial(kernel, op, torch.library.get_kernel(op, "XLA"))
                library.impl(op, own, "XLA", with_keyset=True)
        yield


@functools.cache
def _lowered_random_ops() -> list[Any]:
    """The others are made of these, or fall back to the CPU."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("XLA")
    parts = [name[6:].partition(".") for name in names if name.startswith("aten::")]
    ops = [getattr(getattr(_aten, op), overload or "default") for op, _, overload in parts]
    return list(filter(is_random, ops))


def _draw(op: Any, args: Any, kwargs: Any, repeat: bool) -> tuple[Any, bool]:
    """What `op` returns on contiguous CPU copies, and whether it drew.

    The CPU draws in the order of memory, and an XLA tensor has no strides.
    """
    written = [tensor for _, tensor in written_by(op, args, kwargs)]
    copies = {}
    for tensor in tensors_of((args, kwargs)):
        # Reading a tensor that only gives its shape would cut XLA's graph in two.
        is_filled = op._schema.name.endswith("_") or op is _aten.bernoulli.p
        if is_filled and tensor is args[0] and "rrelu" not in op.name():
            copies[id(tensor)] = torch.empty(tensor.shape, dtype=tensor.dtype)
        else:
            copies[id(tensor)] = xla.read(tensor).contiguous()
    given, named = mapped(lambda v: copies.get(id(v), xla.cpu_for_xla(v)), (args, kwargs))
    generator = named_arguments(op, args, kwargs).get("generator") or torch.default_generator
    if repeat:
        generator.manual_seed(0)
    state = generator.get_state()
    returned = op(*given, **named)
    for tensor in written:
        tensor.copy_(copies[id(tensor)].to(tensor.device))
        returned = tensor if returned is copies[id(tensor)] else returned
    return returned, not torch.equal(state, generator.get_state())


def all_equal(op: Any, args: Any, kwargs: Any) -> str | None:
    """What is wrong, if `op` draws one number on XLA where the CPU draws many.

    Each floating-point argument, given on the CPU, is filled with its least or its greatest value.
    Any variety in the result then comes from the draws.
    """
    for pick in (torch.amin, torch.amax):
        with contextlib.suppress(Exception), torch.random.fork_rng([]):  # it refuses such values
            counts = _run(op, args, kwargs, pick, "cpu").unique(return_counts=True)[1]
            varied = len(counts) >= _LEAST_DISTINCT or counts.sum() - counts.max() >= _LEAST_UNUSUAL
            if varied and len(_run(op, args, kwargs, pick, "xla").unique()) == 1:
                return (
                    f"{op.name()} {EQUAL_DRAWS} for all {counts.sum():,} values on XLA, "
                    f"and {len(counts):,} different ones on the CPU"
                )
    return None


def _run(op: Any, args: Any, kwargs: Any, pick: Any, device: str) -> Tensor:
    def placed(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            return torch.full(value.shape, pick(value).item(), dtype=value.dtype).to(device)
        if isinstance(value, Tensor):
            return value.clone().to(device)
        if isinstance(value, torch.Generator):
            return None
        return torch.device(device) if isinstance(value, torch.device) else value

    args, kwargs = mapped(placed, (args, kwargs))
    return tensors_of(op(*args, **kwargs))[0].detach().cpu().double()
