"""How a case differs between like executions, at once or by drift. See docs/summary.md."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from explore.report.changes.history import Digest, Past, Samples, is_timed
from explore.report.wording import day
from explore.results import FINDINGS, Metric, Result
from explore.results.cases import case_id, case_key, identity
from explore.results.verdicts import UNTRIED
from explore.runs.store import Execution, Run

# In the order that they are shown.
Kind = Literal[
    "newly wrong",
    "accuracy worse",
    "metric worse",
    "slower",
    "missing",
    "newly skipped",
    "fixed",
    "faster",
    "new",
]
REGRESSIONS: tuple[Kind, ...] = ("newly wrong", "accuracy worse", "metric worse", "slower")
LOSSES: tuple[Kind, ...] = ("missing", "newly skipped")

SPEED_EFFECT = 1.15
EARLY_SPEED_EFFECT = 1.2  # until three runs show how far a ratio wanders
CONFIRMING_SHARE = 2 / 3
WANDER_FACTOR = 3
WANDER_RUNS = 26
METRIC_EFFECT = 1.1
PASSING_METRIC_EFFECT = 1.5  # an error that is still within its tolerance has to move further
ROUNDING_ULPS = 4
DRIFT_PERIODS = 12
_ERROR_NAME = re.compile(
    r"(?<![a-z])err(ors?)?(?![a-z])|rel_l2|max_abs|max_ulp|rmse|mismatches", re.IGNORECASE
)
_SPEED_UNIT = re.compile(r"[nµum]?s|.*/s|.*flops|x", re.IGNORECASE)


@dataclass(frozen=True)
class Change:
    kind: Kind
    result: Result  # as it is now; for "missing", as it was
    how: str
    metric: str = ""  # the one that changed, if it was not the verdict
    cured: str | None = None  # the cause that a fixed case had
    gone_from: Run | None = None  # the earlier run that holds the result, if this one does not


@dataclass(frozen=True)
class Rule:
    """A metric of a case counts as worse if it moves the wrong way by the factor `effect`."""

    metric: str
    better: str
    effect: float
    kind: Kind

    def is_worse(self, old: float, new: float, share: float = 1) -> bool:
        """Whether it has moved by this `share` of the effect."""
        if math.isnan(old) or math.isnan(new):
            return not math.isnan(old)
        loss = new - old if self.better == "lower" else old - new
        return loss == math.inf or loss > (self.effect**share - 1) * min(abs(old), abs(new))


def changes_since(baseline: Digest, new: Execution, past: Past) -> Iterator[Change]:
    earlier = past.load(baseline.folder)
    old = earlier.named(new.name)
    before = {identity(result): result for result in old.results}
    timed_alike = old.hardware == new.hardware
    least_effect = _least_effects(new, past.like(new.name, baseline))
    old_pace, new_pace = _pacesetters(old.results), _pacesetters(new.results)
    for result in new.results:
        was = before.pop(identity(result), None)
        if was is None:
            # Nothing shows that it was ever right, if the earlier notebook stopped short of it.
            is_regression = result.verdict in FINDINGS and old.status == "finished"
            yield Change("newly wrong" if is_regression else "new", result, result.verdict)
        elif was.verdict != result.verdict:
            kind = _kind_of_move(was, result, new.status == "finished")
            if kind:
                cured = was.cause if kind == "fixed" else None
                yield Change(kind, result, f"{was.verdict} → {result.verdict}", cured=cured)
        elif result.verdict in FINDINGS and was.cause != result.cause:
            causes = " → ".join(each.cause or "no cause" for each in (was, result))
            yield Change("newly wrong", result, f"still {result.verdict}, but {causes}")
        elif was.evidence != result.evidence:
            how = f"its evidence went from {was.evidence} to {result.evidence}"
            yield Change("missing" if was.evidence == "accelerator" else "new", result, how)
        else:
            yield from _worse_metrics(was, result)
            same_race = timed_alike and old_pace.get(_race(was)) == new_pace.get(_race(result))
            if same_race and is_timed(was) and is_timed(result):
                yield from _speed(was.metrics["ratio"], result, least_effect(result))
    gone: Kind = "newly skipped" if new.status == "skipped" else "missing"
    for was in before.values():
        if was.verdict not in UNTRIED:
            yield Change(gone, was, f"was {was.verdict}", gone_from=earlier)


def _kind_of_move(was: Result, now: Result, finished: bool) -> Kind | None:
    if now.verdict in FINDINGS:
        return "newly wrong"
    if now.verdict in UNTRIED:
        return None if was.verdict in UNTRIED else "newly skipped"
    if was.verdict in UNTRIED:
        return "new"
    if now.verdict == "measured" and was.verdict in ("pass", "wrong", "hazard"):
        return "newly skipped"  # it is no longer held to its expectation
    if was.verdict not in FINDINGS:
        return "new"
    if was.evidence not in ("none", now.evidence):
        return "new"  # right on the CPU says nothing of what was wrong on the accelerator
    return "fixed" if finished else None


def _worse_metrics(was: Result, now: Result) -> Iterator[Change]:
    """The first metric that got worse, if any."""
    for rule in rules_for(now):
        old, new = was.metrics.get(rule.metric), now.metrics[rule.metric]
        if old and old.unit == new.unit and rule.is_worse(old.value, new.value):
            yield Change(rule.kind, now, f"{rule.metric} {old} → {new}", rule.metric)
            return


def rules_for(result: Result) -> Iterator[Rule]:
    """A rule for each metric of `result` that is judged, apart from its speed."""
    effect = PASSING_METRIC_EFFECT if result.verdict == "pass" else METRIC_EFFECT
    ulps = result.metrics.get("max_ulp")
    only_rounding = result.verdict == "pass" and ulps is not None and ulps.value <= ROUNDING_ULPS
    for name, metric in result.metrics.items():
        is_error = bool(_ERROR_NAME.search(name))
        better = metric.better or ("lower" if is_error else None)
        # A value that happens to lie near zero can be any number of ULPs off.
        is_noise = name == "max_ulp" and "rel_l2" in result.metrics
        is_noise |= is_error and only_rounding
        if better and not (is_noise or _SPEED_UNIT.fullmatch(metric.unit)):
            yield Rule(name, better, effect, "accuracy worse" if is_error else "metric worse")


def is_judged(result: Result) -> bool:
    """Whether it was held to an expectation, or has a figure that is held to the last run's."""
    if result.verdict != "measured":
        return result.verdict not in UNTRIED
    if is_timed(result) or "outputs_differ" in result.metrics:
        return is_timed(result) and result.metrics["ratio"].value != 1  # the first one's always is
    # A comparison of nothing but NaN leaves errors of zero.
    return any(0 < abs(result.metrics[rule.metric].value) < math.inf for rule in rules_for(result))


def _least_effects(new: Execution, earlier: Sequence[Digest]) -> Callable[[Result], float]:
    """The factor by which a case's ratio has to move, given its values in the `earlier` runs.

    A race's interval cannot show what differs between runs. On a shared machine, a neighbour
    slows arithmetic and memory traffic by different amounts, for longer than a race lasts.
    """
    hardware, traces = new.hardware, (run.notebooks[new.name] for run in earlier)
    timed = [trace.ratios for trace in traces if trace.hardware == hardware][-WANDER_RUNS:]

    def least_effect(result: Result) -> float:
        key = case_id(result)
        past = [ratios[key] for ratios in timed if 0 < ratios.get(key, 0) < math.inf]
        steps = sorted(abs(math.log(b / a)) for a, b in itertools.pairwise(past))
        if len(steps) < 2:
            return EARLY_SPEED_EFFECT
        usual = steps[3 * len(steps) // 4 - 1]  # never the largest, which may be a real change
        return max(SPEED_EFFECT, math.exp(WANDER_FACTOR * usual))

    return least_effect


def _speed(old: Metric, now: Result, effect: float) -> Iterator[Change]:
    new = now.metrics["ratio"]
    if not (old.value > 0 and new.value > 0):
        return
    how = f"{old.value:.3g} → {new.value:.3g} times its baseline ({new.value / old.value - 1:+.0%})"
    if other := now.metrics.get("other_ratio"):  # of the process that saw the larger change
        if (other.value > old.value) != (new.value > old.value):
            return
        how, effect = f"{how}, confirmed in a fresh process", effect**CONFIRMING_SHARE
    if _clearly_above(new, old, effect):
        yield Change("slower", now, how, "ratio")
    elif _clearly_above(old, new, effect):
        yield Change("faster", now, how, "ratio")


def _clearly_above(upper: Metric, lower: Metric, effect: float) -> bool:
    floor = upper.interval[0] if upper.interval else upper.value
    ceiling = lower.interval[1] if lower.interval else lower.value
    return upper.value > effect * lower.value and floor > lower.value and upper.value > ceiling


def _race(result: Result) -> tuple[str, str]:
    return result.check, case_key({k: v for k, v in result.case.items() if k != "contestant"})


def _pacesetters(results: Sequence[Result]) -> dict[tuple[str, str], object]:
    """Each race's first contestant. Ratios to different ones cannot be compared."""
    timed = [result for result in reversed(results) if is_timed(result)]
    return {_race(result): result.case.get("contestant") for result in timed}


def drifts(baseline: Digest, execution: Execution, past: Past) -> Iterator[Change]:
    """For each case, the first metric that has drifted over the like runs up to `baseline`."""
    name, hardware = execution.name, execution.hardware
    start = past.now.moment - past.run.series.period * (DRIFT_PERIODS + 0.5)
    like = past.like(name, baseline)
    recent = [r for r in like if r.moment >= start and r.notebooks[name].status == "finished"]
    if len(recent) < 2:
        return
    earlier = [
        (r.started, samples, r.notebooks[name].hardware == hardware)
        for r, samples in past.history.sampled(recent, execution)
    ]
    least_effect = _least_effects(execution, like)
    for result in execution.results:
        rules = list(rules_for(result))
        if is_timed(result):
            rules.append(Rule("ratio", "lower", least_effect(result), "slower"))
        if change := next(filter(None, (_drift(result, rule, earlier) for rule in rules)), None):
            yield change


def _drift(
    result: Result, rule: Rule, earlier: list[tuple[datetime, Samples, bool]]
) -> Change | None:
    """Of each `earlier` run: when it was, its figures, and whether it had the same hardware."""
    metric, key = result.metrics[rule.metric], case_id(result)
    values = [metric.value]  # newest first
    dates: list[datetime] = []
    for started, samples, same_hardware in reversed(earlier):
        verdict, metrics = samples["cases"].get(key, (None, {}))
        value = metrics.get(rule.metric, math.nan)
        if verdict != result.verdict or math.isnan(value):
            break
        if not dates and not rule.is_worse(value, metric.value, share=0):
            break  # it has stopped getting worse
        if rule.is_worse(value, values[-1]):
            break  # that step was reported in its own week
        if rule.kind == "slower" and not same_hardware:
            break
        values.append(value)
        dates.append(started)
    if len(dates) < 2:
        return None
    now, baseline, anchor = values[0], values[1], values[-1]
    if rule.kind == "slower":  # timings are noisy: the baseline must already be halfway there
        now = metric.interval[0] if metric.interval else now
        if not rule.is_worse(anchor, baseline, share=0.5):
            return None
    if not rule.is_worse(anchor, now):
        return None
    was, reached = Metric(anchor, metric.unit), replace(metric, interval=None)
    how = f"{rule.metric} drifted from {was} to {reached} since {day(dates[-1])}"
    return Change(rule.kind, result, how, rule.metric)
