"""The process that isolated calls are forked from; `processes` is its client.

    server      imports the slow modules once, and never makes a call or starts a thread
      monitor   one for each worker: enforces the time limit, and reports how each call ended
        worker  makes its calls in turn, in a process group that is killed with all that is in it

Where workers are spawned, the server imports nothing slow. Each worker starts a new Python, and
imports those modules itself before its time limit begins.

The client holds one end of a socket to the server and one to each monitor. Closing a socket,
which the client's death does too, ends whatever is behind it. Sending on it interrupts the worker.
"""

import contextlib
import faulthandler
import functools
import gc
import importlib
import math
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

from explore import quiet
from explore.errors import how_it_ended, one_line
from explore.running import interrupts
from explore.running.outcomes import NeedsNewProcess, Outcome, attempt

_LOG_BYTES = 20_000
_STEP_SECONDS = 0.1
_READY = "ready"  # what a worker sends before each call, whose time counts from then


@dataclass(frozen=True)
class Order:
    """What one worker is to do."""

    calls: list[bytes]  # pickled
    timeout: float | None
    folder: str
    path: list[str]
    variables: dict[str, str | None]  # to set, or with None to unset
    spawn: bool  # whether it starts a new Python
    preload: list[str]


@dataclass(frozen=True)
class Item:
    """One value that a call has yielded."""

    pickled: bytes


def main() -> None:
    control, failure = socket.socket(fileno=int(sys.argv[1])), None
    try:
        for name in ["explore.running.shipping", *sys.argv[2:]]:
            importlib.import_module(name)
    except Exception as error:
        failure = Outcome("error", detail=one_line(error), log=traceback.format_exc())
    gc.freeze()  # or a full collection in a worker walks, and so copies, all that was imported
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # monitors are reaped by the system
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as client:
            if os.fork() == 0:
                control.close()
                _exit_after(lambda: _monitor(client, failure))
    os._exit(0)  # nothing to save, and a runtime's exit handlers can be slow


def python_command(path: list[str], function: str) -> list[str]:
    """The command that calls a function of this module, on that import path and unbuffered."""
    start = f"import sys; sys.path[:] = {path!r}; from {__name__} import {function}; {function}()"
    return [sys.executable, "-u", "-c", start]


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """Run a forked process's work. It must never return into its parent's stack."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _monitor(client: Connection, failure: Outcome | None) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    order: Order = client.recv()
    if failure:
        for _ in order.calls:
            client.send(failure)
        return
    with tempfile.TemporaryFile() as log:
        messages, sending = Pipe(duplex=False)
        if (worker := os.fork()) == 0:
            client.close()
            _exit_after(lambda: _start(order, sending.fileno(), log.fileno()))
        sending.close()
        with contextlib.suppress(OSError):
            os.setpgid(worker, worker)  # the worker does this too; either may come first
        try:
            _relay(order, worker, messages, client, log.fileno())
        finally:
            _signal(-worker, signal.SIGKILL)


def _relay(order: Order, worker: int, messages: Connection, client: Connection, log: int) -> None:
    """Pass on the worker's messages, each outcome with its own part of the log, until it ends."""
    seconds_left, logged, unfinished = math.inf, 0, len(order.calls)

    def send(outcome: Outcome, end: int | None = None) -> None:
        end = os.fstat(log).st_size if end is None else end
        start = max(logged, end - _LOG_BYTES)
        if outcome.ending in ("crash", "timeout") or unfinished == 1:
            _signal(-worker, signal.SIGKILL)  # first, so that nothing outlives the last outcome
        client.send(
            replace(outcome, log=os.pread(log, end - start, start).decode(errors="replace"))
        )

    while unfinished and seconds_left > 0:
        started = time.monotonic()
        ready = wait([messages, client], min(seconds_left, _STEP_SECONDS))
        if seconds_left < math.inf and not quiet.is_waiting(worker):  # for a race to end
            seconds_left -= time.monotonic() - started
        if client in ready:
            client.recv()  # raises if the client has hung up
            _signal(worker, signal.SIGINT)
        try:
            if messages not in ready:
                raise EOFError
            message, end = messages.recv()
        except (EOFError, OSError):
            # The pipe alone does not tell, since a child of the worker may still hold it open.
            pid, status = os.waitpid(worker, os.WNOHANG)
            if pid:
                ended = how_it_ended(os.waitstatus_to_exitcode(status))
                return send(Outcome("crash", detail=f"the process {ended}"))
            continue
        if isinstance(message, Outcome):
            send(message, end)
            logged, unfinished, seconds_left = end, unfinished - 1, math.inf
        elif message == _READY:
            seconds_left = order.timeout or math.inf
        else:
            client.send(message)
    if unfinished:
        _signal(worker, signal.SIGUSR1)  # prints where it is
        time.sleep(0.2)
        send(Outcome("timeout", detail=f"stopped after {order.timeout:g} s"))
    return None


def _signal(target: int, number: int) -> None:
    """A negative target is that process group."""
    with contextlib.suppress(OSError):
        os.kill(target, number)


def _start(order: Order, sending: int, log: int) -> None:
    """The arguments after `order` are file descriptors."""
    os.setpgid(0, 0)
    for stream in (1, 2):
        os.dup2(log, stream)
    if not order.spawn:
        _work(order, sending, log)
        return
    with tempfile.TemporaryFile() as handover:
        pickle.dump((order, sending, log), handover)
        handover.seek(0)
        for descriptor in (handover.fileno(), sending, log):
            os.set_inheritable(descriptor, True)
        command = python_command(order.path, "spawned_worker")
        os.execv(sys.executable, [*command, str(handover.fileno())])


def spawned_worker() -> None:
    with os.fdopen(int(sys.argv[1]), "rb") as handover:
        order, sending, log = pickle.load(handover)
    os.set_inheritable(sending, False)
    _exit_after(lambda: _work(order, sending, log))


def _work(order: Order, sending: int, log: int) -> None:
    import cloudpickle

    faulthandler.enable(2, all_threads=False)
    faulthandler.register(signal.SIGUSR1, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(order.folder)
    sys.path[:] = order.path
    importlib.invalidate_caches()
    for name, setting in order.variables.items():
        if setting is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = setting
    monitor = Connection(sending, readable=False)

    def send(message: object) -> None:
        with interrupts.scope():  # half a message would be unreadable
            monitor.send((message, os.fstat(log).st_size))

    def make(call: bytes) -> Any:
        quiet.give_way()
        for name in order.preload:  # a forked worker has them already
            importlib.import_module(name)
        send(_READY)
        return pickle.loads(call)()

    with interrupts.scope():
        for call in order.calls:
            try:
                outcome = attempt(
                    functools.partial(make, call), lambda item: send(Item(cloudpickle.dumps(item)))
                )
                outcome = replace(outcome, value=cloudpickle.dumps(outcome.value))
            except NeedsNewProcess:
                send(None)
                return
            except BaseException as error:
                outcome = Outcome("error", None, one_line(error), traceback.format_exc())
            os.write(log, outcome.log.encode(errors="backslashreplace"))
            send(replace(outcome, log="", error=None))
