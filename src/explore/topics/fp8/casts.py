"""Casts to FP8 as CUDA does them: nearest even, saturating, with subnormals, -0 and NaN.

The public casts come first. The compiled loops below them take contiguous values on the CPU.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from explore.errors import InputError
from explore.topics.fp8.arguments import as_floats, as_tensor, described
from explore.topics.fp8.formats import FORMATS, FP16, Format, FormatName, format_of
from explore.topics.fp8.scaling import Scaling, block_maxima, block_sides, scales_from, spread

F = TypeVar("F", bound=Callable[..., Any])
Array = NDArray[Any]
BINADES = 256  # fp32's exponent field: bin i counts magnitudes from 2^(i - 127) up to twice that
_WORTH_THREADS = 1 << 21
_FP32 = torch.finfo(torch.float32)
_FP8_DTYPES = tuple(fmt.dtype for fmt in FORMATS.values())


@dataclass(frozen=True)
class TensorReport:
    """What the cast of one tensor did or, where `cast` is false, what it would do."""

    format: str | None
    cast: bool
    amax: float  # in the exact run
    scale: float  # with blocks, that of a block which holds the amax
    saturated: float  # this and the next are shares of the values that are not zero
    flushed: float
    error: float  # relative L2, of this cast alone
    flagged: bool  # the amax is zero, or gave no usable scale
    histogram: dict[int, int] = field(repr=False)  # counts by floor(log2 |x * scale|)


def fake_quantize(
    x: Any, fmt: FormatName, scale: Any = 1.0, *, out: Tensor | None = None
) -> Tensor:
    """cast(x * scale) / scale in one pass, with x's shape, device and floating dtype.

    The arithmetic is fp32. For fp64 input it is fp64, so that each value is rounded only once.

    Args:
        x: A tensor, an array or plain numbers.
        fmt: "e4m3", "e5m2", "e4m3fnuz" or "e5m2fnuz", or the torch dtype of one of them.
        scale: A positive number, or a tensor that broadcasts to x.
        out: A tensor like x to write the result into. It may be x.
    """
    form, x = format_of(fmt), as_floats("x", x)
    wide = _widened(x)
    factor = _factor(scale, wide)
    limit = torch.finfo(x.dtype).max  # rounding up must not take a finite value to inf
    if out is None:
        return round_trip(wide, form, factor, limit).to(x.device, x.dtype)
    if not isinstance(out, Tensor) or (out.shape, out.dtype) != (x.shape, x.dtype):
        raise InputError(f"out must be a tensor like x, {described(x)}; found {described(out)}.")
    direct = out.is_cpu and out.is_contiguous() and out.dtype == wide.dtype
    if direct and not 0 < abs(wide.data_ptr() - out.data_ptr()) < out.nbytes:  # a partial overlap
        round_trip(wide, form, factor, limit, out=out.detach())
        torch.autograd.graph.increment_version(out)
    else:
        out.detach().copy_(round_trip(wide, form, factor, limit))
    return out


def quantize(x: Any, fmt: FormatName, scale: Any = 1.0) -> Tensor:
    """cast(x * scale), as a tensor of the format's own dtype on x's device.

    Args:
        x: A tensor, an array or plain numbers.
        fmt: "e4m3", "e5m2", "e4m3fnuz" or "e5m2fnuz", or the torch dtype of one of them.
        scale: A positive number, or a tensor that broadcasts to x.
    """
    form, x = format_of(fmt), as_floats("x", x)
    wide = _widened(x)
    scaled = wide * _factor(scale, wide)
    # Torch's own cast overflows to NaN or inf, so it only gets values that the format holds.
    return round_trip(scaled, form, 1.0, out=scaled).to(form.dtype).to(x.device)


def dequantize(x: Tensor, scale: Any = 1.0) -> Tensor:
    """x / scale in fp32.

    Args:
        x: An FP8 tensor.
        scale: The scale that `quantize` was given.
    """
    require_fp8("x", x)
    wide = x.detach().cpu().float()
    values = (wide / _factor(scale, wide)).clamp(-_FP32.max, _FP32.max)
    return torch.where(wide.isinf(), wide, values).to(x.device)


def require_fp8(name: str, x: Any) -> None:
    if not isinstance(x, Tensor) or x.dtype not in _FP8_DTYPES:
        raise InputError(f"{name} must be an FP8 tensor, from quantize; found {described(x)}.")


def _widened(x: Tensor) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32:
        return x.contiguous()
    return x.to("cpu", torch.promote_types(x.dtype, torch.float32)).contiguous()


def _factor(scale: Any, x: Tensor) -> float | Tensor:
    # After a large tensor has emptied the caches, the checks below cost a tenth of a whole cast.
    single = isinstance(scale, Tensor) and scale.ndim == 0 and scale.is_floating_point()
    number = scale.item() if single else scale
    if isinstance(number, int | float) and _FP32.tiny <= number <= _FP32.max:
        return float(number)
    factor = as_tensor("scale", scale).to("cpu", x.dtype)
    if (bad := factor[~(factor.isfinite() & (factor > 0))]).numel():
        precision = f"fp{8 * x.element_size()}"
        raise InputError(f"scale must be positive and finite in {precision}; found {bad[0]:g}.")
    if factor.numel() == 1:
        return float(factor)
    try:
        return factor.expand(x.shape)
    except RuntimeError:
        raise InputError(
            f"scale must broadcast to x, {list(x.shape)}; found {list(factor.shape)}."
        ) from None


def cast_matrix(x: Tensor, fmt: Format, scaling: Scaling, amax: float | None = None) -> Tensor:
    """`fake_quantize` of an fp32 matrix on its own device, scaled by its blocks or by `amax`."""
    if x.is_cuda:
        return cast_with_torch(x, fmt, scaling, amax)
    is_turned = not x.is_contiguous() and x.T.is_contiguous()  # work in the order of its memory
    values = (x.T if is_turned else x).cpu().contiguous().numpy()
    height, width = block_sides(x.shape, scaling.block)[:: -1 if is_turned else 1]
    (rows, columns), out = values.shape, x.new_empty(values.shape, device="cpu")
    maxima = np.full((-(-rows // height), -(-columns // width)), amax or 0, np.float32)
    if amax is None:
        _block_amax(values.view(np.int32), height, width, maxima.view(np.int32))
    scales, _ = scales_from(maxima, fmt, scaling)
    _cast_blocks(values, scales, height, width, _grid(fmt, values.dtype), out.numpy())
    return (out.T if is_turned else out).to(x.device)


def cast_with_torch(x: Tensor, fmt: Format, scaling: Scaling, amax: float | None) -> Tensor:
    maxima = block_maxima(x, scaling.block).cpu().numpy() if amax is None else [[amax]]
    scales = torch.from_numpy(scales_from(maxima, fmt, scaling)[0]).to(x.device)
    scales = scales if scales.numel() == 1 else spread(scales, x, scaling.block)
    return (x * scales).clamp_(-fmt.max, fmt.max).to(fmt.dtype).float().div_(scales)


@functools.cache
def _grid(fmt: Format, dtype: np.dtype[Any]) -> tuple[Any, ...]:
    shift = 2.0 ** (np.finfo(dtype).nmant - fmt.mantissa_bits)
    zero = -0.0 if fmt.negative_zero else 0.0
    return tuple(map(dtype.type, (fmt.max, fmt.min_normal, shift, zero)))


@functools.cache
def _start_threads() -> None:
    # On TBB, numba's threads fight torch's. On OpenMP they are the same threads.
    if "NUMBA_THREADING_LAYER_PRIORITY" not in os.environ:
        numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)  # starting the pool has overwritten OpenMP's count


def round_trip(
    x: Tensor,
    fmt: Format,
    scale: float | Tensor,
    limit: float | None = None,
    *,
    out: Tensor | None = None,
    via_fp16: bool = False,
) -> Tensor:
    """cast(x * scale) / scale, kept within ±limit, for tensors of one shape and dtype."""
    out = x.new_empty(x.shape) if out is None else out
    values, limit = flat(x), limit or torch.finfo(x.dtype).max
    is_within = not isinstance(scale, Tensor) and fmt.max < limit * scale
    grids = _grid(FP16, values.dtype) if via_fp16 else None, _grid(fmt, values.dtype)
    rest = flat_scales(scale, x), *grids, None if is_within else values.dtype.type(limit), flat(out)
    if values.size < _WORTH_THREADS or torch.get_num_threads() == 1 or via_fp16:
        _cast(values, *rest)
        return out
    _start_threads()
    before = numba.get_num_threads()
    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
    try:
        _cast_in_threads(values, *rest)
    finally:
        numba.set_num_threads(before)
    return out


def flat(x: Tensor) -> Array:
    return x.numpy().reshape(-1)


def flat_scales(scale: float | Tensor, x: Tensor) -> Any:
    if isinstance(scale, Tensor):
        return flat(scale.expand(x.shape).contiguous())
    return (np.float64(scale) if x.dtype == torch.float64 else np.float32(scale),)


def _compiled(**options: Any) -> Callable[[F], F]:
    def decorate(fn: F) -> F:
        jit = functools.partial(numba.njit, nogil=True, error_model="numpy", **options)
        try:
            return cast(F, jit(cache=True)(fn))
        except RuntimeError:  # neither the package's folder nor the user's cache is writable
            return cast(F, jit()(fn))

    return decorate


def _exponent_mask(_: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(x.bitwidth)
        mask = ir.Constant(word, 0xFF << 23 if x.bitwidth == 32 else 0x7FF << 52)
        bits = builder.and_(builder.bitcast(arguments[0], word), mask)
        return builder.bitcast(bits, arguments[0].type)

    return x(x), emit


_binade = intrinsic(_exponent_mask)  # the power of two at or below |x|


@_compiled()
def _at(scales: Any, i: int) -> Any:
    """From a tuple of one scale for all values, at no cost, or an array of one for each."""
    return scales[i if len(scales) > 1 else 0]


@_compiled()
def _round(x: Any, grid: Any) -> Any:
    largest, min_normal, shift, zero = grid
    size = abs(x)
    size = largest if size > largest else size  # false for NaN, which so stays NaN
    binade = _binade(size)
    # The last bit of `lift` is worth one step of the format, so the sum rounds to nearest even.
    lift = (binade if binade > min_normal else min_normal) * shift
    return np.copysign((size + lift) - lift, x) + zero  # adding +0 turns -0 into +0


@_compiled()
def _round_trip(x: Any, scale: Any, first: Any, grid: Any, limit: Any) -> Any:
    """Whether `first` and `limit` are None is settled when a loop is compiled."""
    y = _round(x * scale if first is None else _round(x * scale, first), grid) / scale
    if limit is None:
        return y
    return np.copysign(limit, y) if abs(y) > limit else y


@_compiled()
def _cast(x: Array, scales: Any, first: Any, grid: Any, limit: Any, out: Array) -> None:
    # In place, the loop must name one array: LLVM does not vectorize over two that overlap.
    if x.ctypes.data == out.ctypes.data:
        for i in range(x.size):
            out[i] = _round_trip(out[i], _at(scales, i), first, grid, limit)
    else:
        for i in range(x.size):
            out[i] = _round_trip(x[i], _at(scales, i), first, grid, limit)


@_compiled(parallel=True)
def _cast_in_threads(x: Array, scales: Any, first: Any, grid: Any, limit: Any, out: Array) -> None:
    for i in numba.prange(x.size):
        out[i] = _round_trip(x[i], _at(scales, i), first, grid, limit)


@_compiled()
def _block_amax(bits: Array, height: int, width: int, out: Array) -> None:
    """Raise each entry of `out` to the amax of its block of a matrix.

    Both hold fp32 values as int32, since LLVM vectorizes an integer maximum. Without its sign, a
    float sorts as its bits do, with NaN on top.
    """
    rows, columns = bits.shape
    for i in range(rows):
        row, peaks = bits[i], out[i // height]
        if width == 1:
            for j in range(columns):
                peaks[j] = max(peaks[j], np.int32(row[j] & 0x7FFFFFFF))
            continue
        for block in range(peaks.size):
            peak, start = peaks[block], block * width
            for j in range(min(width, columns - start)):
                peak = max(peak, np.int32(row[np.uint64(start + j)] & 0x7FFFFFFF))
            peaks[block] = peak


@_compiled()
def _cast_blocks(x: Array, scales: Array, height: int, width: int, grid: Any, out: Array) -> None:
    rows, columns = x.shape
    for i in range(rows):
        row, factors, written = x[i], scales[i // height], out[i]
        if width == 1:
            for j in range(columns):
                written[j] = _round(row[j] * factors[j], grid) / factors[j]
            continue
        for block in range(factors.size):
            q, start = factors[block], block * width
            for j in range(min(width, columns - start)):
                at = np.uint64(start + j)  # unsigned, so that no check for wrapping is compiled
                written[at] = _round(row[at] * q, grid) / q


@_compiled(fastmath={"reassoc"})
def damage(x: Array, y: Array, scale: Any, largest: float, binades: Array) -> tuple[float, ...]:
    """What casting fp32 `x` to `y` did: (non-zero, saturated, flushed, Σ error², Σ x²).

    The scaled magnitudes of the non-zero values are also counted into `binades`.
    """
    nonzero = saturated = flushed = 0
    error = energy = 0.0
    over = np.float32(largest * (1 + 2.0**-22))  # amax × (max / amax) can land a bit above max
    for i in range(x.size):
        nonzero += x[i] != 0
        saturated += abs(x[i] * _at(scale, i)) > over
        flushed += (x[i] != 0) & (y[i] == 0)
        error += (np.float64(y[i]) - np.float64(x[i])) ** 2
        energy += np.float64(x[i]) ** 2
    for i in range(x.size):
        binades[(np.float32(x[i] * _at(scale, i)).view(np.uint32) >> 23) & 0xFF] += 1
    binades[0] -= x.size - nonzero
    return float(nonzero), float(saturated), float(flushed), error, energy
