"""Keeping timings apart from each other and from batch work, through two file locks.

A race holds `timing` exclusively. The guard of each batch kernel holds `working` shared, and
gives it up once it has paused its kernel; so a race that gets `working` has the machine to itself.
The system releases a dead process's locks, so nothing stays paused after a crash.
"""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

# What a contestant starts is part of the race: it neither waits for it nor is paused by it.
RACING_VARIABLE = "EXPLORE_RACING"
CROWDED_VARIABLE = "EXPLORE_CROWDED"  # set in a case that runs beside others of its sweep
POLL_SECONDS = 0.03  # how often a guard looks for a race


def _open(name: str) -> IO[str]:
    # Not TMPDIR, which differs between a shell, cron and a batch job on one machine.
    shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return (
        Path(os.environ.get("EXPLORE_LOCKS", shared)) / f"explore-{os.getuid()}-{name}.lock"
    ).open("a+")


@contextlib.contextmanager
def machine_to_myself() -> Iterator[None]:
    """Wait for any other race to end, and pause this user's other batch kernels."""
    if RACING_VARIABLE in os.environ:
        yield
        return
    with _open("timing") as timing, _open("working") as working:
        fcntl.flock(timing, fcntl.LOCK_EX)
        has_workers = False
        try:
            timing.truncate(0)
            with contextlib.suppress(OSError):  # on a full disk no guard would hear of it
                os.write(timing.fileno(), str(os.getpid()).encode())
                has_workers = not _try_lock(working, fcntl.LOCK_EX)
                fcntl.flock(working, fcntl.LOCK_EX)
            os.environ[RACING_VARIABLE] = "1"
            yield
        finally:
            os.environ.pop(RACING_VARIABLE, None)
            timing.truncate(0)
            # Unlocked by name, since a child that was forked meanwhile would keep them otherwise.
            fcntl.flock(working, fcntl.LOCK_UN)
            if has_workers:  # let them take `working` again, so that the next race waits for them
                time.sleep(3 * POLL_SECONDS)
            fcntl.flock(timing, fcntl.LOCK_UN)


class Worker:
    """A guard's side of the arrangement."""

    def __init__(self) -> None:
        self._timing, self._working = _open("timing"), _open("working")

    def try_to_work(self) -> bool:
        return _try_lock(self._working, fcntl.LOCK_SH)

    def stop_working(self) -> None:
        fcntl.flock(self._working, fcntl.LOCK_UN)

    def racer(self) -> int | None:
        """The id of the process that is timing, or is waiting for the workers to pause."""
        if _try_lock(self._timing, fcntl.LOCK_SH):
            fcntl.flock(self._timing, fcntl.LOCK_UN)
            return None
        named = os.pread(self._timing.fileno(), 32, 0)
        return int(named) if named.strip().isdigit() else None


def _try_lock(lock: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
