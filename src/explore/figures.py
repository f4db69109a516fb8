"""The look that every topic's figures share, and a figure that carries its alt text."""

import contextlib
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

from explore.results import Result, display

if TYPE_CHECKING:
    from IPython.display import HTML
    from matplotlib.figure import Figure

__all__ = ["Picture", "SideBySide", "canvas", "prediction", "tally"]

# Okabe-Ito, without the vermilion that stands for `wrong`.
SERIES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#1b1f24")
_WIDTH_INCHES = 8.4
_SCREEN_DPI = 100


@dataclass(frozen=True)
class Picture:
    """A figure that shows itself in a notebook.

    `figure` is the matplotlib figure, to change or save. `alt` says in a sentence what it shows:
    screen readers read it, and a report page prints it as the caption.
    """

    figure: "Figure"
    alt: str

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        image = io.BytesIO()
        self.figure.savefig(image, format="png", dpi=2 * _SCREEN_DPI)
        width = round(self.figure.get_figwidth() * _SCREEN_DPI)
        return image.getvalue(), {"alt": self.alt, "width": width}


@dataclass(frozen=True, repr=False)
class SideBySide:
    """Texts in columns, or stacked on a narrow screen.

    `listings` maps each column's title to its text. Lines that match the regular expression `mark`
    are highlighted.
    """

    listings: Mapping[str, str]
    mark: str

    def __repr__(self) -> str:
        return "\n\n".join(f"{title}\n{text}" for title, text in self.listings.items())

    def _repr_html_(self) -> str:
        def line(text: str) -> str:
            style = "background-color:#fcf3c2;color:#1b1f24"
            return (
                f'<b style="{style}">{escape(text)}</b>'
                if re.search(self.mark, text)
                else escape(text)
            )

        columns = [
            f'<div style="flex:1 1 22em;min-width:0"><b>{escape(title)}</b>'
            '<pre style="white-space:pre-wrap">'
            + "\n".join(map(line, text.splitlines()))
            + "</pre></div>"
            for title, text in self.listings.items()
        ]
        return f'<div style="display:flex;flex-wrap:wrap;gap:1em">{"".join(columns)}</div>'


def prediction(held: object, observed: str) -> "HTML":
    """Says whether a lesson's prediction held. Show it from the cell that ran the experiment.

    Args:
        held: True or false, or None if this run did not settle it.
        observed: What was seen, in a sentence that names the cases.
    """
    from IPython.display import HTML

    lead = "The prediction held." if held else "✗ The prediction was false."
    color = "#9aa3ad" if held or held is None else "#e69f00"
    return HTML(
        f'<p style="border-left:5px solid {color};padding-left:0.8em">'
        f"<b>{'Not settled.' if held is None else lead}</b> {escape(observed)}</p>"
    )


def tally(results: Iterable[Result]) -> str:
    """Every verdict with its count, worst first, for a headline: "2 wrong, 4 skipped, 210 pass".

    Args:
        results: Any Results.
    """
    return display.counts_text(results)


@contextlib.contextmanager
def canvas(height: float) -> Iterator["Figure"]:
    """A page-wide figure, `height` inches tall, styled without touching the user's settings."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    style: dict[Any, Any] = {
        "font.size": 10,
        "axes.titlesize": 10.5,
        "axes.titlelocation": "left",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.prop_cycle": cycler(color=SERIES),
        "legend.frameon": False,
    }
    with matplotlib.rc_context(style):
        yield Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
