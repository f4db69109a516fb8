"""Runs that are made up, and stored for real."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from explore import Metric, Result, Results
from explore.report import site
from explore.report.changes import history
from explore.report.changes.history import parse_since
from explore.report.changes.summary import Summary
from explore.runs.store import Execution, Failure, Known, Run, Series

MONDAY = datetime(2026, 1, 5, 6, tzinfo=UTC)


def case(verdict="pass", n=1, check="demo/a", evidence="cpu", cause=None, **metrics):
    return Result(check, {"n": n}, "python", evidence, verdict, metrics, cause=cause)


def timed(ratio, width=0.02, first="base", differ=0):
    def lane(name, value, margin):
        metrics = {
            "time": Metric(value * len(first), "s", "lower"),
            "ratio": Metric(value, "x", "lower", (value * (1 - margin), value * (1 + margin))),
            "outputs_differ": Metric(differ if margin else 0, better="lower"),
        }
        return Result("demo/race", {"contestant": name}, "python", "cpu", "measured", metrics)

    return lane(first, 1, 0), lane("ours", ratio, width)


def notebook(*results, name="nb", status="finished", **fields):
    made = Execution(
        *(
            name,
            "Does it hold?",
            "",
            name,
            "hash",
            None,
            f"explore run {name}",
            {"seq": 1},
            0,
            "cpu",
            1,
        ),
        host={"name": "here", "system": "Linux", "cores": 2, "devices": {"cpu": "a CPU"}},
        requires=["kit"],
        versions={"kit": "1.0"},
        status=status,
        failure=None if status == "finished" else Failure("It stopped."),
        results=Results(results),
        cells=[0] * len(results),
    )
    return replace(made, **fields)


def known(**fields):
    mark = Known([], "demo/*", None, {}, "Reported.", "https://example.org/1", "2026-12-31")
    return replace(mark, **fields)


class Folder:
    def __init__(self, root):
        self.root, self.out, self.days = root, root / "reports", -7

    def add(self, *notebooks, after=7, marks=(), one_off=False, series="weekly", **fields):
        self.days += after
        started = MONDAY + timedelta(days=self.days)
        folder = self.out / "runs" / f"{started:%Y-%m-%dT%H%M}"
        folder.mkdir(parents=True)
        self.last = Run(
            folder, started, None, Series(series, one_off=one_off), [*marks], [*notebooks], **fields
        )
        self.last.save()
        return self.summary()

    def publish(self, *notebooks, **options):
        """Add a run and write its pages. Returns the front page's Markdown."""
        self.add(*notebooks, **options)
        site.publish(self.last, self.out)
        return (self.out / "summary.md").read_text()

    def summary(self, since=None):
        return Summary(self.last, history.History(self.out), parse_since(since, self.out))
