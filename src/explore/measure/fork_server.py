"""The process that isolated cases are forked from; `isolation` is its client.

    server      imports the slow modules once, and never runs a case or starts a thread
      monitor   one for each case: waits, enforces the time limit, reports how the case ended
        case    in a process group of its own, which is killed with everything in it

Where cases are spawned, the server imports nothing slow. Each case starts a new Python, and
imports those modules itself before its time limit begins.

The client holds one end of a socket to the server and one to each monitor. Closing a socket,
which the client's death does too, ends whatever is behind it.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, NoReturn

import cloudpickle

from explore import quiet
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
    spawn: bool  # whether the case starts a new Python
    preload: list[str]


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
        ready, starting = os.pipe()  # the case closes its end once it has imported `preload`
        if (case := os.fork()) == 0:
            client.close()
            _exit_after(lambda: _start(request, answer.fileno(), log.fileno(), starting))
        os.close(starting)
        with contextlib.suppress(OSError):
            os.setpgid(case, case)  # the case does this too; either may come first
        timed_out = threading.Event()

        def stop_when_due() -> None:
            wait([client, ready])
            if _runs_out(client, request.timeout, case):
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


def _runs_out(client: Connection, timeout: float | None, case: int) -> bool:
    """Wait for the time limit or for the client to hang up. Waits for races are not counted."""
    if timeout is None:
        return not client.poll(None)
    while timeout > 0:
        started = time.monotonic()
        if client.poll(min(timeout, _STEP_SECONDS)):
            return False
        if not quiet.is_waiting(case):
            timeout -= time.monotonic() - started
    return True


def _kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def python_command(path: list[str], function: str) -> list[str]:
    """The command that calls a function of this module, on that import path and unbuffered."""
    start = f"import sys; sys.path[:] = {path!r}; from {__name__} import {function}; {function}()"
    return [sys.executable, "-u", "-c", start]


def _start(request: Request, answer: int, log: int, starting: int) -> None:
    """The arguments after `request` are file descriptors."""
    os.setpgid(0, 0)
    for stream in (1, 2):
        os.dup2(log, stream)
    if not request.spawn:
        _run(request, answer, starting)
        return
    with tempfile.TemporaryFile() as handover:
        pickle.dump((request, answer, starting), handover)
        handover.seek(0)
        for descriptor in (handover.fileno(), answer, starting):
            os.set_inheritable(descriptor, True)
        command = python_command(request.path, "spawned_case")
        os.execv(sys.executable, [*command, str(handover.fileno())])


def spawned_case() -> None:
    with os.fdopen(int(sys.argv[1]), "rb") as handover:
        request, answer, starting = pickle.load(handover)
    os.set_inheritable(starting, False)
    _exit_after(lambda: _run(request, answer, starting))


def _run(request: Request, answer: int, starting: int) -> None:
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
        quiet.give_way()
        for name in request.preload:  # a forked case has them already
            importlib.import_module(name)
        os.close(starting)
        reply = ("returned", cloudpickle.dumps(pickle.loads(request.call)()), "")
    except BaseException as error:
        traceback.print_exc()
        reply = ("error", b"", one_line(error))
    with os.fdopen(answer, "wb") as file:
        pickle.dump(reply, file)


def main() -> None:
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
    os._exit(0)  # nothing to save, and a runtime's exit handlers can be slow
