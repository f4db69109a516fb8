"""How far a right backend may be from the CPU, element by element.

PyTorch leaves a backend some freedom: how it rounds, the order of ties, the signs of a
factorization's vectors, and what an empty tensor holds. So the program runs again and again on the
CPU, and each run uses that freedom in another way. An element is excused as far as these runs
move it, and one that they do not move has no excuse. The first runs vary only the rounding, so
that a tie is an excuse only where one is needed.
"""

import contextlib
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from explore import packages
from explore.measure.formats import FORMATS
from explore.topics.split.worker import draws, training, xla
from explore.topics.split.worker.operands import (
    identical,
    mapped,
    results_of,
    tensors_of,
    written_by,
)
from explore.words import dtype_name

Key = TypeVar("Key")

# XLA may be this many times as far from the CPU as any run is: in an element, and in the L2 norm.
_ELEMENT_FACTOR, _NORM_FACTOR = 3.0, 2.0
_FEWEST_RUNS, _MOST_RUNS = 12, 48  # before a difference is called wrong
_HOPELESS = 30.0  # times the distance that any run has gone; more runs will not get there

_aten = torch.ops.aten
# Their second result is an index, and any of the tied ones is right. `argmax`, `max` and `min`
# are not here, since PyTorch promises the first.
_TIES = re.compile(
    r"aten::(sort|topk|kthvalue|(nan)?median|cum(max|min))$|max_pool\dd(_with_\w+)?$"
)
# For each factor whose signs are arbitrary: its position in the results, and its vectors' axis.
_SIGNS = {
    _aten._linalg_svd: {0: -1, 2: -2},
    _aten._linalg_eigh: {1: -1},
    _aten.linalg_qr: {0: -1, 1: -2},
}
_EMPTIES = re.compile(r"aten::(new_)?empty")
# Their results depend on the layout in memory, or have no memory.
_UNVARIED = re.compile(r"as_strided|zerotensor")
# Formulas that cancel inside, as 1 + erf(x) does. A backend may round after each of their steps.
_FORMULAS = re.compile(r"gelu|silu|mish|softplus|log_sigmoid|softmax|cross_entropy|soft_margin")
# A quotient is rounded before it is cut to a whole number, even where the result looks exact.
_QUOTIENTS = re.compile(r"aten::(div|floor_divide|remainder|fmod)_?$")

FP32_BITS = 24  # significant bits, with the implicit one
_TPU_BITS = {"default": 8, "high": 14, "highest": 22}  # as torch_xla.backends documents them
_NEURON_BITS = {"bf16": 8, "fp16": 11, "tf32": 11, "fp8_e4m3": 4}
_NEURON_STOPS_CASTING = (2, 22)  # the neuronx-cc of Neuron 2.27
_MULTIPLIES = re.compile(
    r"aten::(_?(add|badd)?b?mm|(add)?mv|v?dot|_trilinear|_addmm_activation)$|convolution"
)


@dataclass(frozen=True)
class Precision:
    """That at which a device multiplies fp32 matrices.

    A TPU rounds the operands of a matmul or a convolution to bf16 unless it is told otherwise, and
    so does Neuron's compiler under `--auto-cast`. That is no fault, so it counts as rounding.
    """

    bits: int = FP32_BITS  # that are kept of each fp32 operand
    setting: str = ""  # in the device's own words; empty on the CPU, which has no such setting
    every_op: bool = False

    def eps(self, op: Any) -> float:
        """The relative spacing of the numbers that `op`'s operands are rounded to, or else zero."""
        rounds = self.every_op or _MULTIPLIES.search(op._schema.name)
        return 2.0 ** (1 - self.bits) if rounds and self.bits < FP32_BITS else 0.0


def precision_in_force() -> Precision:
    """Read it after `prepare`, which is where a user changes it."""
    device = xla.device_type()
    if device == "TPU":
        name = xla.matmul_precision()
        return Precision(_TPU_BITS[name], f"matmul precision {name!r}")
    if device == "NEURON":
        compiler = packages.find("neuronx-cc")
        flags = os.environ.get("NEURON_CC_FLAGS", "")
        return on_neuron(flags, compiler.version if compiler else "")
    return Precision()


def on_neuron(flags: str, compiler_version: str) -> Precision:
    """From the flags that neuronx-cc is given, and its version, which decides their defaults."""
    options = dict(re.findall(r"--(auto-cast(?:-type)?)[=\s]+['\"]?(\w+)", flags))
    release = tuple(map(int, re.findall(r"\d+", compiler_version)[:2]))
    casts_by_default = bool(release) and release < _NEURON_STOPS_CASTING
    scope = options.get("auto-cast", "matmult" if casts_by_default else "none")
    if scope == "none":
        return Precision(setting="--auto-cast=none")
    dtype = options.get("auto-cast-type", "bf16")
    if dtype not in _NEURON_BITS:
        raise ValueError(f"NEURON_CC_FLAGS has an unknown --auto-cast-type, {dtype!r}")
    return Precision(_NEURON_BITS[dtype], f"--auto-cast={scope} to {dtype}", scope == "all")


class Reach:
    """XLA's error in one value, beside how far the varied runs have moved that value."""

    def __init__(self, actual: Any, expected: Any, tolerant: bool) -> None:
        actual, self._expected = _as_tensor(actual), _as_tensor(expected)
        self._same_kind = torch.is_tensor(actual) and _kind(actual) == _kind(self._expected)
        self._kind_varies = False
        self.needs_a_choice = False  # rounding alone has not explained it
        self._farthest = 0.0  # the L2 distance of any one run
        self.is_inexact = self._same_kind and is_inexact(actual)
        if not self._same_kind:
            return
        self._error = _distance(actual, self._expected)
        self._moved = torch.zeros_like(self._error)
        self._size = widened(self._expected).abs().nan_to_num(0, 0)
        self._eps = torch.finfo(actual.dtype).eps if self.is_inexact else 0.0
        if tolerant and self.is_inexact and actual.numel():
            form = FORMATS[dtype_name(actual.dtype)]
            tolerance = form.rtol * self._size + form.atol * self._size.max().clamp(max=1)
            if actual.any():  # all zeros are wrong at any tolerance
                self._error[self._error <= tolerance] = 0
            self._error[self._error < torch.finfo(actual.dtype).tiny] = 0  # XLA flushes subnormals

    def add(self, value: Any) -> None:
        """Take in what one varied run gave."""
        value = _as_tensor(value)
        if _kind(value) != _kind(self._expected):
            self._kind_varies = True
        elif self._same_kind:
            moved = _distance(value, self._expected)
            moved[moved.isinf() & self._error.isfinite()] = 0  # a NaN excuses only a NaN
            self._moved = self._moved.maximum(moved)
            self._farthest = max(self._farthest, _norm(moved))

    @property
    def explains(self) -> bool:
        if self._kind_varies or not self._same_kind:
            return self._kind_varies
        as_a_whole = not self.is_inexact or _norm(self._error) <= _NORM_FACTOR * self._farthest
        return as_a_whole and bool((self._error <= _ELEMENT_FACTOR * self._moved).all())

    def unexcused(self, actual: Any) -> Any:
        """`actual`, with the CPU's value in each excused element, if some other is wrong."""
        if not (self._same_kind and torch.is_tensor(actual)):
            return actual
        is_wrong = self._error > _ELEMENT_FACTOR * self._moved
        is_excused = ~is_wrong & (self._error > 0)
        return self._expected.where(is_excused, actual) if is_wrong.any() else actual

    @property
    def keeps_half_the_digits(self) -> bool:
        if not self.is_inexact:
            return False
        roundings = self._eps * self._size + self._moved
        return bool((self._error <= roundings / math.sqrt(self._eps)).all())

    @property
    def excess(self) -> float:
        """The error, as a multiple of the farthest that any run has gone."""
        if not (self._same_kind and self._farthest):
            return math.inf
        return _norm(self._error) / self._farthest


def reaches(
    pairs: Mapping[Key, tuple[Any, Any]],
    run: Callable[["Varied"], Mapping[Key, Any]],
    rounding: bool = True,
) -> tuple[dict[Key, Reach], list[str]]:
    """The reach of each pair of XLA's value and the CPU's, and the open choices that were met.

    `run` computes the CPU's values again, inside the context that it is given. Without `rounding`,
    only the other choices are varied, and there is no tolerance.
    """
    reach = {key: Reach(*pair, rounding) for key, pair in pairs.items()}
    choices = _vary(reach, run, rounding, choosing=False)
    if unexplained := {key: own for key, own in reach.items() if choices and not own.explains}:
        choices = _vary(unexplained, run, rounding, choosing=True)
        for own in unexplained.values():
            own.needs_a_choice = True
    return reach, choices


def _vary(
    unexplained: Mapping[Key, Reach],
    run: Callable[["Varied"], Mapping[Key, Any]],
    rounding: bool,
    choosing: bool,
) -> list[str]:
    """Add runs to each reach until all are explained, or more are no use. Returns the choices."""
    choices: dict[str, None] = {}
    for number in range(_MOST_RUNS):
        # Without the CPU's fused attention and recurrent layers, whose steps cannot be seen.
        with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(False, allow_tf32=None):
            try:
                values = run(varied := Varied(number, rounding, choosing))
            except Exception:  # such as a check of the program's own, which a rounding has tripped
                continue
        choices |= varied.choices
        if varied.unwritten:
            choices["the contents of an empty tensor"] = None
        for key, own in unexplained.items():
            own.add(values.get(key))
        unexplained = {key: own for key, own in unexplained.items() if not own.explains}
        is_hopeless = any(own.excess > _HOPELESS for own in unexplained.values())
        if not (unexplained and varied.has_freedom) or (is_hopeless and number + 1 >= _FEWEST_RUNS):
            break
    return list(choices)


class Varied(TorchDispatchMode):
    """Inside this context, the CPU is another right backend: the one numbered `number`.

    Without `choosing`, it makes the CPU's own choices, and only notes them in `choices`.
    """

    def __init__(self, number: int, rounding: bool, choosing: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.choices: dict[str, None] = {}
        self.has_freedom = False  # if it stays so, every other run would be the same
        self.unwritten: set[int] = set()  # the ids of empty tensors that nothing has filled
        self._number, self._generator = number, torch.Generator().manual_seed(number)
        self._device, self._rounding, self._choosing = precision_in_force(), rounding, choosing
        self._formula_eps = 0.0  # of the op whose steps are running

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op._schema.name
        if self._formula_eps and op is _aten.log1p.default:  # a formula may spell it out
            with self:
                return (1 + args[0]).log()
        written = [tensor for _, tensor in written_by(op, args, kwargs)]
        self.unwritten -= set(map(id, written))
        if op.is_view or _UNVARIED.search(name) or draws.is_random(op):
            return op(*args, **kwargs)
        before = {id(tensor): tensor.clone() for tensor in written}
        returned = op(*args, **kwargs)
        results = results_of(written, returned)

        def again(change: Callable[[Tensor], Tensor], fn: Any = op) -> list[Any]:
            """The results in fp64, of operands that have gone through `change`."""
            wide = {id(t): change(before.get(id(t), t)) for t in tensors_of((args, kwargs))}
            given, named = mapped(lambda v: wide.get(id(v), wide_dtype(v)), (args, kwargs))
            return results_of([wide[id(t)] for t in written], fn(*given, **named))

        with contextlib.suppress(Exception):  # with no fp64 kernel, it has no excuse
            if _EMPTIES.match(name):
                self.unwritten.add(id(returned))
                if self._choosing:
                    returned.copy_(self._uniform(returned.shape) * 1e4 * (self._number % 2))
            elif _TIES.search(name) and len(results) == 2:
                self._break_ties(op, args, kwargs, results)
            elif self._rounding and any(map(is_inexact, results)):
                self._round(op, tensors_of((args, kwargs)), results, again)
            if op.overloadpacket in _SIGNS:
                self._flip_signs(_SIGNS[op.overloadpacket], results)
        return returned

    def _round(
        self, op: Any, operands: list[Tensor], results: list[Any], again: Callable[..., list[Any]]
    ) -> None:
        """Give `results` the error of an op that rounds its operands, and then its results."""
        name = op._schema.name
        device_eps = self._device.eps(op)
        if not (device_eps or self._formula_eps or _QUOTIENTS.match(name)):
            exact = again(lambda tensor: widened(tensor).clone())
            pairs = zip(results, exact, strict=False)
            if all(identical(widened(own), wide) for own, wide in pairs if is_inexact(own)):
                return  # it only moves or picks values, or it happens to need no rounding
        inexact = [t for t in (*operands, *results) if is_inexact(t) and t.element_size() > 1]
        dtypes = [*(t.dtype for t in inexact), *training.autocast_dtypes()]
        eps = max(self._formula_eps, device_eps, *(torch.finfo(dtype).eps for dtype in dtypes))
        # Sums are kept in fp32 at least, and their error grows with the root of their length.
        terms = max(max(t.shape, default=1) for t in inexact)
        if torch.Tag.pointwise in op.tags:
            terms = 1
        elif sizes := [t.numel() for t in results if is_inexact(t) and t.numel()]:
            terms = max(terms, max(t.numel() for t in inexact) // min(sizes))
        in_sums = min(eps, torch.finfo(torch.float32).eps) / 2 * (4 + math.sqrt(terms))
        error = eps / 2 + in_sums
        only_adds = op.overloadpacket is _aten.sum and not (
            device_eps or training.autocast_dtypes()
        )

        def rounded(tensor: Tensor) -> Tensor:
            if not is_inexact(tensor):
                return tensor.clone()
            wide = widened(tensor)
            size = wide.abs()
            moved = wide * (1 + (in_sums if only_adds else error) * self._uniform(wide.shape))
            if self._number % 2:  # XLA flushes subnormal numbers, which one division makes of these
                moved = moved.masked_fill(size < 16 * torch.finfo(tensor.dtype).tiny, 0)
            return moved.where((size > 16) | (size.frac() != 0), wide)  # small integers are exact

        def in_steps(*args: Any, **kwargs: Any) -> Any:
            self._formula_eps = eps
            try:
                with self:
                    return decomposition_table[op](*args, **kwargs)
            finally:
                self._formula_eps = 0.0

        is_formula = _FORMULAS.search(name) and op in decomposition_table and not self._formula_eps
        shared = self._uniform(())  # a rounded constant moves all of the elements the same way
        varied = again(rounded, in_steps if is_formula else op)
        for result, wide in zip(results, varied, strict=False):
            if is_inexact(result) and result.shape == wide.shape:
                result.copy_(wide * (1 + error * (shared + self._uniform(wide.shape))))

    def _break_ties(self, op: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        """Rank the values, with ties going to the first, to the last, and then at random."""
        if kwargs.get("stable"):
            return
        x, self.has_freedom = args[0], True
        values, ranks = x.unique(return_inverse=True)
        order = torch.linspace(-1, 1, x.numel(), dtype=torch.float64).view(x.shape)
        lots = (order, -order)[self._number] if self._number < 2 else self._uniform(x.shape)
        keys = (ranks + lots / 4).masked_fill(x.isnan(), math.nan)
        if op.overloadpacket is _aten.topk:  # an unsorted result may as well be sorted
            args = args[:4]
        picked, indices = op(keys, *args[1:], **kwargs)
        if not torch.equal(indices, results[1]):
            self.choices[f"the order of ties in {op._schema.name}"] = None
            if self._choosing:
                results[0].copy_(values[picked.round().nan_to_num(-1).long()])
                results[1].copy_(indices)

    def _flip_signs(self, axes: dict[int, int], results: list[Tensor]) -> None:
        self.choices["the signs of a factorization's vectors"] = None
        signs = self._uniform((max(max(t.shape, default=0) for t in results),)).sign()
        for position, axis in axes.items():
            if self._choosing and results[position].ndim > 1:
                vectors = results[position].movedim(axis, -1)
                vectors.mul_(signs[: vectors.size(-1)])

    def _uniform(self, shape: tuple[int, ...]) -> Tensor:
        self.has_freedom = True
        return torch.empty(shape, dtype=torch.float64).uniform_(-1, 1, generator=self._generator)


def is_inexact(value: Any) -> bool:
    return torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())


def widened(tensor: Tensor) -> Tensor:
    """In double precision, unless it holds integers or booleans."""
    return tensor.to(wide_dtype(tensor.dtype))


def wide_dtype(value: Any) -> Any:
    """Anything other than an inexact dtype comes back as it is."""
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return value


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """Zero between two NaNs, and infinite between one and a number. Integers are 0 or 1 apart."""
    if not is_inexact(a):
        return (a != b).double()
    a, b = widened(a), widened(b)
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _norm(distances: Tensor) -> float:
    return float(distances.nan_to_num(posinf=0).norm())


def _as_tensor(value: Any) -> Any:
    if isinstance(value, float | complex):
        return torch.tensor(value, dtype=torch.cdouble if type(value) is complex else torch.double)
    return torch.tensor(value) if isinstance(value, int) else value


def _kind(value: Any) -> Any:
    return (value.shape, value.dtype) if torch.is_tensor(value) else value
