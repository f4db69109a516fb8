"""Menus that filter displayed results, made of HTML and CSS alone.

Each value of a field is a class, on its <option> and on every row and mark that has it. Where a
sanitizer drops the style sheet (an untrusted notebook, a report page), the menus stay hidden and
every result shows.
"""

from collections.abc import Sequence
from html import escape

from explore.results.result import VERDICTS, Result

_FEWEST_RESULTS = 6
_MOST_VALUES = 200
_LABELS = ("verdict", "check", "backend", "evidence", "cause")
_STYLE = """
.explore-results .filters{display:flex!important;flex-wrap:wrap;gap:.2em 1em;margin:.4em 0}
.explore-results .filters select{max-width:14em;font:inherit;border-radius:4px;
color:var(--jp-ui-font-color1,inherit);background:var(--jp-layout-color1,Field);
border:1px solid var(--jp-border-color1,gray)}
.explore-results:has(option[class]:checked)>details::details-content{content-visibility:visible}
.explore-results summary{cursor:pointer}
.explore-results table{margin-left:0!important;table-layout:auto!important}
.explore-results pre{margin:.4em 0!important;padding:.4em!important}
.explore-results .heat :is(td,th){padding:1px 6px!important}
.explore-results .heat tr{background:none!important}
"""

Field = tuple[str, str]  # "label" or "case", and the name: a case value may be called "backend"


def fields(result: Result) -> dict[Field, str]:
    """What tells results apart, as text."""
    labels = {("label", name): getattr(result, name) for name in _LABELS}
    return {
        **{field: value for field, value in labels.items() if value is not None},
        **{("case", name): str(value) for name, value in result.case.items()},
    }


class Filters:
    """A menu for each field on which `results` differ."""

    def __init__(self, results: Sequence[Result]) -> None:
        seen: dict[Field, dict[str, int]] = {}
        for result in results if len(results) >= _FEWEST_RESULTS else []:
            for field, value in fields(result).items():
                tally = seen.setdefault(field, {})
                tally[value] = tally.get(value, 0) + 1
        if verdicts := seen.get(("label", "verdict")):
            seen["label", "verdict"] = {v: verdicts[v] for v in VERDICTS if v in verdicts}
        self._counts = {
            field: tally
            for field, tally in seen.items()
            if len(tally) <= _MOST_VALUES and max(tally.values()) < len(results)
        }
        self._classes = {
            (field, value): f"is-{i}-{j}"
            for i, (field, tally) in enumerate(self._counts.items())
            for j, value in enumerate(tally)
        }

    def classes(self, result: Result) -> str:
        """For the row or the mark that stands for `result`."""
        own = filter(None, map(self._classes.get, fields(result).items()))
        return " ".join(["case", *own])

    def html(self) -> str:
        if not self._classes:
            return ""
        menus = "".join(
            f'<label>{escape(field[1])} <select aria-label="{escape(field[1])}">'
            + "<option>any</option>"
            + "".join(
                f'<option class="{self._classes[field, value]}">{escape(value)} ({n:,})</option>'
                for value, n in tally.items()
            )
            + "</select></label>"
            for field, tally in self._counts.items()
        )
        # The rules mean the same in every output, so those of another cell do no harm.
        rules = "".join(
            f".explore-results:has(option.{name}:checked) .case:not(.{name})"
            "{opacity:.12;&:is(tr){display:none}}"
            for name in self._classes.values()
        )
        return (
            f"<style>{_STYLE}{rules}</style>"
            f'<div class="filters" style="display:none" data-lm-suppress-shortcuts>{menus}</div>'
        )
