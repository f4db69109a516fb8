"""What the runner starts in place of `ipykernel_launcher`: a guard, and under it the kernel.

The guard outlives the kernel and kills everything that the notebook started, however the kernel
ends. Its standard input is a pipe from the runner, which closes when the runner wants the kernel
gone or is itself killed. On Linux, processes that were orphaned or left the session are found too.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import psutil

STACK_FILE = "stack.txt"
STATUS_FILE = "status.txt"
NOTES_FILE = "notes.json"
STOP = b"!"  # the runner's request to print where the kernel is, and then kill it

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # Spawned and not forked, since on macOS a forked process cannot use Metal's compiler.
    command = [sys.executable, "-P", "-m", "explore.batch.kernels.kernel", *sys.argv[1:]]
    _guard(os.posix_spawn(sys.executable, command, os.environ), Path(sys.argv[1]))


def die_with_parent() -> None:
    """On Linux, have the system kill the calling process if its guard is killed."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _guard(kernel: int, scratch: Path) -> None:
    runner_is_gone = threading.Event()

    def watch_runner() -> None:
        if os.read(0, 1) == STOP:
            with contextlib.suppress(OSError):
                os.kill(kernel, signal.SIGUSR1)
            threading.Event().wait(0.2)
        else:
            runner_is_gone.set()
        _kill_descendants()

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: _kill_descendants())
    threading.Thread(target=watch_runner, daemon=True).start()
    while (ended := os.wait())[0] != kernel:
        pass
    with contextlib.suppress(ChildProcessError):
        while True:  # a process can fork between the listing and the kill
            _kill_descendants()
            os.wait()
    with contextlib.suppress(OSError):
        (scratch / STATUS_FILE).write_text(str(os.waitstatus_to_exitcode(ended[1])))
    if runner_is_gone.is_set():
        shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # where orphans are not adopted, they are still in this group


def _kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    main()
