"""Figures that get worse in steps too small to be reported. docs/summary.md gives the rule."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from explore.report.changes import Change, Rule, is_worse, rules_for, speed_rule
from explore.report.history import Samples
from explore.report.wording import day
from explore.results import Metric, Result
from explore.results.cases import case_id

PERIODS = 12  # how far back it looks


def drifts(
    results: Sequence[Result],
    earlier: Sequence[tuple[datetime, Samples, bool]],
    past_ratios: Callable[[str], Sequence[float]],
) -> Iterator[Change]:
    """For each of `results`, the first metric that has drifted.

    `earlier` has the like executions up to the baseline, oldest first: when each ran, its figures,
    and whether it had the same hardware. `past_ratios` gives the timings of a `case_id`.
    """
    for result in results:
        key = case_id(result)
        for rule in [*rules_for(result), *speed_rule(result, past_ratios(key))]:
            if change := _drift(result, key, rule, earlier):
                yield change
                break


def _drift(
    result: Result, key: str, rule: Rule, earlier: Sequence[tuple[datetime, Samples, bool]]
) -> Change | None:
    metric = result.metrics[rule.metric]
    values = [metric.value]  # newest first
    dates: list[datetime] = []
    for started, samples, same_hardware in reversed(earlier):
        verdict, metrics = samples.cases.get(key, (None, {}))
        value = metrics.get(rule.metric, math.nan)
        if verdict != result.verdict or math.isnan(value):
            break
        if not dates and not is_worse(value, metric.value, rule.better, 1):
            break  # it has stopped getting worse
        if is_worse(value, values[-1], rule.better, rule.effect):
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
        if not is_worse(anchor, baseline, rule.better, math.sqrt(rule.effect)):
            return None
    if not is_worse(anchor, now, rule.better, rule.effect):
        return None
    was, reached = Metric(anchor, metric.unit), replace(metric, interval=None)
    how = f"{rule.metric} drifted from {was} to {reached} since {day(dates[-1])}"
    return Change(rule.kind, result, how, rule.metric)
