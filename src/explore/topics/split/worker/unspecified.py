"""What PyTorch leaves open, so that two right backends may differ: draws, ties and signs."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from explore.measure.comparison import compare_at
from explore.topics.split.locating.op_history import flattened, mapped, named_arguments
from explore.topics.split.program import Program
from explore.topics.split.worker import modes
from explore.topics.split.worker.modes import Values

OpCall = tuple[Any, Any, Any]  # an op, its arguments and its keyword arguments

_aten = torch.ops.aten
RANKINGS = (_aten.sort, _aten.topk)
# The factors whose signs are arbitrary, by their positions in the op's results.
SIGNED_FACTORS = {_aten._linalg_svd: (0, 2), _aten._linalg_eigh: (1,), _aten.linalg_qr: (0, 1)}
EMPTIES = (
    _aten.empty,
    _aten.empty_like,
    _aten.empty_permuted,
    _aten.empty_strided,
    _aten.new_empty,
    _aten.new_empty_strided,
)


def reasons(
    program: Program, actual: Values, expected: Values, names: list[str]
) -> tuple[dict[str, str], list[OpCall]]:
    """For each of `names` that has no one right value, why; and a call of each random op.

    It finds out by running the program again on the CPU.
    """

    def run(watcher: contextlib.AbstractContextManager[Any]) -> Values:
        with watcher:
            return modes.reference(program).by_name(program)

    def changed(a: Values, b: Values) -> list[str]:
        return [name for name in names if not compare_at("", a.get(name), b.get(name), None, None)]

    # Watched runs are compared with each other only: under a mode, PyTorch picks other kernels.
    watched = run(plain := _Watcher())
    if plain.draws:
        why = (
            f"it draws random numbers ({', '.join(plain.draws)}), and XLA's differ from the "
            "CPU's. For dropout, call .eval() first"
        )
        return dict.fromkeys(names, why), list(plain.draws.values())
    varying = changed(run(contextlib.nullcontext()), expected)
    why_open = dict.fromkeys(varying, "it gives other values each time, on the CPU too")
    for prefer in ("first", "last") if plain.choices else ():
        other = run(_Watcher(prefer))
        for name in set(changed(other, watched)) - set(varying):
            on_xla, on_cpu, otherwise = (
                _kind(side.get(name)) for side in (actual, expected, other)
            )
            if on_xla != on_cpu == otherwise:  # the choice explains other values, but not this
                continue
            why_open[name] = f"{name} depends on {' or '.join(plain.choices)}, which is unspecified"
    return why_open, []


def _kind(value: Any) -> Any:
    return (value.shape, value.dtype) if torch.is_tensor(value) else type(value)


class _Watcher(TorchDispatchMode):
    """Notes the ops that draw or choose. With `prefer`, it makes their choices that way."""

    def __init__(self, prefer: str | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws: dict[str, OpCall] = {}
        self.choices: dict[str, None] = {}
        self._prefer = prefer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        named = named_arguments(op, args, kwargs)
        generator = named.get("generator") or torch.default_generator
        before = generator.get_state()
        is_seeded = torch.Tag.nondeterministic_seeded in op.tags
        given = mapped(torch.clone, (args, kwargs), torch.Tensor) if is_seeded else (args, kwargs)
        returned = op(*args, **kwargs)
        if not torch.equal(before, generator.get_state()):
            self.draws.setdefault(op.name(), (op, *given))
        elif op.overloadpacket in EMPTIES:
            self.choices["the contents of an empty tensor"] = None
            if self._prefer:
                returned.fill_(self._prefer == "last")
        elif op.overloadpacket in SIGNED_FACTORS:
            self.choices["the signs of a factorization's vectors"] = None
            for position in SIGNED_FACTORS[op.overloadpacket] if self._prefer else ():
                returned[position].neg_()
        elif op.overloadpacket in RANKINGS and not named.get("stable") and args[0].ndim:
            self.choices["the order of ties in a sort or topk"] = None
            if self._prefer:
                x, dim = args[0], named["dim"]
                descending = bool(named.get("descending") or named.get("largest"))
                if self._prefer == "first":
                    order = x.argsort(stable=True, dim=dim, descending=descending)
                else:
                    order = x.argsort(stable=True, dim=dim, descending=not descending).flip(dim)
                returned[1].copy_(order.narrow(dim, 0, returned[1].size(dim)))
                returned[0].copy_(x.gather(dim, returned[1]))
        return returned


EQUAL_DRAWS = "draws the same number"
_LEAST_DISTINCT = 8  # values on the CPU, for a continuous distribution
_LEAST_UNUSUAL = 16  # values other than the commonest, for a discrete one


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
    first: Tensor = flattened(op(*args, **kwargs))[0]
    return first.detach().cpu().double()
