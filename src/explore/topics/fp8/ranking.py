"""Which recipe loses least on these tensors, and which of its casts costs most."""

import copy
import functools
import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray

from explore.errors import InputError
from explore.figures import Picture
from explore.results import Case, Metric, Result, Results
from explore.results.tables import Table
from explore.running import interrupts
from explore.running.calls import finished
from explore.running.outcomes import NOT_FINISHED
from explore.topics.fp8 import figures
from explore.topics.fp8.arguments import Tensors, gather, labelled, on_cpu
from explore.topics.fp8.formats import FORMATS, REAL_CASTS, RECIPES, SEPARATE, recipe_of
from explore.topics.fp8.kernel.simulation import BACKEND, Caster, solve
from explore.topics.fp8.loaders import from_entries, load
from explore.topics.fp8.scaling import SCALINGS, Delayed, Scaling, scaling_of

Errors = NDArray[np.float64]  # [shifts, outputs]
_FORWARD_CASTS = ("QKV", "expP", "O")
_SHOWN = 5
_SHIFTS = tuple(2 ** (-n / 8) for n in range(8))  # of the scales, across one doubling
_STRETCHES = 16
_STUDENT_T = {8: 2.365, 16: 2.131}  # by the number of samples


@dataclass(frozen=True, repr=False)
class Ranking:
    """`ranked` has every recipe under every scaling, best first by its `error` metric.

    Each error is the mean over eight shifts of the scales, which move the points that values round
    to; `unshifted` is what `attention` measures. `luck` is the standard deviation of the best one's
    error over the shifts, and is NaN after an interrupt. `left_out` has the best one again with
    each cast turned off in turn, costliest first.
    """

    ranked: Results
    left_out: Results
    luck: float

    @property
    def best(self) -> Result:
        return self.ranked[0]

    @property
    def ties(self) -> Results:
        """The others whose difference from the best, shift by shift, may be zero."""
        return ties_among(self.ranked, "error_over_best")

    @property
    def costs(self) -> dict[str, float]:
        """How much the error falls without each cast. Errors that cancel can make it negative."""
        return {str(r.case["without"]): _error(self.best) - _error(r) for r in self.left_out}

    @property
    def costliest(self) -> str | None:
        """None where no cast costs anything."""
        return next((name for name, cost in self.costs.items() if cost > 0), None)

    @property
    def summary(self) -> str:
        case, error = self.best.case, _error(self.best)
        if math.isnan(self.luck):
            done = len(self.ranked.where(verdict="measured"))
            return (
                f"Interrupted: {done} of {len(self.ranked)} were measured, and none is recommended."
            )
        what = "mean error" if "dQ" in self.best.metrics else "error of O (no dO was given)"
        ties = f", tied with {len(self.ties)} more" if self.ties else ""
        blame = (
            f"Casting {self.costliest} costs most: {self.costs[self.costliest] / error:.0%} of it."
            if self.costliest
            else "No single cast adds to it."
        )
        return (
            f"On {case['tensors']}, {case['recipe']} with {case['scaling']} scaling loses least of "
            f"{len(self.ranked)}{ties}. Its simulated {what} is {error:.3g}. {blame}"
        )

    def show(self) -> Picture:
        """The errors as a heat map, with the best scaling and recipe first."""
        return figures.errors(self.ranked.where(verdict="measured"))

    def __repr__(self) -> str:
        whole = table_of(self.ranked, "recipe", "scaling")
        return f"{self.summary}\n\n{whole}\n\n{table_of(self.left_out, 'without')}"

    def _repr_html_(self) -> str:
        top, whole = (table_of(self.ranked[:n], "recipe", "scaling").html() for n in (_SHOWN, None))
        left_out = table_of(self.left_out, "without").html()
        return (
            f"<p>{escape(self.summary)}</p>{top}"
            f"<details><summary>All {len(self.ranked)}, best first</summary>{whole}</details>"
            f"<details><summary>The best, without each cast</summary>{left_out}</details>"
        )


@on_cpu()
@interrupts.scope()
def rank(
    q: Any,
    k: Any = None,
    v: Any = None,
    grad_out: Any = None,
    *,
    causal: bool | None = None,
    seqlens: Any = None,
    softmax_scale: float | None = None,
    recipes: Any = None,
    scalings: Any = None,
    layout: str | None = None,
    name: str | None = None,
) -> Ranking:
    """Rank recipes and scalings by the mean relative L2 error of O, dQ, dK and dV.

    This judges one layer's attention. To judge a whole model, use `rank_model`.

    Args:
        q: The queries, `[batch, heads, seq, head_dim]`. In place of all four tensors it may be a
            `Tensors`, a dict or tuple of tensors, or a file that `load` reads.
        k: The keys, which may have fewer heads than q, or be a longer cache.
        v: The values, in the shape of k.
        grad_out: The gradient of the output. With it, the backward pass runs too.
        causal: Whether a query sees only the keys up to its own position. Off, unless a `Tensors`
            says otherwise.
        seqlens: How many keys each sequence has. The padding past them is never read.
        softmax_scale: The factor on Q Kᵀ, by default 1/sqrt(head_dim).
        recipes: A name, a list of names, or a dict of labels to your own. By default all RECIPES.
        scalings: The same for scalings. By default all SCALINGS.
        layout: "bshd" if the tensors are `[batch, seq, heads, head_dim]`.
        name: What the results call these tensors.
    """
    if isinstance(q, str | os.PathLike):
        q, layout = load(q, layout=layout), None
    elif isinstance(q, Mapping) or (isinstance(q, tuple | list) and k is None):
        q, layout = from_entries(q, Tensors.name, layout=layout), None
    options = {"causal": causal, "seqlens": seqlens, "softmax_scale": softmax_scale, "name": name}
    inputs = gather(q, k, v, grad_out, layout=layout, **options)
    if isinstance(recipes, Mapping) and (
        "QKV" in recipes or any(str(value).lower() in FORMATS for value in recipes.values())
    ):
        recipes = {"yours": recipes}  # one recipe, not a dict of them
    formats = {label: recipe_of(r) for label, r in labelled("recipes", recipes, RECIPES).items()}
    rules = {label: _settled(s) for label, s in labelled("scalings", scalings, SCALINGS).items()}
    inputs.require_judgeable()
    casts = SEPARATE + (_FORWARD_CASTS if inputs.grad_out is None else REAL_CASTS)
    exact = solve(inputs)

    @functools.cache  # recipes may differ only in tensors that are not cast
    def errors(scaling: str, *chosen: str | None) -> Errors:
        """Each shift has a copy of the rule, or a Delayed would take a step."""
        own = {name: fmt for name, fmt in zip(casts, chosen, strict=True) if fmt}
        recipe, by_shift = recipe_of(None) | own, []
        for shift in _SHIFTS:
            caster = Caster(inputs, exact, recipe, copy.deepcopy(rules[scaling]), nudge=shift)
            by_shift.append(list(exact.errors(caster.run()).values()))
        return np.array(by_shift)

    def errors_of(case: Mapping[str, Any]) -> Errors:
        recipe, left_out = formats[case["recipe"]], case.get("without")
        return errors(case["scaling"], *(None if c == left_out else recipe.get(c) for c in casts))

    def measure(check: str, cases: Sequence[dict[str, Any]]) -> Results:
        done = finished(check, [functools.partial(errors_of, case) for case in cases])
        return _ordered([Case(check, c, BACKEND, "simulated") for c in cases], done, exact.outputs)

    pairs = itertools.product(formats, rules)
    cases = [{"tensors": inputs.name, "recipe": r, "scaling": s} for r, s in pairs]
    ranked = measure("fp8/rank", cases)
    if math.isnan(_error(ranked[0])) and not interrupts.requested():
        raise InputError("Attention on these tensors overflows fp32 under every recipe.")
    best = ranked[0].case
    winner = formats[str(best["recipe"])]
    left_out = measure("fp8/leave_one_out", [best | {"without": c} for c in casts if winner.get(c)])
    luck = math.nan if interrupts.requested() else float(errors_of(best).mean(1).std(ddof=1))
    return Ranking(ranked, left_out, luck)


def _ordered(cases: Sequence[Case], done: Sequence[Errors], outputs: Iterable[str]) -> Results:
    """Lowest error first. `done` is for the cases that finished."""
    order, results = np.argsort([errors.mean() for errors in done], kind="stable"), []
    for i in order:
        by_shift = done[i].mean(1)
        means = dict(zip(outputs, done[i].mean(0), strict=True)) | {"unshifted": by_shift[0]}
        metrics = {"error": mean_of(by_shift, least=0, unit="")}
        metrics |= {name: Metric(mean, better="lower") for name, mean in means.items()}
        if i != order[0]:
            gap = mean_of(by_shift - done[order[0]].mean(1), unit="")
            metrics["error_over_best"] = replace(gap, better=None)
        results.append(cases[i].result("measured", metrics=metrics))
    return Results([*results, *(case.skipped(NOT_FINISHED) for case in cases[len(done) :])])


def _error(result: Result) -> float:
    return result.metrics["error"].value if result.metrics else math.nan


def _settled(scaling: str | Scaling | Delayed) -> Scaling | Delayed:
    if isinstance(scaling, Delayed):
        return scaling if scaling.amaxes else scaling.steady
    return scaling_of(scaling)


def mean_of(samples: NDArray[np.float64], least: float = -math.inf, unit: str = "nats") -> Metric:
    """Neighbouring samples may be alike, so the interval is from the means of 16 stretches."""
    means = [part.mean() for part in np.array_split(samples, min(len(samples), _STRETCHES))]
    reach = _STUDENT_T[len(means)] * np.std(means, ddof=1) / math.sqrt(len(means))
    mean = float(samples.mean())
    return Metric(mean, unit, "lower", (max(mean - reach, least), mean + reach))


def includes_zero(metric: Metric | None) -> bool:
    return bool(metric and metric.interval and metric.interval[0] <= 0 <= metric.interval[1])


def ties_among(ranked: Iterable[Result], gap: str) -> Results:
    """Those whose metric `gap`, a paired difference from the best, may be zero."""
    return Results(result for result in ranked if includes_zero(result.metrics.get(gap)))


def table_of(ranked: Results, *keys: str) -> Table:
    """These keys of each case, the metrics that the best one has, and any details."""
    names = list(ranked[0].metrics) if ranked else []
    rows = [
        [*(str(r.case[key]) for key in keys), *(str(r.metrics.get(n, "")) for n in names), r.detail]
        for r in ranked
    ]
    return Table([*keys, *names, "detail" if any(r.detail for r in ranked) else ""], rows)
