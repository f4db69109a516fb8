"""One call of a user's function: making it between guard regions, and holding it to fp64."""

import contextlib
import inspect
import math
import mmap
import resource
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from explore import host, validate
from explore.cuda import NotModelled
from explore.cuda.captures import with_launches
from explore.measure import runtimes
from explore.measure.comparison import Mismatch
from explore.measure.sweeps import function_name
from explore.results import Case, Metric, Result
from explore.topics.rotary.kernel.operands import DTYPES, NAMES, Operands, working_dtype
from explore.words import dtype_name, plural

Kernel = Callable[..., Any]
DEVICES = ("cuda", "mps", "cpu")
# Two products and a sum, each cut off (not even rounded) in the dtype, stay within this many eps.
ROUNDINGS = 2
_BLOCK = 1 << 16
_FAR_STRIDE = 1 << 30  # fits in an int32, and twice it does not
_SMALLEST_GUARD = 1024
_HEADROOM = 3 << 30  # bytes; the three rows of a far arena span at least 4 GiB
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MAP_POPULATE") else 0)
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MEANINGS = {
    "outputs not written": "It must write to out1 and out2; a return value is ignored.",
    "conj has no effect": "With conj, it must rotate the other way.",
    "flipped sign": "It rotates the other way.",
    "swapped outputs": "out1 holds what out2 should.",
    "write before read": "It stores one output, then reads the input that this overwrote.",
    "elements skipped": "The wrong elements were never written.",
    "low-precision arithmetic": "It is only as close as a narrower dtype would be.",
    "wrong strides": "It is right on contiguous tensors.",
    "wrong broadcast": "It is right where all sequences share cos and sin.",
    "32-bit offsets": "It goes astray where an offset reaches 2^31.",
    "unknown": "No known fault predicts its output.",
}


def find_kernel(kernel: Any) -> Kernel:
    fn: Kernel = getattr(kernel, "apply_rotary", kernel)
    expected = f"a function ({', '.join(NAMES)}, conj), or a module that has one as apply_rotary"
    if hasattr(fn, "__getitem__") and hasattr(fn, "arg_names"):
        raise TypeError(f"This is a bare Triton kernel. Launch it from {expected}.")
    require_callable(fn, len(NAMES) + 1, f"kernel must be {expected}")
    return fn


def require_callable(fn: Any, arguments: int, expected: str) -> list[str]:
    """Refuse what cannot take so many arguments. Returns the names of its parameters."""
    if not callable(fn):
        raise TypeError(f"{expected}, not {type(fn).__name__}.")
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        signature.bind(*[None] * arguments)
    except ValueError:  # a compiled extension need not have a signature
        return []
    except TypeError as error:
        raise TypeError(f"{expected}. Calling {function_name(fn)} so fails: {error}.") from None
    return list(signature.parameters)


def read_device(device: str | torch.device, among: Sequence[str] = DEVICES) -> str:
    return host.pick_device(str(device), among=among)


def read_dtypes(dtypes: Any) -> list[torch.dtype]:
    """One dtype or several, as names or as torch's."""
    known = {dtype_name(dtype): dtype for dtype in DTYPES}
    listed = dtypes if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else [dtypes]
    return [known[name] for name in validate.names("dtype", map(dtype_name, listed), known)]


class CallFailedError(Exception):
    """The function raised, or returned nothing usable. `result` is the verdict on that."""

    def __init__(self, result: Result) -> None:
        self.result = result


def attempt(case: Case, fn: Kernel, first: Tensor, *rest: Any, lead: str = "") -> tuple[Case, Any]:
    """Call the user's code. Returns the case with what ran it, and the value.

    If it raises, so does this, a CallFailedError whose detail begins with `lead`.
    """
    try:
        with torch.no_grad():
            returned = fn(first, *rest)
        if first.is_cuda:
            torch.cuda.synchronize()  # a launch that fails says so only here
    except Exception as error:
        result = case.failed(error, lead)
        if isinstance(error, NotImplementedError | NotModelled):
            result = replace(result, verdict="unsupported")
        raise CallFailedError(result) from None
    return case.ran_on(runtimes.evidence_of(first)), returned


def examined(case: Case, examine: Callable[[], Result]) -> Result:
    """`examine()`, or the verdict on a call in it that failed, with any simulated hazards."""

    def run() -> Result:
        try:
            return examine()
        except CallFailedError as failure:
            return failure.result

    if (case.backend, case.values["dtype"]) == ("torch:mps", torch.float64):
        return case.result("unsupported", "Metal has no fp64")
    return with_launches(run)


@dataclass
class Arena:
    """`data` is `[rows, size]`, and lies between guards that are each at least `reach` long.

    All of it holds random numbers: a kernel that rotated a guard of NaNs or zeros in place would
    leave the same bits there. With `far`, there are three rows, 2^30 elements apart, and the
    two below them are watched too, since an offset that wraps at 32 bits lands there.
    """

    name: str
    size: int
    reach: int
    dtype: torch.dtype
    device: str
    random: torch.Generator
    far: bool = False

    def __post_init__(self) -> None:
        self._guard = -(-max(self.reach, _SMALLEST_GUARD) // 128) * 128  # keeps data aligned
        window, self._below = self.size + 2 * self._guard, 2 if self.far else 0
        if self.far:
            memory = _untouched(4 * _FAR_STRIDE + window, self.dtype, self.device)
            self._watched = memory.as_strided((5, window), (_FAR_STRIDE, 1))
        else:
            self._watched = torch.empty(1, window, dtype=self.dtype, device=self.device)
        wide = working_dtype(self.dtype)
        self._watched.copy_(torch.randn(self._watched.shape, dtype=wide, generator=self.random))
        self.data = self._watched[self._below :, self._guard : -self._guard]

    def remember(self) -> None:
        self._before = self._watched.clone()

    def damage(self) -> str | None:
        """Where it differs from when it was remembered, in words."""
        bits = _BITS[self._watched.itemsize]
        changed = (self._watched.view(bits) != self._before.view(bits)).nonzero().cpu()
        if not len(changed):
            return None
        row, offset = int(changed[0, 0]) - self._below, int(changed[0, 1]) - self._guard
        at = row * _FAR_STRIDE + offset
        if row < 0 or offset < 0:
            place = f"{-(at if row < 0 else offset):,} before the start of"
        elif offset >= self.size:
            place = f"{offset - self.size + 1:,} past the end of"
        else:
            place = f"at offset {at:,} in"
        count = plural(len(changed), "element")
        return f"{count} changed, starting {place} the memory of {self.name}"

    def wrapped(self) -> bool:
        """Whether anything was written where an offset of 2^31 lands if it becomes -2^31."""
        return self.far and not torch.equal(self._watched[0], self._before[0])


@contextlib.contextmanager
def no_room_to_copy() -> Iterator[None]:
    """On Linux, make a copy of a far arena's whole storage fail, rather than fill the memory.

    `torch.compile` makes one when it meets an output that is a view of an input.
    """
    statm, before = Path("/proc/self/statm"), resource.getrlimit(resource.RLIMIT_AS)
    if statm.exists() and before[0] == resource.RLIM_INFINITY:
        in_use = int(statm.read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (in_use + _HEADROOM, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def _untouched(elements: int, dtype: torch.dtype, device: str) -> Tensor:
    """On the CPU this takes addresses and no memory, apart from the pages that get touched."""
    size = elements * dtype.itemsize
    try:
        if device == "cpu":
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
            return torch.frombuffer(mmap.mmap(-1, size, flags=flags), dtype=dtype)
        return torch.empty(elements, dtype=dtype, device=device)
    except (OSError, RuntimeError):
        raise MemoryError(
            f"offsets past 2^31 need {size / 2**30:.0f} GiB of address space on {device}; "
            "run it where that much is free"
        ) from None


class Expected(NamedTuple):
    values: Tensor  # fp64
    allowed: Tensor  # the error that each may have

    def excess(self, actual: Tensor) -> Tensor:
        """Each error over what is allowed, so 1 is the limit. A NaN matches only a NaN."""
        ratio = (actual - self.values).abs_().div_(self.allowed)
        if ratio.sum().isfinite():
            return ratio
        same = (actual == self.values) | (actual.isnan() & self.values.isnan())
        return ratio.nan_to_num(math.inf, math.inf).masked_fill(same | self.allowed.isinf(), 0)

    def fits(self, actual: Tensor) -> bool:
        return bool((self.excess(actual) <= 1).all())


def exactly(tensor: Tensor) -> Tensor:
    """A copy in fp64 on the CPU."""
    return tensor.detach().cpu().to(torch.float64, copy=True)


def expected_rotation(
    x1: Tensor, x2: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype
) -> Expected:
    """out1 and out2 stacked, from fp64 inputs.

    The allowance follows the terms, not their sum, which may cancel to nothing.
    """
    turned = torch.complex(x1, x2) * torch.complex(cos, sin)
    terms = torch.stack([(x1 * cos).abs() + (x2 * sin).abs(), (x1 * sin).abs() + (x2 * cos).abs()])
    limits = torch.finfo(dtype)
    allowed = ROUNDINGS * limits.eps * (terms + limits.smallest_normal)
    return Expected(torch.stack([turned.real, turned.imag]), allowed)


def judged(case: Case, actual: Tensor, expected: Expected, name: str) -> Result:
    """`pass` or `wrong`, with metrics. The `name` "out" stands for out1 and out2 stacked."""
    error = (actual - expected.values).abs_()
    excess = error / expected.allowed
    if not excess.sum().isfinite():
        excess = expected.excess(actual)
        error.nan_to_num_(math.inf, math.inf).masked_fill_(excess == 0, 0)
    worst = float(excess.max()) if excess.numel() else 0.0
    wrong = (excess > 1).nonzero() if worst > 1 else torch.empty(0)
    metrics = {
        "mismatches": Metric(len(wrong), better="lower"),
        "max_abs": Metric(float(error.max()) if error.numel() else 0.0, better="lower"),
        "error_over_tolerance": Metric(worst, better="lower"),
    }
    if not len(wrong):
        detail = f"all {actual.numel():,} values are within tolerance of fp64"
        return case.result("pass", detail, metrics)
    at = tuple(wrong[0].tolist())
    place = (f"out{at[0] + 1}", at[1:]) if name == "out" else (name, at)
    first = Mismatch(*place, float(actual[at]), float(expected.values[at]))
    detail = f"{len(wrong):,} of {actual.numel():,} values differ; {first}"
    return case.result("wrong", detail, metrics)


def judge_call(
    case: Case, before: Operands, actual: Tensor, conj: bool, dtype: torch.dtype
) -> Result:
    """`before` is the operands in fp64 as the kernel got them, and `actual` its stacked outputs."""
    x1, x2, cos, sin = before[:4]
    sin = -sin if conj else sin
    expected = expected_rotation(x1, x2, cos, sin, dtype)
    result = judged(case, actual, expected, "out")
    if result.verdict == "pass":
        return result

    def mistakes() -> Iterator[tuple[str, bool]]:
        is_right = expected.excess(actual) <= 1
        untouched = Expected(torch.stack(before[4:]), torch.tensor(0.0)).excess(actual) == 0
        yield "outputs not written", bool(untouched.all())
        backwards = expected_rotation(x1, x2, cos, -sin, dtype).fits(actual)
        yield "conj has no effect" if conj else "flipped sign", backwards
        yield "swapped outputs", expected.fits(actual.flip(0))
        for early, inputs in enumerate([(actual[0], x2), (x1, actual[1])]):
            stale = expected_rotation(*inputs, cos, sin, dtype).excess(actual) <= 1
            yield "write before read", bool(is_right[early].all() and stale[1 - early].all())
        yield "elements skipped", bool((is_right | untouched).all())
        if dtype != torch.bfloat16:
            narrowest = torch.finfo(torch.bfloat16)
            # Rounding the inputs too can double the error, and fp16 flushes the smallest.
            allowed = 2 * narrowest.eps / torch.finfo(dtype).eps * expected.allowed + 1e-6
            close = Expected(expected.values, allowed).fits(actual)
            error = actual - expected.values
            # Rounding is noise. An error in step with the values is a wrong factor.
            in_step = (error * expected.values).sum().abs() / error.norm() / expected.values.norm()
            yield "low-precision arithmetic", close and bool(in_step < 0.97)

    return renamed(result, next((cause for cause, fits in mistakes() if fits), "unknown"))


def renamed(result: Result, cause: str) -> Result:
    """With this cause in place of any other, and its meaning at the head of the detail."""
    facts = result.detail.removeprefix(_MEANINGS.get(result.cause or "", "")).strip()
    return replace(result, cause=cause, detail=f"{_MEANINGS[cause]} {facts}")


def judge_whole(case: Case, before: Operands, outputs: tuple[Tensor, Tensor], conj: bool) -> Result:
    """`judge_call` for tensors of any size and dtype, in blocks that stay in the cache."""
    shape, dtype = before.x1.shape, outputs[0].dtype
    parts = []
    for start, block in _blocks([t.expand(shape) for t in (*before, *outputs)], [0] * len(shape)):
        wide = list(map(exactly, block))
        parts.append(judge_call(case, Operands(*wide[:6]), torch.stack(wide[6:]), conj, dtype))
        if parts[-1].verdict != "pass":
            within = f", in the block that starts at {start}" * (block[0].shape != shape)
            return replace(parts[-1], detail=parts[-1].detail + within)
    detail = f"all {2 * math.prod(shape):,} values are within tolerance of fp64"
    return replace(with_worst_metrics(parts), detail=detail)


def with_worst_metrics(passes: list[Result]) -> Result:
    worst = {name: max((r.metrics[name] for r in passes), key=float) for name in passes[0].metrics}
    return replace(passes[0], metrics=worst)


def _blocks(tensors: Sequence[Tensor], start: list[int]) -> Iterator[tuple[list[int], Any]]:
    if tensors[0].numel() <= _BLOCK:
        yield start, tensors
        return
    axis = next(i for i, size in enumerate(tensors[0].shape) if size > 1)
    for part in zip(*(tensor.chunk(2, axis) for tensor in tensors), strict=True):
        yield from _blocks(part, start)
        start = [*start[:axis], start[axis] + part[0].shape[axis], *start[axis + 1 :]]
