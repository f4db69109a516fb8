"""`diagnose`: try a quantize function on hard inputs, and name the cause of what it gets wrong."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explore import host, validate
from explore.cuda.captures import Anywhere, with_launches
from explore.errors import InputError, one_line
from explore.measure import runtimes
from explore.measure.jobs import Job, run_jobs
from explore.measure.reproducers.scripts import calling_again
from explore.measure.sweeps import function_name
from explore.results import Case, Result, Results
from explore.topics.fp8.arguments import described, on_cpu
from explore.topics.fp8.formats import FormatName, format_name, format_of
from explore.topics.fp8.quantizer import faults, probes
from explore.topics.fp8.quantizer.probes import Fault, Layout, Quantizer, Shape, UnreadableError
from explore.topics.fp8.scaling import RULES, Scaling, scales_from, scaling_of
from explore.words import dtype_name

_FIRST, _RULE = "ordinary values", "scale rule"
_FAULTS_OF_AN_EDGE = ("unknown", "scale too small", "scale too large")
_DTYPES = ("float32", "bfloat16", "float16")
_MOST_VALUES = 1 << 24
_MARGINS = range(15)
_REFUSALS = (AssertionError, ValueError, TypeError, RuntimeError)


def diagnose(
    quantizer: Callable[[Tensor], Any],
    fmt: FormatName = "e4m3",
    *,
    scaling: str | Scaling | None = None,
    dtypes: Any = _DTYPES,
    shape: Shape = (256, 512),
    device: str = "auto",
    name: str | None = None,
    seed: int = 0,
) -> Results:
    """Check a function that quantizes a matrix to FP8, and name its fault if it has one.

    It infers which values share a scale, then tries ordinary, zero, tiny and huge blocks, negative
    outliers, midpoints, and other shapes. There is a Result for each dtype and probe. The `cause`
    of a wrong one names the fault or is "unknown", and its detail gives the first wrong block.
    With no GPU, a function that launches Triton kernels runs in `cuda.capture`. Its results are
    `simulated`, and a race or an overrun in it is a `hazard`.

    Args:
        quantizer: Takes a contiguous 2-D tensor x, and returns `(codes, scales)` with x about
            `codes * scales`. The codes are FP8, their bytes, or their values as wider floats. There
            is one scale for each block, as in a checkpoint, or one for each value.
        fmt: "e4m3", "e5m2", "e4m3fnuz" or "e5m2fnuz", or the torch dtype of one of them.
        scaling: The blocks and the rule that its scales must follow: a name in SCALINGS, or a
            `Scaling`. By default any valid rule passes.
        dtypes: The dtypes of x: one or several of float32, bfloat16 and float16.
        shape: The shape of x in most probes. Make it at least two blocks each way.
        device: Where x lives: "cuda", "cpu", or "auto" for a GPU if there is one.
        name: What the results call the quantizer. By default, the function's name.
        seed: For the random values of x.
    """
    if not callable(quantizer):
        expected = "a function of x that returns (codes, scales)"
        raise InputError(f"quantizer must be {expected}; found {described(quantizer)}.")
    form, seed = format_of(fmt), validate.seed(seed)
    required = None if scaling is None else scaling_of(scaling)
    listed = dtypes if isinstance(dtypes, list | tuple) else [dtypes]
    names = validate.names("dtype", [dtype_name(dtype) for dtype in listed], _DTYPES)
    shape, device = _checked_shape(shape), host.pick_device(str(device), among=("cuda", "cpu"))
    check = f"fp8/{name or function_name(quantizer)}"
    evidence = runtimes.settle(runtimes.evidence_of(torch.empty(0, device=device)))

    def examine(case: Case, dtype: torch.dtype) -> Iterator[Result]:
        subject = Quantizer(Anywhere(quantizer), form, dtype, device, torch.empty(0).device)
        with on_cpu():
            yield from _Examination(subject, case.ran_on(evidence), shape, seed, required).results()

    cases = {getattr(torch, n): Case(check, {"dtype": n}, f"torch:{device}") for n in names}
    jobs = [Job(case, functools.partial(examine, case, dtype)) for dtype, case in cases.items()]
    options = {"scaling": scaling, "shape": shape, "device": device, "seed": seed}
    results, given = _excusing_refused_dtypes(run_jobs(check, jobs)), [quantizer, format_name(fmt)]
    return calling_again(results, diagnose, given, lambda r: options | {"dtypes": r.case["dtype"]})


def _checked_shape(shape: Any) -> Shape:
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise InputError(f"shape is (rows, columns), as in (256, 512); found {shape!r}.")
    rows, columns = (validate.whole_number("Each side of shape", side, 2) for side in shape)
    validate.whole_number("The number of values in shape", rows * columns, 64, _MOST_VALUES)
    return rows, columns


class _Examination:
    """The probes of one dtype, and then the rule that the scales followed in them."""

    def __init__(
        self, quantizer: Quantizer, case: Case, shape: Shape, seed: int, required: Scaling | None
    ) -> None:
        self.quantizer, self.case, self.shape, self.required = quantizer, case, shape, required
        self.random = torch.Generator().manual_seed(seed)
        self.seen: dict[str, list[Tensor]] = {}  # by probe, each block's amax and scale

    def results(self) -> Iterator[Result]:
        passed: list[str] = []
        for probe in [*probes.PROBES, _RULE]:
            case = self.case.having(probe=probe)
            if probe == _RULE and self.seen:
                yield self._rule(case, passed)
            elif probe != _FIRST and not passed:
                yield case.skipped(f"not run, since the probe {_FIRST!r} did not pass")
            else:
                result = with_launches(self._attempt, case, probe)
                self.case = self.case.ran_on(result.evidence)
                if result.verdict == "pass":
                    passed.append(probe)
                elif result.verdict == "unsupported":
                    self.seen.pop(probe, None)
                yield result

    def _attempt(self, case: Case, probe: str) -> Result:
        try:
            if probe == _FIRST:
                self.layout = probes.infer_layout(self.quantizer, self.shape)
                fmt, self.cap = faults.limits_of(self.quantizer, self.layout, self.shape)
                self.quantizer = replace(self.quantizer, fmt=fmt)
                self.inputs = probes.Inputs(self.quantizer, self.layout, self.shape, self.random)
            count = sum(self._judge(x, probe) for x in probes.PROBES[probe](self.inputs))
        except Fault as fault:
            if isinstance(fault, UnreadableError) and probe == _FIRST:
                return case.result("unsupported", str(fault))
            is_edge = probe in probes.OTHER_SHAPES and fault.cause in _FAULTS_OF_AN_EDGE
            return case.result("wrong", str(fault), cause="ragged edge" if is_edge else fault.cause)
        except Exception as error:
            if probe in probes.OTHER_SHAPES and _is_refusal(error):
                return case.result("unsupported", f"It refuses such a shape: {one_line(error)}")
            return replace(case.failed(error), cause="refused" if _is_refusal(error) else None)
        return case.result("pass", f"all {count:,} codes fit their scales, with {self.layout}")

    def _judge(self, x: Tensor, probe: str) -> int:
        """How many codes it gave for x, all of them right. Otherwise a Fault is raised."""
        quantizer, layout, output = self.quantizer, self.layout, self.quantizer(x)
        # What looked like one scale for a row may be one for a block wider than `shape`.
        is_open = output.scales.numel() != math.prod(layout.counts(x.shape))
        if probe in probes.LARGE_SHAPES and None in layout.block and is_open:
            layout = replace(probes.infer_layout(quantizer, x.shape), dynamic=layout.dynamic)
        if (scales := layout.scales_by_value(output)) is None:
            found = f"Its scales are {list(output.scales.shape)} for an x of {list(x.shape)}."
            counts = list(layout.counts(x.shape))
            raise Fault("unknown", f"{found} With {layout}, they must be {counts}.")
        # The harness truncates the exponent of a tensor's scale. For blocks, it is a lost ceil.
        may_truncate = layout.block == (None, None) or self.required is not None
        fmt, slack, exact_ties = quantizer.fmt, quantizer.slack, probe == "midpoints"
        seen = faults.Observation(
            output.x, output.codes, scales, fmt, layout, slack, exact_ties, may_truncate
        )
        pairs = torch.stack([seen.amax.flatten(), seen.block_scales.flatten()], 1)
        self.seen.setdefault(probe, []).append(pairs)
        wrong = seen.wrong_codes if seen.wrong_codes.any() else seen.wrong_scales(self.cap)
        if not wrong.any():
            return x.numel()
        if probe == _FIRST and seen.fits_in_another_order(output.scales):
            raise UnreadableError("Its scales are right, but in another order, as if swizzled.")
        raise faults.name_the_fault(quantizer, output, seen, wrong)

    def _rule(self, case: Case, passed: list[str]) -> Result:
        """Judged on the probes that passed. If none did, it is only described."""
        pairs = torch.cat([pairs for probe in passed or [_FIRST] for pairs in self.seen[probe]])
        judged = {(amax, scale) for amax, scale in pairs.tolist() if amax >= faults.NEGLIGIBLE}
        amax, scales = torch.tensor(sorted(judged), dtype=torch.float64).view(-1, 2).T
        fmt, found = self.quantizer.fmt, f"It has {self.layout}, {self._describe(amax, scales)}."
        if fmt != format_of(fmt.dtype):
            found += f" It saturates at {fmt.max:g}, as vLLM does on AMD."
        if failing := [probe for probe in self.seen if probe not in passed and passed]:
            found += f" That leaves out the probes that failed: {', '.join(failing)}."
        if (required := self.required) is None or not passed:
            return case.result("pass" if passed and self.layout.dynamic else "measured", found)
        wanted = Layout(required.block or (None, None), dynamic=True)
        if wanted.counts(self.shape) != self.layout.counts(self.shape):
            is_turned = wanted.block == self.layout.block[::-1]
            cause = "wrong block axis" if is_turned else "another block shape"
            return case.result("wrong", f"{found} scaling asks for {wanted}.", cause=cause)
        if departures := self._departures(amax, scales, required):
            at = departures[0]
            gets = f"An amax of {amax[at]:.6g} gets the scale {scales[at]:.6g}"
            asked = f"where scaling asks for {self._expected(amax, required)[at]:.6g}"
            return case.result("wrong", f"{found} {gets}, {asked}.", cause="another scale rule")
        return case.result("pass", found)

    def _describe(self, amax: Tensor, scales: Tensor) -> str:
        """The simplest rule that gives these scales, with a margin and a floor if it needs them."""
        if not self.layout.dynamic:
            return "which is static or delayed, so whether it suits your data was not judged"
        largest = self.quantizer.fmt.max
        if self.cap is not None:
            return f"and clips values above {self.cap * largest:.4g}, where its scale stops"
        rules = dict.fromkeys(["exact", "floor", "mx_floor", *RULES]) if len(amax) else {}
        for margin, has_floor, rule in itertools.product(_MARGINS, (False, True), rules):
            floor = float(scales.min()) * largest / 2**margin if has_floor else 0.0
            if not self._departures(amax, scales, Scaling(rule, margin=margin, amax_floor=floor)):
                words = [f"by the rule {rule!r}"]
                if margin:
                    words.append(f"with a margin of {margin}")
                if floor:
                    words.append(f"with a floor of {floor:.2g} on amax")
                if rule in ("trunc", "mx_floor") and not margin:
                    words.append("which can clip a block's largest values")
                return ", ".join(words)
        return "by a rule that is not among fp8.Scaling's"

    def _departures(self, amax: Tensor, scales: Tensor, scaling: Scaling) -> list[int]:
        # At a power of two, the last bit of a quotient or a logarithm decides between two scales.
        nudges = 1 - self.quantizer.slack, 1 + self.quantizer.slack
        low, high = (self._expected(amax * nudge, scaling) * nudge for nudge in nudges)
        return (~((low <= scales) & (scales <= high))).nonzero().flatten().tolist()

    def _expected(self, amax: Tensor, scaling: Scaling) -> Tensor:
        multipliers, _ = scales_from(amax.numpy(), self.quantizer.fmt, scaling)
        return 1 / torch.from_numpy(multipliers).double()


def _is_refusal(error: Exception) -> bool:
    """An assertion or a failed reshape. A fault on the GPU is a RuntimeError too, but is none."""
    return isinstance(error, _REFUSALS) and "CUDA" not in str(error)


def _excusing_refused_dtypes(results: Results) -> Iterator[Result]:
    """A kernel may be written for one dtype. If it takes none, that stays an error."""
    takes_one = any(result.verdict in ("pass", "wrong") for result in results)
    for result in results:
        if result.cause != "refused":
            yield result
        elif takes_one and result.case["probe"] == _FIRST:
            why = f"It refuses this dtype: {result.detail}"
            yield replace(result, verdict="unsupported", cause=None, detail=why, artifacts={})
        else:
            yield replace(result, cause=None)
