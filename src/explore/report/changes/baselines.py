"""Which earlier runs each notebook is compared with."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from explore import validate
from explore.report.changes.history import Digest, History, Unreadable, digest_of, is_same_path
from explore.runs import store
from explore.runs.store import Execution, Run

_SLACK = 0.05  # last Monday's run may have started a little later in the day than today's

Since = timedelta | Digest | None


def parse_since(text: str | None, out: Path) -> Since:
    """A duration with its unit, such as 7d, or a run."""
    if text is None:
        return None
    if re.fullmatch(r"[\d.]+ *[A-Za-z]+", text.strip()):
        return timedelta(seconds=validate.duration(text, "--since"))
    return digest_of(store.load(store.find(out, text)))


@dataclass(frozen=True)
class Past:
    """The runs before the run `now`, oldest first."""

    now: Digest
    related: list[Digest]  # the runs of its plan; or, for a one-off, all runs
    candidates: list[Digest]  # those of them that --since allows as a baseline
    unreadable: Sequence[Unreadable] = ()  # earlier runs that might have been the baseline
    period_start: datetime | None = None  # a plan's runs after this belong to the same period
    by_name_alone: bool = True  # within a plan, an entry's name says which notebook it is
    note: str = ""

    def having(self, execution: Execution, among: Sequence[Digest] | None = None) -> list[Digest]:
        """Those with this notebook. Outside a plan, it must be the same file as well."""
        source = self.now.notebooks[execution.name].source
        return [
            run
            for run in (self.related if among is None else among)
            if (trace := run.notebooks.get(execution.name))
            and (self.by_name_alone or is_same_path(trace.source, source))
        ]

    def like(self, execution: Execution) -> list[Digest]:
        """Those with this notebook at the same parameters and on the same kind of device."""
        return [run for run in self.having(execution) if self.is_like(run, execution)]

    def is_like(self, run: Digest, execution: Execution) -> bool:
        ours, theirs = (each.notebooks[execution.name].setting for each in (self.now, run))
        return ours.matches(theirs)

    def of_earlier_periods(self, runs: Sequence[Digest]) -> list[Digest]:
        """Those of `runs` from before this period, or the oldest if all are from this one."""
        start = self.period_start
        return [run for run in runs if not start or run.moment <= start] or [*runs[:1]]

    def baselines(self, execution: Execution) -> list[Digest]:
        """The run of the previous period, and then the latest run if that is another.

        With the latest alone, running a plan twice would hide what the first run had found.
        """
        named = self.having(execution, self.candidates)
        if not (latest := self._best(named, execution)):
            return []
        usable = [
            run
            for run in named
            if run is latest
            or (run.notebooks[execution.name].status == "finished" and self.is_like(run, execution))
            or run.notebooks[execution.name].status == execution.status == "skipped"
        ]
        previous = self._best(self.of_earlier_periods(usable), execution) or latest
        return [latest] if previous is latest else [previous, latest]

    def _best(self, runs: Sequence[Digest], execution: Execution) -> Digest | None:
        """The newest like run in which the notebook finished; failing that, the nearest to one.

        A complete run is preferred, since nobody may have read what an incomplete one found.
        """
        if runs and execution.status == runs[-1].notebooks[execution.name].status == "skipped":
            return runs[-1]  # so that it is newly skipped only once

        def merit(run: Digest) -> tuple[bool, ...]:
            trace = run.notebooks[execution.name]
            is_no_trial = trace.toolchain in ("", execution.toolchain)  # of some other release
            finished = trace.status == "finished"
            return self.is_like(run, execution), finished, is_no_trial, run.complete

        return max(reversed(runs), key=merit, default=None)


def past_of(run: Run, history: History, since: Since) -> Past:
    now = history.digest(run)
    place = (now.moment, now.started, now.id)
    related = [past for past in history.runs if (past.moment, past.started, past.id) < place]
    if not now.one_off:
        related = [past for past in related if not past.one_off and past.series == now.series]
    if isinstance(since, Digest):
        return Past(now, related, [since])  # whoever named it means it
    candidates, note, period_start = related, "", None
    if since:
        candidates = [past for past in related if past.moment <= now.moment - since * (1 - _SLACK)]
        if related and not candidates:
            candidates, note = (
                related[:1],
                "No run is as old as --since asks, so the oldest is used.",
            )
    elif not now.one_off:
        period_start = now.moment - timedelta(seconds=run.series.every_seconds) * (1 - _SLACK)
    unreadable = [lost for lost in history.unreadable if lost.id < now.id]
    return Past(now, related, candidates, unreadable, period_start, not now.one_off, note)
