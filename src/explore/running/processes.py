"""Running calls in processes of their own, forked from one that has the toolchain imported."""

import atexit
import collections
import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from explore import validate
from explore.errors import how_it_ended, one_line
from explore.running import interrupts
from explore.running.fork_server import Item, Order, python_command
from explore.running.outcomes import INTERRUPTED, Call, Outcome

# On macOS, Metal's compiler service fails in a process that was forked without an exec.
SPAWN = sys.platform == "darwin"
_GRACE_SECONDS = 1.0  # for an interrupted call to hand over what it has finished


@dataclass(frozen=True)
class Isolation:
    """How calls run in other processes."""

    jobs: int = 1  # processes at once
    timeout: float | None = None  # seconds for each call, not counting `preload`
    preload: Sequence[str] = ()  # modules that are imported once; on macOS, in each process
    variables: Mapping[str, str] = field(default_factory=dict)  # set before they are

    def __post_init__(self) -> None:
        validate.whole_number("jobs", self.jobs, 1)
        if self.timeout is not None:
            validate.timeout(self.timeout)


class _Server:
    def __init__(self, isolation: Isolation) -> None:
        self._preload, self._variables = list(isolation.preload), dict(isolation.variables)
        self._environment = dict(os.environ)
        self._control, theirs = socket.socketpair()
        command = python_command(_import_path(), "main")
        with theirs:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno()), *([] if SPAWN else self._preload)],
                pass_fds=[theirs.fileno()],
                env=self._environment | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )

    def start(self, calls: list[bytes], timeout: float | None) -> Connection:
        """Begin one process. Its outcomes arrive on the connection, and closing that kills it."""
        changed = {
            name: os.environ.get(name)
            for name in {*os.environ, *self._environment} - set(self._variables)
            if os.environ.get(name) != self._environment.get(name)
        }
        ours, theirs = socket.socketpair()
        connection = Connection(ours.detach())
        # If sending fails, so does reading the reply, which says why. It waits for a slow preload.
        with contextlib.suppress(ConnectionError), interrupts.breakable():
            with theirs:
                socket.send_fds(self._control, [b"!"], [theirs.fileno()])
            place = (str(Path.cwd()), _import_path(), changed)
            connection.send(Order(calls, timeout, *place, SPAWN, self._preload))
        return connection

    def receive(self, connection: Connection) -> Outcome | Item | None:
        """The next message. None means that the remaining calls need a new process."""
        try:
            message: Outcome | Item | None = connection.recv()
        except (EOFError, OSError):
            try:
                ended = how_it_ended(self.process.wait(timeout=1))
            except subprocess.TimeoutExpired:
                return Outcome("crash", detail="the process that watched this case died")
            return Outcome("crash", detail=f"the process that imports the toolchain {ended}")
        return message

    def close(self) -> None:
        self._control.close()
        self.process.kill()
        self.process.wait()


_servers: dict[tuple[Any, ...], _Server] = {}
_servers_lock = threading.Lock()


def _server(isolation: Isolation) -> _Server:
    key = (os.getpid(), SPAWN, *isolation.preload, *sorted(isolation.variables.items()))
    with _servers_lock:
        if key in _servers and _servers[key].process.poll() is not None:
            _servers.pop(key).close()
        if key not in _servers:
            _servers[key] = _Server(isolation)
        return _servers[key]


@atexit.register
def close_servers() -> None:
    for key in [key for key in _servers if key[0] == os.getpid()]:
        _servers.pop(key).close()


def _import_path() -> list[str]:
    return [str(entry) for entry in sys.path]


@dataclass
class _Process:
    server: _Server
    remaining: list[int]  # the indices of its calls, of which the first is under way
    items: list[bytes] = field(default_factory=list)  # what that one has yielded


def run(
    calls: Sequence[Call], isolation: Isolation, batches: Sequence[Sequence[int]] | None
) -> Generator[tuple[int, Outcome], None, None]:
    """Each call's index and outcome, as they end. Closing the iterator kills those under way.

    After a call that kills its process or runs out of time, its batch goes on in a new one.
    """
    from explore.running.shipping import pack

    singly = [[index] for index in range(len(calls))]
    waiting = collections.deque(list(batch) for batch in batches or singly if batch)
    running: dict[Any, _Process] = {}
    try:
        while waiting or running:
            while waiting and len(running) < isolation.jobs and not interrupts.requested():
                process = _Process(_server(isolation), waiting.popleft())
                packed = [pack(calls[index]) for index in process.remaining]
                running[connection := process.server.start(packed, isolation.timeout)] = process
                if interrupts.requested():  # its order may be half sent
                    del running[connection]
                    connection.close()
            if interrupts.requested():
                yield from _stop(running)
                return
            ready: list[Any] = []
            with interrupts.breakable():
                ready = wait(list(running))
            for sender in ready:
                process = running[sender]
                yield from _read(sender, running)
                if sender not in running and process.remaining:
                    waiting.appendleft(process.remaining)
    finally:
        for connection in running:
            connection.close()


def _read(connection: Any, running: dict[Any, _Process]) -> list[tuple[int, Outcome]]:
    """Take one message. A process that will send no more is taken out of `running`."""
    process = running[connection]
    message = process.server.receive(connection)
    if isinstance(message, Item):
        process.items.append(message.pickled)
        return []
    ended = [(process.remaining.pop(0), _unpacked(message, process.items))] if message else []
    process.items = []
    if message and message.ending == "interrupted":
        interrupts.request()
    if not (message and message.ending in ("returned", "error") and process.remaining):
        del running[connection]
        connection.close()
    return ended


def _stop(running: dict[Any, _Process]) -> Generator[tuple[int, Outcome], None, None]:
    """Pass the interrupt on, so that a sweep inside a call can return its finished cases."""
    for connection in running:
        with contextlib.suppress(OSError):
            connection.send(None)
    deadline = time.monotonic() + _GRACE_SECONDS
    while running and (left := deadline - time.monotonic()) > 0:
        for connection in wait(list(running), left):
            # A process that the interrupt itself has killed is no finding.
            yield from (e for e in _read(connection, running) if e[1].ending != "crash")
    for process in running.values():
        yield process.remaining[0], _unpacked(INTERRUPTED, process.items)


def _unpacked(outcome: Outcome, items: list[bytes]) -> Outcome:
    try:
        value = outcome.value and pickle.loads(outcome.value)
        return replace(outcome, value=list(map(pickle.loads, items)) if items else value)
    except Exception as error:
        return Outcome("error", detail=f"its return value is unreadable: {one_line(error)}")
