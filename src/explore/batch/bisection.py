"""Finding the first release of a toolchain on which a check's verdicts change."""

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from packaging.version import InvalidVersion, Version

from explore.batch import runner
from explore.batch.plans import notebooks, plan
from explore.batch.plans.plan import Entry, Options, Plan
from explore.batch.toolchains import installers, spec
from explore.batch.toolchains.spec import Requested
from explore.errors import InputError, nearest
from explore.results import Result
from explore.results.cases import case_text, identity, is_case, is_check
from explore.runs.store import Execution, Run, Series
from explore.words import aligned, listed, plural

_MOST_DIFFERENCES = 10
Difference = tuple[Result, Result | None]  # on the good release, and now if it was recorded


class Search:
    """What is known so far. `releases` run from the good one to the bad one."""

    def __init__(self, package: str, releases: list[Version]) -> None:
        self.package, self.releases = package, releases
        self.tried = {releases[0]: "good"}  # to what became of each
        self.last_same, *self.undecided = releases  # those between it and `first_different`
        self.first_different: Version | None = None
        self._differences: list[Difference] = []

    def next_to_try(self) -> Version | None:
        """The release nearest the bad one until a difference is seen, and then the midpoint."""
        if not (left := [release for release in self.undecided if release not in self.tried]):
            return None
        return left[(len(left) - 1) // 2] if self.first_different else left[-1]

    def learn(self, release: Version, outcome: list[Difference] | str) -> None:
        """`outcome` is how the release differs, or why it cannot be judged."""
        place = self.undecided.index(release)
        if isinstance(outcome, str):
            self.tried[release] = f"passed over: {outcome}"
        elif outcome:
            self.tried[release] = f"differs in {plural(len(outcome), 'case')}"
            self.first_different, self._differences = release, outcome
            self.undecided = self.undecided[:place]
        else:
            self.tried[release] = "as the good one"
            self.last_same, self.undecided = release, self.undecided[place + 1 :]

    def __str__(self) -> str:
        rows = [(f"  {release}", self.tried.get(release, "not tried")) for release in self.releases]
        return f"{self.package}\n{aligned(rows)}\n{self._answer()}"

    def _answer(self) -> str:
        if self.next_to_try():
            return "The search was interrupted."
        first, untold = self.first_different, listed(map(str, self.undecided))
        if first is None:
            same = f"{self.package} {self.last_same} has the good one's verdicts"
            if untold:
                return f"No answer: {same}, and {untold} could not be run."
            return f"No difference: {same}."
        lines = [
            f"The first release seen to differ is {self.package} {first}. "
            f"It may have begun earlier, since {untold} could not be run."
            if untold
            else f"The first release that differs is {self.package} {first}."
        ]
        for good, now in self._differences[:_MOST_DIFFERENCES]:
            became = f"{now.verdict}. {now.detail}".strip() if now else "not recorded"
            lines.append(f"  {good.check} ({case_text(good.case)}): {good.verdict} → {became}")
        return "\n".join(lines)


def bisect(
    name: str,
    toolchain: str,
    ends: tuple[str, str],
    check: str,
    case: Mapping[str, str],
    options: Options,
    out: Path,
    announce: runner.Announce,
    say: Callable[[str], None],
) -> tuple[Search, Run]:
    """Search from the good end to the bad. Each release that is tried is a notebook of the run."""
    if not re.fullmatch(r"[\w.-]+(\[[\w,-]+\])?", toolchain.strip()):
        raise InputError("Here --toolchain is a name alone; --good and --bad give the releases.")
    requested, notebook = spec.parse(f"{toolchain.strip()}==latest"), notebooks.load(name)
    asked = Entry(plan.file_name(notebook.name), notebook)
    options.resolve([asked])  # report bad input before the slow look-up of releases
    search = Search(requested.toolchain.lead, _releases(requested, *ends))

    def entry_on(release: Version) -> Entry:
        choice = (replace(requested, specifier=f"=={release}"),)
        return options.resolve(asked.on([choice], always_named=True))[0]

    first = search.releases[0]
    with runner.ThisMachine(1, say, strict=True) as machine:
        run, jobs = runner.start(Plan([entry_on(first)], Series(one_off=True), []), out, machine)
        runner.fill(run, jobs, machine, announce)
    if not run.complete:
        return search, run
    good = _reference(run.notebooks[0], first, check, case)
    with contextlib.suppress(KeyboardInterrupt):  # while an environment is being built
        while release := search.next_to_try():
            entry = entry_on(release)
            place = sum(tried < release for tried in search.tried)
            with runner.ThisMachine(1, say) as machine:
                (pending,) = machine.expect([entry], [runner.pending_execution(entry)])
                run.notebooks.insert(place, pending)
                runner.fill(run, [(entry, pending)], machine, announce)
            if not run.complete:
                break
            search.learn(release, _judge(good, run.notebooks[place]))
    return search, run


def _releases(requested: Requested, good_text: str, bad_text: str) -> list[Version]:
    lead = requested.toolchain.lead
    ends: list[Version] = []
    for flag, text in (("--good", good_text), ("--bad", bad_text)):
        try:
            latest = text.strip().lower() == "latest"
            ends.append(installers.releases(lead)[-1] if latest else Version(text))
        except InvalidVersion:
            raise InputError(f"{flag} takes a version or latest, not {text!r}.") from None
    if ends[0] == ends[1]:
        raise InputError(f"--good and --bad are both {ends[0]}.")
    try:
        known = installers.releases(lead, any_python=True, pre=any(e.is_prerelease for e in ends))
    except InputError as error:
        raise InputError(f"{error}{spec.misspelling(requested)}") from None
    between = [release for release in known if min(ends) < release < max(ends)]
    return sorted([*between, *ends], reverse=ends[0] > ends[1])


def _reference(
    execution: Execution, release: Version, check: str, case: Mapping[str, str]
) -> dict[str, Result]:
    """The good release's results that the question is about."""
    start = f"On the good release, {release},"
    of_check = [result for result in execution.results if is_check(check, result.check)]
    if not of_check:
        if execution.failure:
            raise InputError(f"{start} the notebook did not finish: {execution.failure.message}")
        checks = sorted({result.check for result in execution.results})
        raise InputError(
            f"{start} no check is called {check!r}.{nearest(check, checks)} "
            f"Recorded: {', '.join(checks) or 'none'}."
        )
    chosen = [result for result in of_check if is_case(case, result.case)]
    if not chosen:
        raise InputError(f"{start} no case fits --case. One is: {case_text(of_check[0].case)}.")
    if not (tried := [result for result in chosen if result.verdict != "skipped"]):
        raise InputError(f"{start} the check was skipped: {chosen[0].detail}")
    return {identity(result): result for result in tried}


def _judge(good: Mapping[str, Result], execution: Execution) -> list[Difference] | str:
    """How an execution's verdicts differ from the good ones, or why it cannot be judged."""
    now = {identity(result): result for result in execution.results}
    differences, why_unknown = [], ""
    for key, was in good.items():
        result = now.get(key)
        if result is None and execution.failure:
            why_unknown = execution.failure.message
        elif result and result.verdict == "skipped":
            why_unknown = f"The check was skipped: {result.detail}"
        elif result is None or result.verdict != was.verdict:
            differences.append((was, result))
    return differences or why_unknown or []
