"""One interrupt stops every loop that is under way, and each of them keeps what it has finished.

Inside a `scope`, an interrupt is noted. It is raised only within a `breakable` block, which is
where cases run and where processes are waited for. So it cannot land in the code that gathers
results, and the loops around the one that it stopped see `requested` and start nothing more.
A second interrupt is raised wherever it lands.
"""

import contextlib
import contextvars
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class _State:
    requested: bool = False
    is_breakable: bool = False


_state: contextvars.ContextVar[_State | None] = contextvars.ContextVar("state", default=None)


def requested() -> bool:
    """Whether the outermost scope has been interrupted."""
    return bool((state := _state.get()) and state.requested)


def request() -> None:
    if state := _state.get():
        state.requested = True


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Also a decorator, for a function that runs its cases in several stages."""
    if _state.get():
        with _raising(False):
            yield
        return
    state, previous = _State(), signal.getsignal(signal.SIGINT)

    def note(*_: object) -> None:
        is_second, state.requested = state.requested, True
        if state.is_breakable or is_second:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        stack.callback(_state.reset, _state.set(state))
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and previous is signal.default_int_handler:
            signal.signal(signal.SIGINT, note)
            stack.callback(signal.signal, signal.SIGINT, previous)
        yield
    if state.requested:
        print("Interrupted. What had finished is kept.", file=sys.stderr)


@contextlib.contextmanager
def breakable() -> Iterator[None]:
    """Within a scope: an interrupt ends this block, and the code after it goes on."""
    try:
        with _raising(True):
            yield
    except KeyboardInterrupt:
        request()


@contextlib.contextmanager
def unbreakable() -> Iterator[None]:
    """For a library that must not be stopped half way: an interrupt is raised after the block."""
    with scope():
        yield
        if requested():
            raise KeyboardInterrupt


@contextlib.contextmanager
def _raising(is_breakable: bool) -> Iterator[None]:
    state = _state.get()
    assert state, "this needs a scope around it"
    before, state.is_breakable = state.is_breakable, is_breakable
    try:
        yield
    finally:
        state.is_breakable = before
