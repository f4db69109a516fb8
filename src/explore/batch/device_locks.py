"""Taking turns on a device whose runtime gives it to one process at a time."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator

from explore import host, quiet

_EXCLUSIVE = ("tpu", "neuron")
_POLL_SECONDS = 0.1


@contextlib.contextmanager
def holding(
    device: str | None, on_wait: Callable[[str], None], is_stopped: Callable[[], bool]
) -> Iterator[None]:
    """Hold the lock of `device`, against every run of this user, if it is an exclusive one.

    A notebook with no `device` may choose any by itself, so it holds all that this machine has.
    `on_wait` is given the reason for a wait. The wait ends early once `is_stopped()`.
    """
    may_use = [device] if device else host.devices()
    # A run that a notebook starts must not wait for the lock of that very notebook.
    scope = os.environ.get(quiet.BATCH_VARIABLE, "")
    with contextlib.ExitStack() as stack:
        for kind in (kind for kind in _EXCLUSIVE if kind in may_use):
            lock = stack.enter_context((quiet.folder() / f"{kind}{scope}.lock").open("a"))
            if not _try_lock(lock.fileno()):
                on_wait(f"another notebook on the {kind} device")
                while not (is_stopped() or _try_lock(lock.fileno())):
                    time.sleep(_POLL_SECONDS)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
