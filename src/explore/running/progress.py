"""A progress bar that suits where it is shown: a notebook, a terminal or a log."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from html import escape
from time import monotonic
from typing import Any

from explore import quiet

_WIDTH = 24
_SHORTEST_TURN = 0.05  # seconds; looking for a race after every tiny step would slow a sweep


@dataclass(eq=False)
class _Bar:
    label: str
    total: int
    done: int = 0

    def __str__(self) -> str:
        return f"{self.label} {self.done}/{self.total}"


_bars: list[_Bar] = []  # those that are under way, the outermost first; they are drawn together
_drawn_at = 0.0


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextlib.contextmanager
def progress(label: str | None, total: int) -> Iterator[Callable[[], None]]:
    """Yields the call that counts one step. The bar is gone afterwards, except from a log.

    In a batch run, that call is also where the work gives way to another notebook's race.
    """
    if label is None:
        yield lambda: None
        return
    bar, gave_way_at = _Bar(label, total), monotonic()

    def step() -> None:
        nonlocal gave_way_at
        bar.done += 1
        _draw(at_once=False)
        if monotonic() - gave_way_at >= _SHORTEST_TURN:
            quiet.give_way()
            gave_way_at = monotonic()

    _bars.append(bar)
    _draw(at_once=len(_bars) == 1)
    try:
        yield step
    finally:
        _bars.remove(bar)
        _draw(at_once=not _bars)


def _draw(at_once: bool) -> None:
    global _drawn_at
    is_live = in_notebook() or sys.stderr.isatty()
    if not at_once and monotonic() - _drawn_at < (0.2 if is_live else 10.0):
        return
    _drawn_at, text = monotonic(), ", ".join(map(str, _bars))
    if in_notebook():
        bars = [
            f'<progress value="{b.done}" max="{b.total}"></progress> {escape(str(b))}'
            for b in _bars
        ]
        bundle = {"text/html": "<br>".join(bars)} if bars else {"text/plain": ""}
        _output_of(sys.modules["IPython"].get_ipython().execution_count).update(bundle, raw=True)
    elif is_live:
        filled = "#" * (_WIDTH * _bars[0].done // max(_bars[0].total, 1)) if _bars else ""
        line = f"[{filled:<{_WIDTH}}] {text}"[:79] if _bars else ""
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
    elif not at_once:
        print(text, file=sys.stderr, flush=True)


@functools.lru_cache(maxsize=1)
def _output_of(cell_execution: int) -> Any:
    """All the bars of a cell share one output: past 50 outputs, JupyterLab hides the later ones."""
    from IPython.display import display

    return display({"text/plain": ""}, raw=True, display_id=True)
