"""The findings of a survey or of the fuzzer, shown once for each cause."""

from collections.abc import Iterable
from dataclasses import dataclass
from html import escape

from explore.figures import SideBySide
from explore.results import Result
from explore.results.result import VERDICTS
from explore.topics.split.advice import ADVICE
from explore.words import plural, some


def show_bugs(results: Iterable[Result]) -> "Bugs":
    """Each distinct bug, with its minimal program, the right and wrong values, and a workaround.

    Args:
        results: From `survey_ops` or `fuzz`. Those that have no cause are left out.
    """
    by_cause: dict[str, list[Result]] = {}
    for result in results:
        if result.cause and "program" in result.artifacts:
            by_cause.setdefault(result.cause, []).append(result)
    return Bugs(tuple(sorted(map(tuple, by_cause.values()), key=_importance)))


def _importance(findings: tuple[Result, ...]) -> tuple[int, bool, bool, str]:
    """Silent wrong results first, and of those the ones that the default settings have."""
    cause = str(findings[0].cause)
    return VERDICTS.index(findings[0].verdict), _only_off(findings), cause not in ADVICE, cause


def _only_off(findings: tuple[Result, ...]) -> bool:
    return not any(finding.case["functionalization"] for finding in findings)


@dataclass(frozen=True, repr=False)
class Bugs:
    groups: tuple[tuple[Result, ...], ...]  # the findings of each cause

    def __repr__(self) -> str:
        return "\n".join(map(_title, self.groups)) or "No bug was found."

    def _repr_html_(self) -> str:
        return "".join(map(_card, self.groups)) or "<p>No bug was found.</p>"


def _title(findings: tuple[Result, ...]) -> str:
    ops = list(dict.fromkeys(str(f.case["op"]) for f in findings if "op" in f.case))
    programs = {finding.case.get("program") for finding in findings}
    setting = ", only with functionalization off" if _only_off(findings) else ""
    return f"{findings[0].cause} ({some(ops, 4) or plural(len(programs), 'program')}{setting})"


def _card(findings: tuple[Result, ...]) -> str:
    example = min(findings, key=lambda finding: len(finding.artifacts["program"]))
    listings = {
        "On the CPU (right)": example.artifacts.get("right"),
        "On XLA (wrong)": example.artifacts.get("wrong"),
    }
    outcome = {title: text for title, text in listings.items() if text} or {
        "On XLA": example.detail
    }
    workaround = "Run it on the CPU: move its inputs there with .cpu(), and the result back."
    if _only_off(findings):
        workaround = "Turn functionalization on."
    notes = ""
    if advice := ADVICE.get(str(example.cause)):
        notes, workaround = (
            f"<p><b>Where it is met.</b> {escape(advice.met_in)}</p>",
            advice.workaround,
        )
    notes += f"<p><b>Workaround.</b> {escape(workaround)}</p>"
    unfolded = " open" if advice and example.verdict == "wrong" else ""
    return (
        f"<details{unfolded}><summary><b>{escape(_title(findings))}</b></summary>"
        f'<pre style="white-space:pre-wrap">{escape(example.artifacts["program"])}</pre>'
        f"{SideBySide(outcome, '(?!)')._repr_html_()}{notes}</details>"
    )
