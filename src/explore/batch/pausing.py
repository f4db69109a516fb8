"""A guard's watch for races: its kernel stands still while any other process is timing."""

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil

from explore import quiet


def yield_to_races(marker: Path) -> None:
    """Runs for as long as the guard does. `marker` exists while the kernel is paused."""
    if quiet.RACING_VARIABLE in os.environ:
        return
    worker = quiet.Worker()
    paused: set[psutil.Process] = set()
    heeded = None
    while True:
        racer = worker.racer()
        if racer is None:
            # Never blocks: a race that has just begun may be this kernel's own.
            if worker.try_to_work():
                _resume(paused, marker)
                heeded = None
        elif racer != heeded:
            if racer in {process.pid for process in _descendants()}:
                _resume(paused, marker)
            else:
                _pause(paused, marker)
            worker.stop_working()
            heeded = racer
        time.sleep(quiet.POLL_SECONDS)


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _pause(paused: set[psutil.Process], marker: Path) -> None:
    with contextlib.suppress(OSError):
        marker.touch()
    while running := _descendants() - paused:  # one can fork between the listing and the signal
        _signal(running, signal.SIGSTOP)
        paused |= running


def _resume(paused: set[psutil.Process], marker: Path) -> None:
    if paused:
        _signal(paused, signal.SIGCONT)
        paused.clear()
        marker.unlink(missing_ok=True)


def _signal(processes: set[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
