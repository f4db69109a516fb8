"""The process that isolated cases are forked from; `isolation` is its client.

    server      imports the slow modules once, and never runs a case or starts a thread
      monitor   one for each case: waits, enforces the time limit, reports how the case ended
        case    in a process group of its own, which is killed with everything in it

The client holds one end of a socket to the server and one to each monitor. Closing a socket,
which the client's death does too, ends whatever is behind it.
"""

import contextlib
import faulthandler
import gc
import importlib
import math
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import IO, Any, Literal, NoReturn

import cloudpickle

from explore.errors import how_it_ended, one_line

_LOG_BYTES = 20_000
_STEP_SECONDS = 0.1


@dataclass(frozen=True)
class Request:
    call: bytes  # a pickled function of no arguments
    timeout: float | None
    folder: str
    path: list[str]
    variables: dict[str, str | None]  # to set, or with None to unset


@dataclass(frozen=True)
class Reply:
    ending: Literal["returned", "error", "crash", "timeout"]
    value: bytes = b""  # pickled
    detail: str = ""
    log: str = ""  # the end of what the case printed, with a traceback if it did not return


def serve(control: socket.socket, preload: list[str]) -> None:
    failure = None
    try:
        for name in preload:
            importlib.import_module(name)
    except Exception as error:
        failure = Reply("error", detail=one_line(error), log=traceback.format_exc())
    gc.freeze()  # or a full collection in a case walks, and so copies, all that was imported
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # monitors are reaped by the system
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as client:
            if os.fork() == 0:
                control.close()
                _exit_after(lambda: _monitor(client, failure))


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """Run a forked process's work. It must never return into its parent's stack."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _monitor(client: Connection, failure: Reply | None) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request = client.recv()
    client.send(failure or _watch(request, client))


def _watch(request: Request, client: Connection) -> Reply:
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
        if (case := os.fork()) == 0:
            client.close()
            _exit_after(lambda: _run(request, answer, log))
        with contextlib.suppress(OSError):
            os.setpgid(case, case)  # the case does this too; either may come first
        timed_out = threading.Event()

        def stop_when_due() -> None:
            if _runs_out(client, request.timeout):
                timed_out.set()
                with contextlib.suppress(OSError):
                    os.kill(case, signal.SIGUSR1)  # prints where it is
                client.poll(0.2)
            _kill_group(case)

        threading.Thread(target=stop_when_due, daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(case, 0)[1])
        _kill_group(case)

        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        printed = log.read().decode(errors="replace")
        answer.seek(0)
        if timed_out.is_set():
            return Reply("timeout", detail=f"stopped after {request.timeout:g} s", log=printed)
        if status != 0 or not (written := answer.read()):
            return Reply("crash", detail=f"the process {how_it_ended(status)}", log=printed)
        ending, value, detail = pickle.loads(written)
        return Reply(ending, value, detail, printed)


def _runs_out(client: Connection, timeout: float | None) -> bool:
    """Wait for the time limit, or for the client to hang up.

    Counted in steps, so that time spent paused for another notebook's race is not charged.
    """
    if timeout is None:
        return not client.poll(None)
    steps = math.ceil(timeout / _STEP_SECONDS)
    return not any(client.poll(timeout / steps) for _ in range(steps))


def _kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def _run(request: Request, answer: IO[bytes], log: IO[bytes]) -> None:
    os.setpgid(0, 0)
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    faulthandler.enable(2, all_threads=False)
    faulthandler.register(signal.SIGUSR1, 2)
    os.chdir(request.folder)
    sys.path[:] = request.path
    importlib.invalidate_caches()
    for name, setting in request.variables.items():
        if setting is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = setting
    reply: tuple[Any, ...]
    try:
        reply = ("returned", cloudpickle.dumps(pickle.loads(request.call)()), "")
    except BaseException as error:
        traceback.print_exc()
        reply = ("error", b"", one_line(error))
    pickle.dump(reply, answer)
    answer.flush()


def main() -> None:
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
    os._exit(0)  # nothing to save, and a runtime's exit handlers can be slow
