"""`compare`: are these values right, and if not, where and by how much?"""

import math
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from explore.measure.formats import Format, to_numpy
from explore.measure.nesting import branches, is_array, leaves
from explore.measure.runtimes import evidence_of
from explore.results import Case, Evidence, Metric, Result, Verdict
from explore.words import clauses

_FIRST = 5
_CHUNK = 1 << 16  # values widened at a time, which bounds the memory used
# An FP8 cast of a value that was first rounded to bf16 takes the other neighbour for one value in
# 32, all within a sixteenth of a step of a tie. A cast that truncates does so for every second one.
_NEAR_A_TIE = 1 / 8  # of a step
_CLUSTER = 24  # so many steps, within three times as many values, are no rounding
_RARE = 0.04  # of the values that are not zero
_Given = tuple[float | None, float | None]  # rtol and atol


@dataclass(frozen=True)
class Mismatch:
    path: str  # within a nested output, such as "[1]['dq']"
    index: tuple[int, ...]
    actual: Any
    expected: Any

    def __str__(self) -> str:
        place = self.path + (str(list(self.index)) if self.index else "")
        shown = [f"{self.actual!r}", f"{self.expected!r}"]
        if isinstance(self.actual, float) and isinstance(self.expected, float):
            short = [f"{self.actual:.7g}", f"{self.expected:.7g}"]
            shown = short if short[0] != short[1] else shown
        return f"{place or 'the value'} is {shown[0]}, expected {shown[1]}"


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. It is true, and so is `ok`, if the values match.

    Attributes:
        total: How many values were compared.
        mismatches: How many of them are outside the tolerance.
        max_abs: The largest absolute error.
        max_ulp: The largest error in units in the last place of the coarser dtype.
        first: Up to five mismatches, each with its `path`, `index`, `actual` and `expected`.
        problems: The faults that fail at any tolerance, such as a wrong shape.
        evidence: Where `actual` lived, "cpu" or "accelerator"; None if it held no tensor.
    """

    total: int = 0
    mismatches: int = 0
    max_abs: float = 0.0
    max_ulp: float = 0.0
    first: tuple[Mismatch, ...] = ()
    problems: tuple[str, ...] = ()
    evidence: Evidence | None = None
    _error_norm: float = 0.0
    _expected_norm: float = 0.0
    _missing: int = 0  # values that are NaN or None on both sides, or masked in `expected`

    @property
    def ok(self) -> bool:
        return not self.mismatches and not self.problems

    @property
    def _proves_nothing(self) -> bool:
        return self.ok and self.total == self._missing

    @property
    def rel_l2(self) -> float:
        """|actual - expected| / |expected|; against all zeros, the absolute L2 error."""
        return self._error_norm / (self._expected_norm or 1.0)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self._proves_nothing:
            why = "every value is NaN, None or masked" if self.total else "there are no values"
            return f"the agreement proves nothing: {why}"
        if self.ok:
            closely = f"to within {self.max_abs:.2g}" if self.max_abs else "exactly"
            caveat = f", counting {self._missing:,} NaN, None or masked" if self._missing else ""
            match = "the value matches" if self.total == 1 else f"all {self.total:,} values match"
            return f"{match} {closely}{caveat}"
        faults = list(self.problems[:2])
        if self.first:
            if self.total > 1:
                faults.append(f"{self.mismatches:,} of {self.total:,} values differ")
            faults.append(str(self.first[0]))
        return "; ".join(faults)


def compare(
    actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None
) -> Comparison:
    """Compare tensors, arrays, DataFrames or numbers, alone or in lists, dicts and dataclasses.

    A value matches if |actual - expected| <= atol + rtol * |expected|. These fail at any tolerance:
    another shape, structure or labels; an unexpected NaN, infinity or mask; and all zeros where
    something else is expected. The result is true if everything matches.

    Args:
        actual: What the code under test gave.
        expected: What it should have given. Values that are masked here are not compared.
        rtol: The relative tolerance. By default it comes from the coarser dtype, and integers must
            be equal. By default an FP8 value must be the nearest one. Its neighbour passes only
            where that is rare, and the wider of the two values, if there is one, is near a tie.
        atol: The absolute tolerance. By default it comes from the coarser dtype, and shrinks with
            the data if all of that is below 1.
    """
    require_tolerances(rtol, atol)
    if actual is None and expected is None:
        raise TypeError(
            "Both values are None. If the functions write in place, pass what they wrote."
        )
    evidence = evidence_of(actual)
    return replace(compare_at("", actual, expected, rtol, atol), evidence=evidence)


def require_tolerances(rtol: float | None, atol: float | None) -> None:
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not tolerance >= 0:
            raise ValueError(f"{name} must be zero or more, not {tolerance!r}")


def compare_at(
    path: str, actual: Any, expected: Any, rtol: float | None, atol: float | None
) -> Comparison:
    """`compare`, with `path` in front of each place that it names."""
    return merge(list(_walk(actual, expected, path, (rtol, atol))))


def merge(parts: Sequence[Comparison]) -> Comparison:
    return Comparison(
        total=sum(part.total for part in parts),
        mismatches=sum(part.mismatches for part in parts),
        max_abs=max((part.max_abs for part in parts), default=0.0),
        max_ulp=max((part.max_ulp for part in parts), default=0.0),
        first=tuple(mismatch for part in parts for mismatch in part.first)[:_FIRST],
        problems=tuple(dict.fromkeys(problem for part in parts for problem in part.problems)),
        _error_norm=math.hypot(*(part._error_norm for part in parts)),
        _expected_norm=math.hypot(*(part._expected_norm for part in parts)),
        _missing=sum(part._missing for part in parts),
    )


def verdict_of(comparison: Comparison) -> Verdict:
    """Agreement in which no real value took part is no pass."""
    return "measured" if comparison._proves_nothing else "pass" if comparison.ok else "wrong"


def judge(
    case: Case, comparison: Comparison, note: str = "", artifacts: Mapping[str, str] | None = None
) -> Result:
    """The Result that a comparison comes to. `note` is added to its detail."""
    detail = clauses(comparison, note)
    return case.result(verdict_of(comparison), detail, error_metrics(comparison), None, artifacts)


def error_metrics(comparison: Comparison) -> dict[str, Metric]:
    names = ("mismatches", "max_abs", "max_ulp", "rel_l2")
    return {name: Metric(getattr(comparison, name), better="lower") for name in names}


def _walk(actual: Any, expected: Any, path: str, given: _Given) -> Iterator[Comparison]:
    ours, theirs = branches(actual), branches(expected)
    if _is_labelled(actual) and _is_labelled(expected):
        yield from _walk_labelled(actual, expected, path, given)
    elif _is_numeric(actual) and _is_numeric(expected):
        yield _compare_arrays(actual, expected, path, given)
    elif ours is not None and theirs is not None:
        for suffix, part in theirs.items():
            if suffix in ours:
                yield from _walk(ours[suffix], part, path + suffix, given)
            else:
                yield _incomparable(f"{path}{suffix} is missing")
        yield from (_incomparable(f"{path}{s} is not expected") for s in ours if s not in theirs)
    elif ours is not None or theirs is not None or is_array(actual) or is_array(expected):
        kinds = f"{type(actual).__name__}, expected {type(expected).__name__}"
        yield _incomparable(f"{path or 'the value'} is {kinds}")
    elif actual == expected:
        yield Comparison(total=1, _missing=int(expected is None))
    else:
        yield Comparison(total=1, mismatches=1, first=(Mismatch(path, (), actual, expected),))


def _is_labelled(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _walk_labelled(actual: Any, expected: Any, path: str, given: _Given) -> Iterator[Comparison]:
    """Two DataFrames or Series. Each column keeps its own dtype, and so its own tolerance."""
    if actual.ndim != expected.ndim or actual.shape != expected.shape:
        yield _wrong_shape(path, actual.shape, expected.shape)
    elif not actual.index.equals(expected.index):
        yield _incomparable(
            f"{path or 'the result'} has other row labels, or another order of rows"
        )
    elif expected.ndim == 1:
        # pandas would turn nullable integers into floats, so its own dtypes go value by value.
        ours, theirs = (
            each.to_numpy()
            if isinstance(each.dtype, np.dtype) and each.dtype.kind in "biufc"
            else each.astype(object).where(each.notna(), None).tolist()
            for each in (actual, expected)
        )
        yield from _walk(ours, theirs, path, given)
    elif not actual.columns.equals(expected.columns):
        labels = f"{list(actual.columns)}, expected {list(expected.columns)}"
        yield _incomparable(f"{path or 'the result'} has the columns {labels}")
    else:
        for (label, column), (_, wanted) in zip(actual.items(), expected.items(), strict=True):
            yield from _walk_labelled(column, wanted, f"{path}[{label!r}]", given)


def _is_numeric(value: Any) -> bool:
    """An array, or a rectangular list of plain numbers."""
    if not isinstance(value, list | tuple):
        return is_array(value)
    kinds = {type(leaf) for _, leaf in leaves(value)}
    # A tuple of mixed scalars is several outputs, each with the tolerance of its own type.
    mixed = len(kinds) > 1 and (isinstance(value, tuple) or kinds != {int, float})
    if mixed or not all(issubclass(kind, numbers.Number) for kind in kinds):
        return False
    try:
        array = np.asarray(value)
    except ValueError:
        return False
    # NumPy turns integers into floats if no integer dtype holds the whole list, and so rounds them.
    has_large = any(isinstance(leaf, int) and abs(leaf) > 2**53 for _, leaf in leaves(value))
    return array.dtype != object and not (has_large and array.dtype.kind == "f")


def _wrong_shape(path: str, actual: tuple[int, ...], expected: tuple[int, ...]) -> Comparison:
    problem = f"{path or 'the result'} has shape {list(actual)}, expected {list(expected)}"
    return _incomparable(problem, math.prod(expected))


def _incomparable(problem: str, size: int = 1) -> Comparison:
    return Comparison(size, size, math.inf, math.inf, problems=(problem,), _error_norm=math.inf)


def _compare_arrays(actual: Any, expected: Any, path: str, given: _Given) -> Comparison:
    (ours, our_format), (theirs, their_format) = to_numpy(actual), to_numpy(expected)
    name, (rtol, atol) = path or "the result", given
    if ours.shape != theirs.shape:
        return _wrong_shape(path, ours.shape, theirs.shape)
    ignored = _mask(expected)
    if np.any(_mask(actual) & ~ignored):
        return _incomparable(f"{name} is masked where a value is expected", theirs.size)
    if np.any(ignored):
        ours, theirs = (np.where(ignored, np.zeros_like(x), x) for x in (ours, theirs))

    formats = [known for known in (our_format, their_format) if known]
    coarser = min(formats, key=lambda known: known.mantissa_bits, default=None)
    is_complex = "c" in (ours.dtype.kind, theirs.dtype.kind)
    wide = np.dtype(np.complex128 if is_complex else np.float64)
    a, e = ours.reshape(-1), theirs.reshape(-1)
    chunks = [slice(start, start + _CHUNK) for start in range(0, e.size, _CHUNK)]

    all_zeros = not a.any() and bool(e.any())
    steps = None
    if rtol is None and coarser and coarser.is_fp8 and not all_zeros:
        steps = 1.0 if our_format == their_format else 0.5 + _NEAR_A_TIE
        rtol, atol = 0.0, atol or 0.0
    if rtol is None:
        rtol = coarser.rtol if coarser else 0.0
    if atol is None and coarser:
        peak = max((_finite_peak(e[chunk].astype(wide)) for chunk in chunks), default=0.0)
        atol = max(coarser.atol * min(peak or 1.0, 1.0), coarser.smallest)
    rule = _Rule(coarser, wide, *((0.0, 0.0) if all_zeros else (rtol, atol or 0.0)), steps)

    parts = [Comparison(problems=(f"{name} is all zeros",))] if all_zeros and e.size > 1 else []
    parts.append(Comparison(_missing=int(np.sum(ignored))))
    if steps and chunks:
        nearest = replace(rule, steps=0.5)
        off = np.concatenate([nearest.judge(a[c], e[c], name)[1] + c.start for c in chunks])
        usual = _RARE * np.count_nonzero(e)
        is_clustered = np.any(off[_CLUSTER:] - off[:-_CLUSTER] < 3 * _CLUSTER)  # as in one tile
        if is_clustered or len(off) > usual + 3 * math.sqrt(usual):  # more than chance allows
            rule = nearest
    for chunk in chunks:
        part, bad = rule.judge(a[chunk], e[chunk], name)
        first = tuple(
            Mismatch(path, tuple(map(int, np.unravel_index(i, theirs.shape))), a.item(i), e.item(i))
            for i in bad[:_FIRST] + chunk.start
        )
        parts.append(replace(part, first=first))
    return merge(parts)


def _mask(value: Any) -> Any:
    return np.ma.getmaskarray(value) if isinstance(value, np.ma.MaskedArray) else np.False_


@dataclass(frozen=True)
class _Rule:
    """The tolerances for one pair of arrays, and the wide dtype in which they are applied."""

    format: Format | None
    wide: np.dtype[Any]
    rtol: float
    atol: float
    steps: float | None  # an error of up to this many of the format's numbers is allowed too

    @np.errstate(over="ignore", invalid="ignore")
    def judge(
        self, actual: NDArray[Any], expected: NDArray[Any], name: str
    ) -> tuple[Comparison, NDArray[np.intp]]:
        """One flat chunk's comparison, and the offsets of its mismatches."""
        a, e = actual.astype(self.wide), expected.astype(self.wide)
        expected_norm = _norm(e[np.isfinite(e)])
        both_nan = _both_nan(a, e)
        same = (a == e) | both_nan if self.format else actual == expected
        differ = np.flatnonzero(~same)
        a, e = a[differ], e[differ]
        finite = np.isfinite(a) & np.isfinite(e)
        if self.format:
            error = np.where(finite, np.abs(a - e), np.inf)
            ulps = self.format.ulps(a.real, e.real)
            if self.wide.kind == "c":
                ulps = np.maximum(ulps, self.format.ulps(a.imag, e.imag))
            ulps = np.where(finite, ulps, np.inf)
        else:  # as Python integers, since fp64 cannot tell large neighbours apart
            gap = actual[differ].astype(object) - expected[differ].astype(object)
            ulps = error = np.abs(gap).astype(np.float64)
        allowed = self.atol + np.nan_to_num(self.rtol * np.abs(e))
        bad = differ[~finite | ((error > allowed) & (ulps > (self.steps or -1.0)))]
        unexpected = {"NaN": np.isnan(a).any(), "inf": np.isinf(a).any()}
        comparison = Comparison(
            total=actual.size,
            mismatches=bad.size,
            max_abs=float(error.max(initial=0.0)),
            max_ulp=float(ulps.max(initial=0.0)),
            problems=tuple(f"{name} has an unexpected {k}" for k, has in unexpected.items() if has),
            _error_norm=_norm(error),
            _expected_norm=expected_norm,
            _missing=int(np.count_nonzero(both_nan)),
        )
        return comparison, bad


def _both_nan(a: NDArray[Any], e: NDArray[Any]) -> NDArray[np.bool_]:
    """Two complex NaNs agree only if each part is NaN in both, or equal."""
    both: NDArray[np.bool_] = np.isnan(a) & np.isnan(e)
    if a.dtype.kind == "c":
        for ours, theirs in ((a.real, e.real), (a.imag, e.imag)):
            both &= (ours == theirs) | _both_nan(ours, theirs)
    return both


def _finite_peak(values: NDArray[Any]) -> float:
    return float(np.abs(values).max(initial=0.0, where=np.isfinite(values)))


def _norm(values: NDArray[Any]) -> float:
    """The L2 norm, scaled so that the squares neither overflow nor vanish."""
    magnitudes = np.abs(values)
    peak = float(magnitudes.max(initial=0.0))
    if peak in (0.0, math.inf):
        return peak
    return peak * math.sqrt(np.square(magnitudes / peak).sum())
