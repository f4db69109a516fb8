"""What the summary costs with ten years of weekly runs, beside one year."""

import tempfile
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import explore
from explore.report import site
from explore.runs import store

TARGET = 10
MARK = store.Known([], "*", None, {}, "Reported.", None, "2099-01-01")
SAMPLE = Path(__file__).resolve().parents[1] / "tests/report/samples/format_1/run"


def publisher(out: Path, weeks: int):
    """Stores `weeks` runs of five notebooks with 200 cases each, a tenth wrong and known."""
    sample = store.load(SAMPLE)
    results = explore.Results(
        replace(sample.results[0], case={"n": n}, verdict="pass" if n % 10 else "wrong")
        for n in range(200)
    )
    one = replace(
        sample.notebooks[0], status="finished", failure=None, results=results, cells=[0] * 200
    )
    for week in range(weeks):
        started = sample.started - timedelta(weeks=weeks - week)
        executions = [replace(one, name=f"notebook_{n}") for n in range(5)]
        folder = out / "runs" / f"{started:%Y-%m-%d}"
        run = store.Run(folder, started, None, store.Series("weekly"), [MARK], executions)
        folder.mkdir(parents=True)
        run.save()
        (folder / "index.html").touch()  # as if it had been published
    return lambda: site.publish(run, out)[1]


with tempfile.TemporaryDirectory() as scratch:
    contestants = {f"{n} runs": publisher(Path(scratch, str(n)), n) for n in (52, 520)}
    year, decade = explore.race(contestants, check="summary", rounds=8)
ratio = decade.metrics["ratio"]
print(f"The summary of 52 runs {year.metrics['time']}, of 520 {decade.metrics['time']}")
print(
    f"ratio {ratio}; the target is at most {TARGET}: {'met' if ratio.value <= TARGET else 'MISSED'}"
)
