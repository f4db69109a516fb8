"""FP8 attention: choose each tensor's scale, run the kernel, and report what the casts did."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from html import escape
from typing import Any

import numpy as np
import torch

from explore.errors import InputError, one_of
from explore.figures import Picture
from explore.results import Case, Evidence, Metric, Result
from explore.results.tables import Table
from explore.topics.fp8 import arguments
from explore.topics.fp8.arguments import Tensors, described, head_axis, on_cpu, require_positive
from explore.topics.fp8.casts import BINADES, TensorReport, damage, flat, flat_scales, round_trip
from explore.topics.fp8.figures import ranges
from explore.topics.fp8.formats import FORMATS, REAL_CASTS, SEPARATE, TENSORS, Recipe, recipe_of
from explore.topics.fp8.kernel import flash
from explore.topics.fp8.scaling import (
    Delayed,
    Scaling,
    amax_of,
    block_scales,
    hadamard,
    scales_from,
    scaling_of,
)

BACKEND = "fp8-attention"
_NOISE = 1e-12  # of a sum's terms: what fp64 leaves of a gradient that cancels exactly
_VIA_FP16 = ("S", "dP")
_WITHOUT_DROPOUT = {"S": "D", "dS": "dD"}


@dataclass(frozen=True, eq=False, repr=False)
class Attention:
    """fp32 outputs, their `errors` against the fp64 `exact` ones, and a report on each tensor."""

    out: torch.Tensor
    dq: torch.Tensor | None
    dk: torch.Tensor | None
    dv: torch.Tensor | None
    errors: dict[str, float]
    tensors: dict[str, TensorReport]
    exact: dict[str, torch.Tensor]
    scales: dict[str, float]  # by tensor; empty with blocks, which have no single scale
    evidence: Evidence = "simulated"

    @property
    def forward_scales(self) -> dict[str, float]:
        """The four arguments that the harness gives its forward kernel."""
        return self._arguments(descales="QKV S", scales="S O")

    @property
    def backward_scales(self) -> dict[str, float]:
        """The eight that it gives its backward kernel."""
        return {} if self.dq is None else self._arguments("QKV S O dO dP", "S dP dQKV")

    def _arguments(self, descales: str, scales: str) -> dict[str, float]:
        if not self.scales or set(SEPARATE) & set(self.scales):
            return {}
        inverses = {f"d_scale_{name.lower()}": 1 / self.scales[name] for name in descales.split()}
        return inverses | {f"q_scale_{name.lower()}": self.scales[name] for name in scales.split()}

    def to_result(self, check: str = "fp8/attention", **case: Any) -> Result:
        """The errors as a `measured`, `simulated` Result, for `sweep` and `record`.

        Args:
            check: The name of the Result's check.
            **case: Labels that tell this Result from the others of that check.
        """
        figures = {"error": sum(self.errors.values()) / len(self.errors), **self.errors}
        metrics = {name: Metric(value, better="lower") for name, value in figures.items()}
        ran = Case(check, case, BACKEND, self.evidence)
        return ran.result("measured", "; ".join(self._remarks()), metrics)

    def show(self) -> Picture:
        """A histogram of each cast tensor's scaled magnitudes, against the formats' ranges."""
        return ranges(self.tensors)

    def _remarks(self) -> list[str]:
        zero = [name for name, x in self.exact.items() if not x.any()]
        remarks = [f"absolute error for {', '.join(zero)}: the exact value is zero"] if zero else []
        return remarks + [
            f"{name} has an amax of {report.amax:g}, so its scale is {report.scale:g}"
            for name, report in self.tensors.items()
            if report.flagged
        ]

    def _summary(self) -> str:
        errors = ", ".join(f"{name} {error:.3g}" for name, error in self.errors.items())
        return "; ".join([f"Simulated. Relative L2 error against fp64: {errors}", *self._remarks()])

    def _table(self) -> Table:
        rows = []
        for name, r in self.tensors.items():
            cast = "yes" if r.cast else "no"
            shares = [f"{100 * x:.{3 if x > 1e-3 else 1}g}%" for x in (r.saturated, r.flushed)]
            figures = [f"{r.amax:.3g}", f"{r.scale:.6g}", *shares, f"{r.error:.3g}"]
            rows.append([name, r.format or "fp32", cast, *figures])
        header = ["tensor", "format", "cast", "amax", "scale", "saturated", "flushed", "error"]
        return Table(header, rows)

    def __repr__(self) -> str:
        return f"{self._summary()}.\n{self._table()}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self._summary())}.</p>{self._table().html()}"


@dataclass(frozen=True)
class Exact:
    outputs: dict[str, torch.Tensor]
    amax: dict[str, float]

    def errors(self, outputs: Mapping[str, torch.Tensor]) -> dict[str, float]:
        """Relative L2 errors; against a tensor of zeros, the absolute L2 error."""
        return {
            name: float(torch.dist(outputs[name].double(), right) / (right.norm() or 1.0))
            for name, right in self.outputs.items()
        }


class _Peaks(flash.Hooks):
    def __init__(self) -> None:
        self.seen: dict[str, list[float]] = defaultdict(list)

    def watch(self, name: str, x: torch.Tensor) -> None:
        self.seen[name].append(amax_of(x))

    def softmax_sums(self, row_sum: torch.Tensor) -> None:
        self.watch("S", 1 / row_sum)


def solve(inputs: Tensors) -> Exact:
    peaks = _Peaks()
    outputs = flash.run(inputs, peaks, torch.float64)
    names = ["Q", "K", "V", "P", "expP", "S", "O"]
    names += [] if inputs.grad_out is None else ["dO", "dS", "dP", "dQKV"]
    amax = {name: float(np.max(peaks.seen[name], initial=0.0)) for name in names}
    amax["QKV"] = float(np.max([amax[name] for name in "QKV"]))
    amax["D"] = amax["S"]  # there is no dropout
    if inputs.grad_out is not None:
        amax["dD"] = amax["dS"]
        noise = _NOISE * inputs.logit_scale * amax["dS"]
        if amax["dP"] < noise:
            amax["dP"] = 0.0
        for name, factor in (("dQ", inputs.k), ("dK", inputs.q)):
            if amax_of(outputs[name]) < noise * amax_of(*inputs.unpadded(factor)):
                outputs[name].zero_()
    return Exact(outputs, amax)


@on_cpu()
def attention(
    q: Any,
    k: Any = None,
    v: Any = None,
    grad_out: Any = None,
    *,
    recipe: str | Recipe | None = "default",
    scaling: str | Scaling | Delayed = "trunc",
    causal: bool | None = None,
    seqlens: Any = None,
    softmax_scale: float | None = None,
    scales: Mapping[str, float] | None = None,
    layout: str | None = None,
) -> Attention:
    """Simulate the FP8 attention kernel, and measure its errors against fp64.

    Args:
        q: The queries, `[batch, heads, seq, head_dim]`; or a `Tensors`, in place of all four.
        k: The keys, which may have fewer heads than q, or be a longer cache.
        v: The values, in the shape of k.
        grad_out: The gradient of the output. With it, the backward pass runs too.
        recipe: A name in RECIPES, or a dict that gives each tensor a format or None. To cast only
            a KV cache, set "QKV" to None and add "K" and "V". None turns every cast off.
        scaling: How scales are chosen: a name in SCALINGS, a `Scaling` or a `Delayed`.
        causal: Whether a query sees only the keys up to its own position. Off, unless a `Tensors`
            says otherwise.
        seqlens: How many keys each sequence has. The padding past them is never read.
        softmax_scale: The factor on Q Kᵀ, by default 1/sqrt(head_dim).
        scales: Fixed scales for the tensors that it names, such as {"dP": 1024}.
        layout: "bshd" if the tensors are `[batch, seq, heads, head_dim]`, as the outputs then are.
    """
    options = {"causal": causal, "seqlens": seqlens, "softmax_scale": softmax_scale}
    inputs = arguments.gather(q, k, v, grad_out, layout=layout, **options)
    formats, fixed = recipe_of(recipe), _checked({} if scales is None else scales)
    if idle := [name for name in SEPARATE if name in fixed and name not in formats]:
        raise InputError(f"scales names {idle[0]}, but the recipe does not cast it separately.")
    chosen = scaling if isinstance(scaling, Delayed) else scaling_of(scaling)
    exact = solve(inputs)
    caster = MeasuringCaster(inputs, exact, formats, chosen, fixed)
    outputs = caster.run()
    device, axis = q.device if isinstance(q, torch.Tensor) else "cpu", head_axis(layout)
    moved = {name: x.to(device).movedim(1, axis) for name, x in outputs.items()}
    gradients = moved.get("dQ"), moved.get("dK"), moved.get("dV")
    right = {name: x.movedim(1, axis) for name, x in exact.outputs.items()}
    used = {} if caster.block else caster.scales
    return Attention(moved["O"], *gradients, exact.errors(outputs), caster.reports(), right, used)


def _checked(scales: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(scales, Mapping):
        raise InputError(f"scales must be a dict, as in {{'dP': 1024}}; found {described(scales)}.")
    fixed = {}
    for name, scale in scales.items():
        one_of("tensor in scales:", name, TENSORS + SEPARATE)
        wide = require_positive(f"The scale of {name}", scale)
        narrow = torch.tensor(wide, dtype=torch.float32)
        fixed[name] = require_positive(f"The scale of {name}, in fp32,", narrow)
    return fixed


class Caster(flash.Hooks):
    """One run of the kernel under a recipe.

    A kernel takes its per-tensor scales as arguments, so they come from the exact run's amaxes,
    as in the harness. A block's scale is taken from the block as it is cast. `nudge` multiplies
    every scale that comes from an amax, which moves the points that values are rounded to and
    nothing else: values saturate where they did. Fixed scales stay: expP's keeps each row's
    largest value, 1, exact.
    """

    def __init__(
        self,
        inputs: Tensors,
        exact: Exact,
        formats: Mapping[str, str | None],
        scaling: Scaling | Delayed,
        fixed: Mapping[str, float] | None = None,
        nudge: float = 1.0,
    ) -> None:
        self.formats, self.amax, self.nudge = formats, dict(exact.amax), nudge
        self.scaling = scaling.steady if isinstance(scaling, Delayed) else scaling
        self.block = self.scaling.block
        # expP is at most 1, so it needs no amax. Its scale is 256, or 128 in E4M3FNUZ.
        exp_scale = min(256.0, 2.0 ** FORMATS[formats["expP"] or "e4m3"].max_exponent)
        self.fixed = {"expP": exp_scale, **(fixed or {})}
        self.rotation = hadamard(inputs.q.shape[-1]) if self.scaling.hadamard else None
        self.inputs = inputs if self.rotation is None else self._rotated(inputs, exact)
        self.scales: dict[str, float] = {}
        self.flagged: set[str] = set()
        for name, amax in self.amax.items():
            if name not in formats:
                continue
            if (fmt := formats[name]) is None or name in self.fixed:
                self.scales[name] = self.fixed.get(name, 1.0) if fmt else 1.0
                continue
            scale, usable = scales_from(amax, FORMATS[fmt], self.scaling)
            delayed = scaling.step(amax, fmt, name) if isinstance(scaling, Delayed) else None
            self.scales[name] = delayed or float(scale)
            if not usable or not amax:
                self.flagged.add(name)

    def _rotated(self, inputs: Tensors, exact: Exact) -> Tensors:
        turned = replace(inputs, q=self._turn(inputs.q), k=self._turn(inputs.k))
        for name, x in (("Q", turned.q), ("K", turned.k)):
            self.amax[name] = amax_of(*turned.unpadded(x))
        self.amax["QKV"] = float(np.max([self.amax[name] for name in SEPARATE]))
        if "dQKV" in self.amax:
            dq, dk, dv = (exact.outputs[name] for name in ("dQ", "dK", "dV"))
            self.amax["dQKV"] = amax_of(self._turn(dq), self._turn(dk), dv)
        return turned

    def _turn(self, x: torch.Tensor, back: bool = False) -> torch.Tensor:
        if self.rotation is None:
            return x
        rotation = self.rotation.double()
        return (x.double() @ (rotation.T if back else rotation)).float()

    def run(self) -> dict[str, torch.Tensor]:
        outputs = flash.run(self.inputs, self)
        return {n: self._turn(x, back=True) if n in ("dQ", "dK") else x for n, x in outputs.items()}

    def cast(self, name: str, x: torch.Tensor, along: int = -1) -> torch.Tensor:
        name = name if name in self.formats else "QKV"  # Q, K or V, unless it is cast separately
        if (fmt := self.formats[name]) is None:
            return x
        x = x.contiguous()
        scale: float | torch.Tensor = self.scales[name]
        if self.block and name not in self.fixed:
            block = self.block if along == -1 else (self.block[1], self.block[0])
            scale = block_scales(x, FORMATS[fmt], self.scaling, block)
        if self.nudge != 1 and name not in self.fixed:
            x = x.clamp(-FORMATS[fmt].max / scale, FORMATS[fmt].max / scale)  # type: ignore[arg-type]
            scale = scale * self.nudge
        rounded = round_trip(x, FORMATS[fmt], scale, via_fp16=name in _VIA_FP16)
        self.note(name, x, rounded, scale)
        return rounded

    def cast_both_ways(self, name: str, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rounded = self.cast(name, x)
        symmetric = not self.block or self.block[0] == self.block[1]
        return rounded, rounded if symmetric else self.cast(name, x, along=-2)

    def note(self, name: str, x: torch.Tensor, rounded: torch.Tensor, scale: Any) -> None:
        """Called after each cast."""


class MeasuringCaster(Caster):
    """Also counts what each cast does, and what casting the other four tensors would do."""

    def run(self) -> dict[str, torch.Tensor]:
        self._sums = {name: np.zeros(5) for name in self.formats}
        self._binades = {name: np.zeros(BINADES, np.int64) for name in self.formats}
        return super().run()

    def cast(self, name: str, x: torch.Tensor, along: int = -1) -> torch.Tensor:
        if twin := _WITHOUT_DROPOUT.get(name):
            super().cast(twin, x, along)
        return super().cast(name, x, along)

    def watch(self, name: str, x: torch.Tensor) -> None:
        self.cast(name, x)

    def note(self, name: str, x: torch.Tensor, rounded: torch.Tensor, scale: Any) -> None:
        largest = FORMATS[str(self.formats[name])].max
        values = flat(x), flat(rounded), flat_scales(scale, x)
        self._sums[name] += damage(*values, largest, self._binades[name])

    def reports(self) -> dict[str, TensorReport]:
        forward_only = self.inputs.grad_out is None
        names = ("QKV", "P", "expP", "O") if forward_only else TENSORS
        separate = [name for name in SEPARATE if name in self.formats]
        return {name: self._report(name) for name in (*separate, *names)}

    def _report(self, name: str) -> TensorReport:
        nonzero, saturated, flushed, error, energy = self._sums[name].tolist()
        return TensorReport(
            format=self.formats[name],
            cast=name in SEPARATE + REAL_CASTS and self.formats[name] is not None,
            amax=self.amax[name],
            scale=self.scales[name],
            saturated=saturated / (nonzero or 1),
            flushed=flushed / (nonzero or 1),
            error=math.sqrt(error / (energy or 1)),
            flagged=name in self.flagged,
            histogram={i - 127: n for i, n in enumerate(self._binades[name].tolist()) if n},
        )
