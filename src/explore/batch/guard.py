"""What the runner starts in place of `ipykernel_launcher`: a guard, and under it the kernel.

The guard outlives the kernel and kills everything that the notebook started, however the kernel
ends. Its standard input is a pipe from the runner, which closes when the runner wants the kernel
gone or is itself killed. On Linux, processes that were orphaned or left the session are found too.
"""

import contextlib
import ctypes
import faulthandler
import os
import random
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

import psutil

from explore.batch import imported_packages
from explore.batch.pausing import yield_to_races
from explore.host import SEED_VARIABLE
from explore.seeding import seed_libraries

STACK_FILE = "stack.txt"
STATUS_FILE = "status.txt"
IMPORTS_FILE = "imports.json"
PAUSED_FILE = "paused"
STOP = b"!"  # the runner's request to print where the kernel is, and then kill it

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    scratch = Path(sys.argv.pop(1))
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if kernel := os.fork():
        _guard(kernel, scratch)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    stack = os.open(scratch / STACK_FILE, os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack)
    seed = int(os.environ[SEED_VARIABLE]) % 2**32
    seed_libraries(seed)

    from ipykernel.kernelapp import IPKernelApp

    # As in JupyterLab, modules beside the notebook can be imported. Python was started without
    # that folder on its path, so that nothing there could shadow the kernel's own imports.
    packages = (i for i, entry in enumerate(sys.path) if entry.endswith("-packages"))
    sys.path.insert(next(packages, 0), "")
    app: Any = IPKernelApp.instance()
    app.initialize()
    # IPython's own `exit` lets the following cells run, and forgets the status.
    app.shell.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)

    def seed_python(_: object) -> None:  # not sooner: IPython draws from it for its banner
        app.shell.events.unregister("pre_run_cell", seed_python)
        random.seed(seed)

    app.shell.events.register("pre_run_cell", seed_python)
    app.shell.events.register(
        "post_execute", lambda: imported_packages.note(scratch / IMPORTS_FILE)
    )
    app.start()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _guard(kernel: int, scratch: Path) -> NoReturn:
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
    threading.Thread(target=yield_to_races, args=[scratch / PAUSED_FILE], daemon=True).start()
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
    raise AssertionError("the guard is in its own process group")


def _kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    main()
