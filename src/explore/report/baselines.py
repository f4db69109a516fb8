"""Which earlier run each notebook is compared with."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from explore.batch import store
from explore.batch.plan import parse_duration
from explore.batch.store import Execution, Run
from explore.report.history import Digest, History, digest_of, setting_of

_SLACK = 0.05  # last Monday's run may have started a little later in the day than today's

Since = timedelta | Digest | None


def parse_since(text: str | None, out: Path) -> Since:
    """A duration with its unit, such as 7d, or a run."""
    if text is None:
        return None
    if re.fullmatch(r"[\d.]+ *[A-Za-z]+", text.strip()):
        return timedelta(seconds=parse_duration(text, "--since"))
    return digest_of(store.load(store.find(out, text)))


@dataclass(frozen=True)
class Past:
    """The runs before one run, oldest first."""

    related: list[Digest]  # its own series; or, for a one-off, everything
    candidates: list[Digest]  # those of them that are old enough to be a baseline
    one_off: bool
    note: str = ""

    def having(self, execution: Execution, among: Sequence[Digest] | None = None) -> list[Digest]:
        """Those with this notebook. Outside a plan, it must be the same file as well."""
        return [
            run
            for run in (self.related if among is None else among)
            if (trace := run.notebooks.get(execution.name))
            and (not self.one_off or trace.source == execution.source)
        ]

    def like(self, execution: Execution) -> list[Digest]:
        setting = setting_of(execution)
        return [r for r in self.having(execution) if r.notebooks[execution.name].setting == setting]

    def baseline(self, execution: Execution) -> Digest | None:
        """The newest like run in which it finished; failing that, the nearest thing to one.

        A complete run is preferred, since nobody may have read what an incomplete one found.
        """
        named, setting = self.having(execution, self.candidates), setting_of(execution)
        if (
            execution.status == "skipped"
            and named
            and named[-1].notebooks[execution.name].status == "skipped"
        ):
            return named[-1]  # so that it is newly skipped only once

        def merit(run: Digest) -> tuple[bool, ...]:
            trace = run.notebooks[execution.name]
            is_no_trial = trace.toolchain in ("", execution.toolchain)  # of some other release
            return trace.setting == setting, trace.status == "finished", is_no_trial, run.complete

        return max(reversed(named), key=merit, default=None)


def past_of(run: Run, history: History, since: Since) -> Past:
    related = [past for past in history.runs if (past.started, past.id) < (run.started, run.id)]
    if not run.series.one_off:
        related = [past for past in related if past.series == run.series.name and not past.one_off]
    one_off = run.series.one_off
    if isinstance(since, Digest):
        return Past(related, [since], one_off=False)  # whoever named it means it
    if since is None or not related:
        return Past(related, related, one_off)
    cutoff = run.started - since * (1 - _SLACK)
    if old_enough := [past for past in related if past.started <= cutoff]:
        return Past(related, old_enough, one_off)
    note = "No run is as old as --since asks, so the oldest is used."
    return Past(related, related[:1], one_off, note)
