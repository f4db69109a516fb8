"""A progress bar that suits where it is shown: a notebook, a terminal or a log."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from html import escape
from time import monotonic
from typing import Any

from explore import quiet
from explore.results.recording import in_notebook

_WIDTH = 24
_SHORTEST_TURN = 0.05  # seconds; looking for a race after every tiny step would slow a sweep


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields the call that counts one step. The bar is gone afterwards, except from a log.

    In a batch run, that call is also where the work gives way to another notebook's race.
    """
    if in_notebook():
        draw, interval = _in_cell(label, total), 0.2
    elif sys.stderr.isatty():
        draw, interval = _on_terminal(label, total), 0.2
    else:
        draw, interval = _in_log(label, total), 10.0
    done = 0
    drawn_at = gave_way_at = monotonic()

    def step() -> None:
        nonlocal done, drawn_at, gave_way_at
        done += 1
        if monotonic() - drawn_at >= interval:
            draw(done)
            drawn_at = monotonic()
        if monotonic() - gave_way_at >= _SHORTEST_TURN:
            quiet.give_way()
            gave_way_at = monotonic()

    draw(0)
    try:
        yield step
    finally:
        draw(None)


def _in_cell(label: str, total: int) -> Callable[[int | None], None]:
    from IPython.display import DisplayHandle

    handle: Any = DisplayHandle()

    def draw(done: int | None) -> None:
        bar = f'<progress value="{done}" max="{total}"></progress> {escape(label)} {done}/{total}'
        bundle = {"text/plain": ""} if done is None else {"text/html": bar}
        (handle.display if done == 0 else handle.update)(bundle, raw=True)

    return draw


def _on_terminal(label: str, total: int) -> Callable[[int | None], None]:
    def draw(done: int | None) -> None:
        filled = "#" * (_WIDTH * (done or 0) // max(total, 1))
        bar = "" if done is None else f"[{filled:<{_WIDTH}}] {label} {done}/{total}"
        print(f"\r\x1b[K{bar}", end="", file=sys.stderr, flush=True)

    return draw


def _in_log(label: str, total: int) -> Callable[[int | None], None]:
    def draw(done: int | None) -> None:
        if done:
            print(f"{label} {done}/{total}", file=sys.stderr, flush=True)

    return draw
