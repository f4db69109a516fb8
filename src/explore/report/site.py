"""Writing the reports folder. Every link is relative, so the folder can be moved or served."""

import base64
import contextlib
import fcntl
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

import jinja2
import nbformat
from markupsafe import Markup
from pygments.formatters import HtmlFormatter

from explore.errors import InputError
from explore.files import write_atomically
from explore.report import export, markdown, wording
from explore.report.changes import lines, versions
from explore.report.changes.history import Digest, History, Since
from explore.report.changes.summary import Card, State, Summary, concerns_of, remember, states_of
from explore.report.pages import cells, trends
from explore.results import display, verdicts, viewer
from explore.runs import store
from explore.runs.store import Run
from explore.words import plural, some

# How each page at the top of the folder begins, as every release has written it.
_OUR_PAGE = re.compile(r"(?s)<!doctype html>.*default-src 'none';.*<title>[^<]*: explore\b")
_TOP_PAGES = {
    "index.html": _OUR_PAGE,
    "runs.html": _OUR_PAGE,
    "summary.md": re.compile(r"# explore (report|one-off run)(,| \\?\(|\n)"),
}
_STEPS = re.compile(r"<!--steps-->.*?<!--/steps-->", re.DOTALL)
_SCRIPT = viewer.SCRIPT + (Path(__file__).parent / "pages/templates/page.js").read_text("utf-8")
# The only script that a page may run. Nothing from a notebook can have this hash.
_SCRIPT_HASH = f"sha256-{base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()}"
_ONE_OFFS = 5  # the latest, on the front page
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("explore.report.pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(
    chips=lambda results: Markup(display.chips(results)),
    chip=lambda verdict, title="": Markup(verdicts.chip(verdict, title=title)),
    display=display,
    legend=verdicts,
    wording=wording,
    concerns_of=concerns_of,
    link=lines.link,
    count=versions.count,
    verdict_bars=trends.verdict_bars,
    plural=plural,
    some=some,
    light_syntax=Markup(HtmlFormatter(style="xcode").get_style_defs(".highlight")),
    dark_syntax=Markup(HtmlFormatter(style="github-dark").get_style_defs(".highlight")),
    viewer_style=Markup(viewer.STYLE),
    script=Markup(_SCRIPT),
    script_hash=_SCRIPT_HASH,
)
_TEMPLATES.filters.update(day=wording.day, when=wording.when)


def refuse_to_overwrite(out: Path) -> None:
    """Refuse a folder in which a report would replace somebody else's file."""
    for name, opening in _TOP_PAGES.items():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            with (out / name).open(encoding="utf-8", errors="replace") as file:
                start = file.read(2000)
            if start and not opening.match(start):
                raise InputError(
                    f"{out / name} was not written by explore, and the report would replace it. "
                    "Move it, or name another folder with --out."
                )


def publish(run: Run, out: Path, since: Since = None) -> tuple[Summary, Path]:
    """Write one run's pages and the front page. Returns its summary, and the page with that."""
    history = History(out)
    summary = _write_run(run, history, since)
    for baseline in history.runs:  # a run that was killed has no pages, and the summary links to it
        if baseline.id in summary.baselines and not baseline.has_pages:
            _write_run(store.load(baseline.folder), history, None)
    write_front(out, summary)
    return summary, run.folder / "index.html"


def write_front(out: Path, fresh: Summary | None = None) -> None:
    """Also called as a run starts, so that a run that is then killed leaves no all-clear on top."""
    with (out / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        history = History(out)
        history.accepted.save()
        _unlink_deleted_runs(out, history)
        states = states_of(history, fresh)
        has_plans = states[0].name is not None
        one_offs = [run for run in reversed(history.runs) if has_plans and run.plan is None]
        _write_summary(out, states, one_offs=one_offs[:_ONE_OFFS])
        listing = _TEMPLATES.get_template("runs.html")
        page = listing.render(history=history, summary=None, root="", steps="")
        write_atomically(out / "runs.html", page)


def render_all(out: Path, since: Since = None) -> tuple[int, Sequence[str]]:
    """Rebuild every page. Returns how many runs there were, and why any were passed over."""
    history = History(out)
    newest = history.newest()
    for run in history.runs:
        summary = _write_run(store.load(run.folder), history, since if run is newest else None)
    write_front(out, summary)
    return len(history.runs), [lost.why for lost in history.unreadable]


def _write_run(run: Run, history: History, since: Since) -> Summary:
    summary = Summary(run, history, since)
    now = summary.now
    siblings = [r for r in history.runs if r.plan == now.plan and (r is now or r.has_pages)]
    siblings = siblings if now in siblings else [now]  # it may be stored in another folder
    place = siblings.index(now)
    pages = {  # so that a link from one notebook to another, as JupyterLab follows it, works too
        f"{Path(each.source).name.removesuffix('.ipynb')}.ipynb": f"{quote(each.name)}.html"
        for each in reversed(run.notebooks)
    }
    for card in summary.cards:
        execution = card.execution
        page = _page(summary, card, history, _steps(siblings, place, execution.name), pages)
        write_atomically(run.folder / f"{execution.name}.html", page)
        if execution.results:
            write_atomically(run.folder / f"{execution.name}.csv", export.to_csv([execution]))
    remember(summary, since)
    _write_summary(run.folder, [State(now.plan, summary)], "../../", _steps(siblings, place))
    for neighbour in (place - 1, place + 1):
        if 0 <= neighbour < len(siblings):
            _relink(siblings, neighbour)
    return summary


def _write_summary(
    folder: Path,
    states: Sequence[State],
    root: str = "",
    steps: str = "",
    one_offs: Sequence[Digest] = (),
) -> None:
    """The front page, or one run's. `root` leads from `folder` to the reports folder."""
    page = _TEMPLATES.get_template("summary.html").render(
        states=states, summary=states[0].summary, one_offs=one_offs, root=root, steps=steps
    )
    for state in states:
        page = wording.relative_to(state.summary.run.project if state.summary else None, page)
    write_atomically(folder / "summary.md", markdown.to_markdown(states, root))
    write_atomically(folder / "index.html", page)


def _page(
    summary: Summary, card: Card, history: History, steps: Markup, pages: Mapping[str, str]
) -> str:
    """A notebook's page. `pages` maps the file names of its run's notebooks to theirs."""
    run, execution = summary.run, card.execution
    marks = lines.statuses([*card.changes, *card.findings])
    results = viewer.news_first(display.worst_first(execution.results), marks)
    try:
        document = nbformat.v4.reads(run.notebook_path(execution).read_text(encoding="utf-8"))
        blocks = cells.blocks_of(document, execution, cells.Prose(pages), marks)
    except (OSError, ValueError, AttributeError, LookupError, TypeError):  # never run, or damaged
        blocks = []
    headings = [heading for block in blocks for heading in block.headings]
    charts = trends.case_history(card, summary.now, history)
    top = min((heading.level for heading in headings), default=0)
    page = _TEMPLATES.get_template("notebook.html").render(
        summary=summary,
        root="../../",
        steps=steps,
        card=card,
        execution=execution,
        blocks=blocks,
        overview="" if blocks else Markup(display.overview(execution.results, linked=True)),
        cases=Markup(viewer.case_list(results, charts, marks)),
        new_cases=[key for key, words in marks.items() if "new" in words],
        failed=next((block for block in blocks if block.failed), None),
        contents=[heading for heading in headings if heading.level <= max(top, 2)],
    )
    return wording.relative_to(run.project, page)


def _steps(siblings: Sequence[Digest], place: int, name: str = "index") -> Markup:
    """Links to the page `name` in the runs around one of `siblings`. A later run rewrites them."""

    def address(at: int) -> str | None:
        if not 0 <= at < len(siblings):
            return None
        page = name if name in siblings[at].notebooks else "index"
        return f"../{quote(siblings[at].id)}/{quote(page)}.html"

    template = _TEMPLATES.get_template("steps.html")
    links = template.render(previous=address(place - 1), following=address(place + 1))
    return Markup(f"<!--steps-->{links}<!--/steps-->")


def _unlink_deleted_runs(out: Path, history: History) -> None:
    """Take out every link to a run that was on the last list of runs, and is gone."""
    listing = out / "runs.html"
    page = listing.read_text("utf-8") if listing.exists() else ""
    listed = re.findall(r'href="runs/([^"/]+)/', page)
    if gone := [name for name in map(unquote, listed) if not (out / "runs" / name).exists()]:
        for plan in {run.plan for run in history.runs}:
            siblings = [run for run in history.runs if run.plan == plan and run.has_pages]
            for place in range(len(siblings)):
                _relink(siblings, place, gone)


def _relink(siblings: Sequence[Digest], place: int, gone: Sequence[str] = ()) -> None:
    """In one run's pages, renew the links to its neighbours, and drop those to the runs `gone`."""
    names = "|".join(re.escape(quote(name)) for name in gone)
    folder = siblings[place].folder
    for path in [*folder.glob("*.html"), *folder.glob("summary.md")]:
        page = path.read_bytes().decode(errors="replace")
        steps = str(_steps(siblings, place, path.stem))  # addresses have no backslash
        updated = _STEPS.sub(steps, page, count=1)
        if gone:
            updated = re.sub(rf' href="\.\./(\.\./runs/)?({names})/[^"]*"', "", updated)
            updated = re.sub(rf'"page":"\.\./({names})/[^"]*"', '"page":null', updated)
        if gone and path.suffix == ".md":
            updated = re.sub(
                rf"\[((?:\\.|[^]\\])*)]\([^ )]*runs/({names})/[^ )]*\)", r"\1", updated
            )
        if updated != page:
            write_atomically(path, updated)
