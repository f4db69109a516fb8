"""The summary as Markdown to paste into chat or mail, and as plain text for `explore diff`."""

import re
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import quote

from explore.report.changes import versions
from explore.report.changes.front import Front, State
from explore.report.changes.lines import Line
from explore.report.changes.summary import Card, Summary
from explore.report.wording import (
    STANDING_WORDS,
    STATUS_WORDS,
    aligned,
    day,
    printable,
    relative_to,
    when,
)
from explore.results import display
from explore.words import plural, some

MAX_LINES = 25  # in each list; the page has them all
_MOST_NEWS = 10  # changes for the worse in the opening, and again fixes
_MAX_CHARACTERS = 400
# An underscore inside a word is no markup, and reads better in chat as it is.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#]|(?<![^\W_])_|_(?![^\W_])")


class _Plain:
    def text(self, words: str) -> str:
        words = " ".join(printable(words).split())
        return words if len(words) <= _MAX_CHARACTERS else words[: _MAX_CHARACTERS - 1] + "…"

    def strong(self, words: str) -> str:
        return self.text(words)

    def heading(self, level: int, marked: str) -> str:
        return marked

    def link(self, words: str, target: str) -> str:
        return self.text(words)

    def table(self, rows: Sequence[Sequence[str]]) -> str:
        return aligned([list(map(self.text, row)) for row in rows])


class _Markdown(_Plain):
    def __init__(self, root: str) -> None:
        self._root = root

    def text(self, words: str) -> str:
        return _MARKUP.sub(lambda found: "\\" + found[0], super().text(words))

    def strong(self, words: str) -> str:
        return f"**{self.text(words)}**"

    def heading(self, level: int, marked: str) -> str:
        return f"{'#' * level} {marked}"

    def link(self, words: str, target: str) -> str:
        url = target if re.match(r"(?i)https?://", target) else self._root + target
        return f"[{self.text(words)}]({quote(url, safe=':/?#&=%+@')})"

    def table(self, rows: Sequence[Sequence[str]]) -> str:
        head, *body = (f"| {' | '.join(map(self.text, row))} |" for row in rows)
        return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def to_markdown(front: Front, root: str = "") -> str:
    """`root` leads from the file to the reports folder, unless the plan gives its address."""
    summary = front.states[0].summary
    served = summary and summary.run.series.url
    return _render(front, _Markdown(f"{served.rstrip('/')}/" if served else root))


def to_text(summary: Summary) -> str:
    return _render(Front([State(summary.now.plan, summary)]), _Plain())


def _render(front: Front, style: _Plain) -> str:
    summary = front.states[0].summary
    paragraphs = [*_opening(front, style), *(_details(summary, style) if summary else [])]
    text = "\n\n".join(filter(None, paragraphs)) + "\n"
    return relative_to(summary.run.project if summary else None, text)


def _opening(front: Front, style: _Plain) -> Iterator[str]:
    """A few lines to paste into chat. A relative link would be dead there, so they have none."""
    lead, *others = front.states
    summary = lead.summary
    title = f"explore report ({lead.name})" if lead.name else "explore one-off run"
    date = f", {when(summary.run.started)}" if summary else ""
    yield style.heading(1, style.text(title + date))
    yield style.strong(lead.verdict)
    lines = []
    for other in others:
        shelf_life = f" {other.summary.shelf_life}" if other.summary else ""
        lines.append(style.text(f"Plan {other.name}. {other.verdict}{shelf_life}"))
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
        lines = [*map(style.text, [*own, *summary.idle]), *lines]
        if run.series.url:
            lines.append(style.link("The whole report", f"runs/{quote(run.id)}/index.html"))
    yield "\n".join(f"- {line}" for line in lines)


def _brief(line: Line) -> str:
    cases = plural(len(line.results), "case")
    return f"{line.label.capitalize()} in {line.notebook}: {line.subject} ({cases})"


def _details(summary: Summary, style: _Plain) -> Iterator[str]:
    dates = sorted(set(map(day, summary.baselines.values())), reverse=True)
    yield style.heading(2, f"Changes since {some(dates, 3)}" if dates else "Changes")
    quiet = (
        "No change in what was compared." if dates else "There is no earlier run to compare with."
    )
    yield _bullets(summary.changes, lambda line: _change(line, style)) or quiet
    facts = {
        **{f"Not compared, because {why}": names for why, names in summary.uncompared.items()},
        **({"Recovered: it finishes again": [*summary.recovered]} if summary.recovered else {}),
        **summary.context,
    }
    yield "\n".join(
        f"- {style.text(fact + (f' ({some(names, 5)})' if names else ''))}"
        for fact, names in facts.items()
    )
    for table in summary.tables:
        yield from _versions(table, style)
    for card in summary.cards:
        yield from _card(card, style)
    if summary.notes:
        yield style.heading(2, "History")
        yield "\n".join(f"- {style.text(note)}" for note in summary.notes[:MAX_LINES])


def _versions(table: versions.Table, style: _Plain) -> Iterator[str]:
    yield style.heading(2, style.text(f"{table.family}, version by version"))
    differing, alike = versions.count(table.differing), versions.count(table.alike)
    total = plural(differing + alike, "case")
    yield f"The verdict depends on the version in {differing:,} of {total}."
    rows = [["case", *table.headings]] + [
        [f"{row.check} {row.summary}", *(v or "not recorded" for v in row.verdicts)]
        for row in table.differing[:MAX_LINES]
    ]
    yield style.table(rows) if table.differing else ""
    if over := versions.count(table.differing[MAX_LINES:]):
        yield f"The page has {plural(over, 'more case')}."


def _card(card: Card, style: _Plain) -> Iterator[str]:
    execution = card.execution
    title = execution.title + (f" ({execution.variant})" if execution.variant else "")
    yield style.heading(2, style.link(title, card.link))
    if execution.status != "finished":
        why = execution.failure.message if execution.failure else ""
        yield f"{style.strong(STATUS_WORDS[execution.status] + '.')} {style.text(why)}".strip()
    if execution.headlines:
        label = "Answer" if execution.ok else "Partial answer, from before it stopped"
        yield f"{label}: {style.text(execution.headlines[0])}"
    if execution.results:
        where = "; ".join(f"{n:,} {label}" for label, _, n in display.ran_where(execution.results))
        yield f"Cases: {display.counts_text(execution.results)}. Evidence: {where}."
    yield _bullets(
        [line for line in card.findings if not line.is_new], lambda line: _finding(line, style)
    )


def _bullets(lines: Sequence[Line], word: Callable[[Line], str]) -> str:
    shown = [word(line) for line in lines[:MAX_LINES]]
    if over := len(lines) - len(shown):
        shown.append(f"and {plural(over, 'more line')} on the page")
    return "\n".join(f"- {line}" for line in shown)


def _change(line: Line, style: _Plain) -> str:
    label = style.strong(line.label.capitalize()) if line.attention else line.label.capitalize()
    cases = f"{plural(len(line.results), 'case')} in {style.text(line.notebook)}"
    return f"{label}: {style.link(line.subject, line.link)}, {cases} ({style.text(line.example)})"


def _finding(line: Line, style: _Plain) -> str:
    standing = STANDING_WORDS[line.label]
    if line.mark and line.label != "changed":
        standing += f" {line.mark.expires}"
    sentence = f"{style.strong(standing) if line.attention else standing}: "
    sentence += f"{style.link(line.subject, line.link)}, {display.counts_text(line.results)}"
    sentence += f", first seen {day(line.first_seen)}." if line.first_seen else "."
    if line.mark:
        sentence += f" {style.text(line.mark.note)}"
        sentence += f" ({style.link(line.mark.link, line.mark.link)})" if line.mark.link else ""
    return sentence
