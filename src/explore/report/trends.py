"""A notebook's recent runs as small inline pictures."""

from collections.abc import Sequence
from datetime import timedelta

from markupsafe import Markup

from explore.report.history import Digest, case_id, is_timed
from explore.report.summary import Card
from explore.report.wording import day
from explore.results import Result
from explore.results.verdicts import VERDICT_LOOKS

RUNS_SHOWN = 26
_STEP, _HEIGHT = 14, 44


def verdict_bars(card: Card, now: Digest, period: timedelta) -> Markup:
    """A bar for each run, stacked by verdict. A missed period leaves an empty place."""
    runs = [*card.trend, now][-RUNS_SHOWN:]
    if len(runs) < 2:
        return Markup()
    traces = [run.notebooks[card.execution.name] for run in runs]
    tallest = max(1, *(sum(trace.counts.values()) for trace in traces))
    shapes, x = [], 0
    for index, (run, trace) in enumerate(zip(runs, traces, strict=True)):
        missed = round((run.started - runs[max(0, index - 1)].started) / period) - 1
        x += _STEP * min(3, max(0, missed))
        counts = ", ".join(f"{n} {verdict}" for verdict, n in trace.counts.items())
        shapes.append(
            Markup("<g><title>{}: {}</title>").format(day(run.started), counts or trace.status)
        )
        top = float(_HEIGHT)
        for verdict, count in trace.counts.items():
            height = max(2.0, (_HEIGHT - 8) * count / tallest)  # a single finding stays visible
            top -= height
            bar = Markup('<rect x="{}" y="{:.1f}" width="{}" height="{:.1f}" fill="{}"/>')
            shapes.append(bar.format(x, top, _STEP - 3, height, VERDICT_LOOKS[verdict].fill))
        if trace.status != "finished":
            sign = "–" if trace.status == "skipped" else "×"
            shapes.append(Markup('<text x="{}" y="10" font-size="13">{}</text>').format(x, sign))
        shapes.append(Markup("</g>"))
        x += _STEP
    about = f"Verdicts of {len(runs)} runs, {day(runs[0].started)} to {day(runs[-1].started)}"
    return _picture(about, x, _HEIGHT, shapes) + Markup(' <span class="note">{}</span>').format(
        about
    )


def speed_lines(card: Card, now: Digest) -> list[tuple[Result, Markup, float, float]]:
    """For each case timed before on this hardware: a line, and its lowest and highest ratio."""
    name = card.execution.name
    traces = [run.notebooks[name] for run in [*card.trend, now]]
    traces = [trace for trace in traces if trace.hardware == traces[-1].hardware][-RUNS_SHOWN:]
    lines = []
    for result in filter(is_timed, card.execution.results):
        key = case_id(result)
        ratios = [t.ratios[key] for t in traces if 0 < t.ratios.get(key, 0) < float("inf")]
        if len(ratios) > 1 and set(ratios) != {1}:
            points = " ".join(
                f"{2 + 5 * i},{22 - 20 * r / max(ratios):.1f}" for i, r in enumerate(ratios)
            )
            line = Markup('<polyline points="{}" fill="none" stroke="#0072b2" stroke-width="2"/>')
            drawn = _picture("The ratio in each run", 5 * len(ratios), 24, [line.format(points)])
            lines.append((result, drawn, min(ratios), max(ratios)))
    return lines


def _picture(label: str, width: int, height: int, shapes: Sequence[Markup]) -> Markup:
    frame = Markup('<svg role="img" aria-label="{0}" width="{1}" viewBox="0 0 {1} {2}">{3}</svg>')
    return frame.format(label, width, height, Markup().join(shapes))
