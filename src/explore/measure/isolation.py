"""Running functions in processes of their own, forked from one that has the toolchain imported."""

import atexit
import contextlib
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from explore import secrets
from explore.errors import how_it_ended, one_line
from explore.measure.fork_server import Reply, Request, python_command
from explore.measure.shipping import pack

# On macOS, Metal's compiler service fails in a process that was forked without an exec.
SPAWN = sys.platform == "darwin"


class _Server:
    def __init__(self, preload: Sequence[str], variables: Mapping[str, str]) -> None:
        self._preload, self._variables = list(preload), dict(variables)
        self._environment = dict(os.environ)
        self._control, theirs = socket.socketpair()
        command = python_command(_import_path(), "main")
        with theirs:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno()), *([] if SPAWN else preload)],
                pass_fds=[theirs.fileno()],
                env=self._environment | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )

    def start(self, call: bytes, timeout: float | None) -> Connection:
        """Begin one case. Its `Reply` arrives on the connection; closing that ends the case."""
        changed = {
            name: os.environ.get(name)
            for name in {*os.environ, *self._environment} - set(self._variables)
            if os.environ.get(name) != self._environment.get(name)
        }
        ours, theirs = socket.socketpair()
        connection = Connection(ours.detach())
        with contextlib.suppress(ConnectionError):  # then reading the reply fails, and says why
            with theirs:
                socket.send_fds(self._control, [b"!"], [theirs.fileno()])
            place = (str(Path.cwd()), _import_path(), changed)
            connection.send(Request(call, timeout, *place, SPAWN, self._preload))
        return connection

    def finish(self, connection: Connection) -> Reply:
        with connection:
            try:
                reply: Reply = connection.recv()
            except (EOFError, ConnectionError):
                try:
                    ended = how_it_ended(self.process.wait(timeout=1))
                except subprocess.TimeoutExpired:
                    return Reply("crash", detail="the process that watched this case died")
                return Reply("crash", detail=f"the process that imports the toolchain {ended}")
        return replace(reply, log=secrets.masked(reply.log))

    def close(self) -> None:
        self._control.close()
        self.process.kill()
        self.process.wait()


_servers: dict[tuple[Any, ...], _Server] = {}


def _server(preload: Sequence[str], variables: Mapping[str, str]) -> _Server:
    key = (os.getpid(), SPAWN, tuple(preload), tuple(sorted(variables.items())))
    if key in _servers and _servers[key].process.poll() is not None:
        _servers.pop(key).close()
    if key not in _servers:
        _servers[key] = _Server(preload, variables)
    return _servers[key]


@atexit.register
def close_servers() -> None:
    for key in [key for key in _servers if key[0] == os.getpid()]:
        _servers.pop(key).close()


def _import_path() -> list[str]:
    return [str(entry) for entry in sys.path]


def run_isolated(
    calls: Sequence[Callable[[], Any]],
    *,
    jobs: int = 1,
    timeout: float | None = None,
    preload: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
) -> Generator[tuple[int, Reply, Any], None, None]:
    """Run each call in a new process, `jobs` at a time. Yields (index, reply, value) as they end.

    The modules in `preload` are imported once (on macOS, in each process), with the environment
    `variables` set. That is not part of a call's `timeout`, which is in seconds. Closing the
    iterator kills the calls that are still running.
    """
    running: dict[Any, tuple[int, _Server]] = {}
    waiting = list(enumerate(calls))[::-1]
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                index, call = waiting.pop()
                packed, server = pack(call), _server(preload, variables or {})
                running[server.start(packed, timeout)] = index, server
            connection: Any
            for connection in wait(list(running)):
                index, server = running.pop(connection)
                yield index, *_unpack(server.finish(connection))
    finally:
        for connection in running:
            connection.close()


def _unpack(reply: Reply) -> tuple[Reply, Any]:
    try:
        return reply, pickle.loads(reply.value) if reply.value else None
    except Exception as error:
        return Reply("error", detail=f"its return value is unreadable: {one_line(error)}"), None
