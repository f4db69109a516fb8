"""The error for bad input, and the wording that error messages share."""

import difflib
import signal
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user gave is wrong. The command line prints it and exits with 2."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name closest to a misspelled one, or nothing."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""


def one_of(what: str, value: object, known: Iterable[object]) -> None:
    """Refuse a value that is not among those `known`, and name them."""
    options = list(known)
    if value not in options:
        names = list(map(str, options))
        hint = nearest(value, names) if isinstance(value, str) and value not in names else ""
        raise InputError(f"Unknown {what} {value!r}.{hint} Known: {', '.join(names)}.")


def one_line(error: BaseException, limit: int = 300) -> str:
    """An exception's type and the first line of its message."""
    lines = str(error).strip().splitlines()
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    return text if len(text) <= limit else text[: limit - 1] + "…"


def how_it_ended(status: int) -> str:
    """A process's exit status in words; negative is a signal, as `subprocess` has it."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    why = "often for lack of memory" if name == "SIGKILL" else signal.strsignal(-status)
    return f"was killed by {name} ({why})"
