"""The runner's handle on one guarded kernel: start it, stop it, and learn how it died."""

import contextlib
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from explore import secrets
from explore.batch import guard, imported_packages
from explore.batch.store import Status
from explore.errors import how_it_ended

_LONGEST_SOCKET_FOLDER = 60  # a socket's whole path may have only about 100 bytes
_LOG_CHARACTERS = 2000
_CELL_FILE = re.compile(r'File "[^"\n]*ipykernel_\d+/\d+\.py"')


class _OnePython(KernelSpecManager):
    """Whatever kernel a notebook names, and whatever specs are installed, run this one Python."""

    def __init__(self, python: Path, scratch: Path) -> None:
        super().__init__()
        self._python, self._scratch = python, scratch

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        launch = [str(self._python), "-P", "-m", guard.__name__, str(self._scratch)]
        return KernelSpec(argv=[*launch, "-f", "{connection_file}"], language="python")


class Supervisor:
    """`stop` may be called from any thread, and before the kernel has started."""

    def __init__(self) -> None:
        self.stopped: Status | None = None
        self._lock = threading.RLock()  # a signal handler may call `stop` during `stop`
        self._lifeline: int | None = None

    def stop(self, reason: Status) -> None:
        with self._lock:
            self.stopped = self.stopped or reason
            if self._lifeline is not None:
                os.write(self._lifeline, guard.STOP)

    @contextlib.contextmanager
    def launch(
        self, python: Path, folder: Path, variables: Mapping[str, str]
    ) -> Iterator[tuple[AsyncKernelManager, dict[str, Any]]]:
        """Yields a kernel manager, and the arguments to start its kernel with."""
        too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_FOLDER
        with contextlib.ExitStack() as stack:
            scratch = tempfile.TemporaryDirectory("", "explore-", "/tmp" if too_long else None)
            self._scratch = Path(stack.enter_context(scratch))
            log = stack.enter_context((self._scratch / "log.txt").open("wb"))
            listening, self._lifeline = os.pipe()
            stack.callback(self._close, listening)
            if self.stopped:
                self.stop(self.stopped)
            manager = AsyncKernelManager(
                kernel_spec_manager=_OnePython(python, self._scratch),
                transport="ipc",  # kernels that start together race for TCP ports
                ip=str(self._scratch / "kernel"),
                connection_file=str(self._scratch / "connection.json"),
            )
            # So that `!python` and `!pip` mean this environment's, even if it is not activated.
            ours = dict.fromkeys(str(Path(each).parent) for each in (python, sys.executable))
            path = os.pathsep.join([*ours, *os.get_exec_path()])
            environment = {**variables, "PATH": path}
            environment.pop("MPLBACKEND", None)  # any but the inline one loses the figures
            streams = {"stdin": listening, "stdout": log, "stderr": log}
            yield manager, {"cwd": str(folder), "env": environment, **streams}

    def _close(self, listening: int) -> None:
        with self._lock:
            for descriptor in filter(None, (self._lifeline, listening)):
                os.close(descriptor)
            self._lifeline = None

    @contextlib.contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """Stop the kernel after `seconds`. Up to as long again may be spent paused for races."""
        done = threading.Event()

        def watch() -> None:
            spent = {False: 0.0, True: 0.0}
            last = time.monotonic()
            while max(spent.values()) < seconds:
                if done.wait(0.1):
                    return
                now = time.monotonic()
                spent[(self._scratch / guard.PAUSED_FILE).exists()] += now - last
                last = now
            self.stop("timeout")

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def ending(self) -> str | None:
        """How the kernel ended, if it has."""
        status = self._read(guard.STATUS_FILE)
        return how_it_ended(int(status)) if status else None

    def versions(self, at_start: Mapping[str, str]) -> dict[str, str]:
        return imported_packages.versions(self._read(guard.IMPORTS_FILE), at_start)

    def last_words(self) -> str:
        """The notebook's frames at a crash or a stop; failing that, the kernel's own log."""
        threads = re.split(r"\n\n+", self._read(guard.STACK_FILE))
        running = next((stack for stack in threads if _CELL_FILE.search(stack)), None)
        if running is None:
            return secrets.masked(self._read("log.txt"))[-_LOG_CHARACTERS:]
        frames = [line.strip() for line in running.splitlines() if line.startswith("  File")]
        outermost = max(index for index, frame in enumerate(frames) if _CELL_FILE.search(frame))
        ours = [_CELL_FILE.sub("A cell", frame) for frame in frames[: outermost + 1]]
        return "\n".join(["Innermost call first:", *ours])

    def _read(self, name: str) -> str:
        try:
            return (self._scratch / name).read_text(errors="replace").strip()
        except OSError:
            return ""
