"""The summary as Markdown to paste into chat or mail, and as plain text for `explore diff`."""

import functools
import re
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from explore.report import wording
from explore.report.changes import versions
from explore.report.changes.lines import Line
from explore.report.changes.summary import Card, State, Summary
from explore.report.wording import STANDING_WORDS, STATUS_WORDS, day, printable, when
from explore.results import display
from explore.words import aligned, plural, some

MAX_LINES = 25  # in each list; the page has them all
_MOST_NEWS = 10  # changes for the worse in the opening, and again fixes
_MAX_CHARACTERS = 400
# An underscore inside a word is no markup, and reads better in chat as it is.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#]|(?<![^\W_])_|_(?![^\W_])")
# What this module writes as markup. In a user's text, each of these characters has a backslash.
_WRITTEN = re.compile(r"\\(.)|\*\*|\[|\]\([^)]*\)|^#+ ", re.MULTILINE)


def to_markdown(states: Sequence[State], root: str = "") -> str:
    """`root` leads from the file to the reports folder, unless the plan gives its address."""
    summary = states[0].summary
    if summary and summary.run.series.url:
        root = f"{summary.run.series.url.rstrip('/')}/"
    paragraphs = [*_opening(states, root), *(_details(summary, root) if summary else [])]
    text = "\n\n".join(filter(None, paragraphs)) + "\n"
    return wording.relative_to(summary.run.project if summary else None, text)


def to_text(summary: Summary) -> str:
    """The Markdown without its markup, and with its tables aligned."""
    plain = functools.partial(_WRITTEN.sub, lambda found: found[1] or "")
    paragraphs = []
    for marked in to_markdown([State(summary.now.plan, summary)]).rstrip().split("\n\n"):
        rows = [[*map(plain, row.split(" | "))] for row in re.findall(r"(?m)^\| (.*) \|$", marked)]
        paragraphs.append(aligned(rows) if rows else plain(marked))
    return wording.relative_to(summary.run.project, "\n\n".join(paragraphs) + "\n")


def _text(words: str) -> str:
    words = " ".join(printable(words).split())
    words = words if len(words) <= _MAX_CHARACTERS else words[: _MAX_CHARACTERS - 1] + "…"
    return _MARKUP.sub(lambda found: "\\" + found[0], words)


def _strong(words: str, is_urgent: bool = True) -> str:
    return f"**{_text(words)}**" if is_urgent else _text(words)


def _link(words: str, url: str) -> str:
    return f"[{_text(words)}]({quote(url, safe=':/?#&=%+@')})"


def _opening(states: Sequence[State], root: str) -> Iterator[str]:
    """A few lines to paste into chat. A relative link would be dead there, so they have none."""
    lead, *others = states
    summary = lead.summary
    title = f"explore report ({lead.name})" if lead.name else "explore one-off run"
    date = f", {when(summary.run.started)}" if summary else ""
    yield f"# {_text(title + date)}"
    yield _strong(lead.verdict)
    lines = []
    for other in others:
        shelf_life = f" {other.summary.shelf_life}" if other.summary else ""
        lines.append(_text(f"Plan {other.name}. {other.verdict}{shelf_life}"))
    if summary:
        run = summary.run
        counts = f"{plural(len(run.notebooks), 'notebook')}: {display.counts_text(run.results)}."
        if summary.known_cases:
            counts += f" The plan marks {plural(summary.known_cases, 'finding')} as known."
        worse = [line for line in summary.changes if line.attention]
        news = [*worse[:_MOST_NEWS], *summary.fixes[:_MOST_NEWS]]
        own = [counts, *map(_brief, news)]
        if rest := len(worse) + len(summary.fixes) - len(news):
            own.append(f"The page has {plural(rest, 'more change')}.")
        if not summary.now.one_off:
            own.append(summary.shelf_life)
        lines = [*map(_text, [*own, *summary.idle]), *lines]
        if run.series.url:
            lines.append(_link("The whole report", f"{root}runs/{quote(run.id)}/index.html"))
    yield "\n".join(f"- {line}" for line in lines)


def _brief(line: Line) -> str:
    cases = plural(len(line.results), "case")
    return f"{line.label.capitalize()} in {line.notebook}: {line.subject} ({cases})"


def _details(summary: Summary, root: str) -> Iterator[str]:
    dates = sorted(set(map(day, summary.baselines.values())), reverse=True)
    yield f"## Changes since {some(dates, 3)}" if dates else "## Changes"
    if summary.changes:
        yield _bullets([_change(line, root) for line in summary.changes])
    elif dates:
        yield "No change in what was compared."
    else:
        yield "There is no earlier run to compare with."
    facts = {
        **{f"Not compared, because {why}": names for why, names in summary.uncompared.items()},
        **({"Recovered: it finishes again": [*summary.recovered]} if summary.recovered else {}),
        **summary.context,
    }
    yield "\n".join(
        f"- {_text(fact + (f' ({some(names, 5)})' if names else ''))}"
        for fact, names in facts.items()
    )
    for table in summary.tables:
        yield from _versions(table)
    for card in summary.cards:
        yield from _card(card, root)
    if summary.notes:
        yield "## History"
        yield "\n".join(f"- {_text(note)}" for note in summary.notes[:MAX_LINES])


def _versions(table: versions.Table) -> Iterator[str]:
    yield f"## {_text(table.family)}, version by version"
    differing, alike = versions.count(table.differing), versions.count(table.alike)
    total = plural(differing + alike, "case")
    yield f"The verdict depends on the version in {differing:,} of {total}."
    rows = [["case", *table.headings]] + [
        [f"{row.check} {row.summary}", *(v or "not recorded" for v in row.verdicts)]
        for row in table.differing[:MAX_LINES]
    ]
    head, *body = (f"| {' | '.join(map(_text, row))} |" for row in rows)
    yield "\n".join([head, "|---" * len(rows[0]) + "|", *body]) if body else ""
    if over := versions.count(table.differing[MAX_LINES:]):
        yield f"The page has {plural(over, 'more case')}."


def _card(card: Card, root: str) -> Iterator[str]:
    execution = card.execution
    title = execution.title + (f" ({execution.variant})" if execution.variant else "")
    yield f"## {_link(title, root + card.link)}"
    if execution.status != "finished":
        why = execution.failure.message if execution.failure else ""
        yield f"{_strong(STATUS_WORDS[execution.status] + '.')} {_text(why)}".strip()
    if execution.headlines:
        label = "Answer" if execution.ok else "Partial answer, from before it stopped"
        yield f"{label}: {_text(execution.headlines[0])}"
    if execution.results:
        where = "; ".join(f"{n:,} {label}" for label, _, n in display.ran_where(execution.results))
        yield f"Cases: {display.counts_text(execution.results)}. Evidence: {where}."
    yield _bullets([_finding(line, root) for line in card.findings if not line.is_new])


def _bullets(lines: list[str]) -> str:
    if (over := len(lines) - MAX_LINES) > 0:
        lines = [*lines[:MAX_LINES], f"and {plural(over, 'more line')} on the page"]
    return "\n".join(f"- {line}" for line in lines)


def _change(line: Line, root: str) -> str:
    label = _strong(line.label.capitalize(), line.attention)
    cases = f"{plural(len(line.results), 'case')} in {_text(line.notebook)}"
    return f"{label}: {_link(line.subject, root + line.link)}, {cases} ({_text(line.example)})"


def _finding(line: Line, root: str) -> str:
    standing = STANDING_WORDS[line.label]
    if line.mark and line.label != "changed":
        standing += f" {line.mark.expires}"
    sentence = f"{_strong(standing, line.attention)}: "
    sentence += f"{_link(line.subject, root + line.link)}, {display.counts_text(line.results)}"
    sentence += f", first seen {day(line.first_seen)}." if line.first_seen else "."
    if line.mark:
        sentence += f" {_text(line.mark.note)}"
        sentence += f" ({_link(line.mark.link, line.mark.link)})" if line.mark.link else ""
    return sentence
