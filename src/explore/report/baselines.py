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
    note: str = ""

    def like(self, execution: Execution) -> list[Digest]:
        return _alike(self.related, execution)

    def baseline(self, execution: Execution) -> Digest | None:
        """The newest like run in which it finished; else the newest that had the notebook."""
        alike = _alike(self.candidates, execution)
        finished = [run for run in alike if run.notebooks[execution.name].status == "finished"]
        named = [run for run in self.candidates if execution.name in run.notebooks]
        return next(reversed(finished or alike or named), None)


def past_of(run: Run, history: History, since: Since) -> Past:
    related = [past for past in history.runs if (past.started, past.id) < (run.started, run.id)]
    if not run.series.one_off:
        related = [past for past in related if past.series == run.series.name and not past.one_off]
    if isinstance(since, Digest):
        return Past(related, [since])
    if since is None or not related:
        return Past(related, related)
    cutoff = run.started - since * (1 - _SLACK)
    if old_enough := [past for past in related if past.started <= cutoff]:
        return Past(related, old_enough)
    return Past(related, related[:1], "No run is as old as --since asks, so the oldest is used.")


def _alike(runs: Sequence[Digest], execution: Execution) -> list[Digest]:
    setting, name = setting_of(execution), execution.name
    return [run for run in runs if name in run.notebooks and run.notebooks[name].setting == setting]
