"""The process that executes a notebook's cells: ipykernel, seeded, and with limits on its output.

Its guard starts it. It gives way to races, and leaves notes for the runner in a scratch folder.
Reads `_log_traceback` and `_exception` of an asyncio task, as seen in Python 3.11 to 3.13.
"""

import asyncio
import contextlib
import faulthandler
import json
import os
import random
import signal
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from explore import quiet, secrets
from explore.batch.kernels import guard, imported_packages
from explore.errors import one_line
from explore.host import SEED_VARIABLE
from explore.seeding import seed_libraries

HEAD_CHARACTERS = 900_000
TAIL_CHARACTERS = 100_000
DISPLAYED_CHARACTERS = 30_000_000  # of pictures, and again of anything else
_LEAST_CHARACTERS = 1000  # each output counts as this many, which limits their number too
_OUTPUTS = ("display_data", "update_display_data", "execute_result")


def main() -> None:
    scratch = Path(sys.argv.pop(1))
    guard.die_with_parent()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    stack = os.open(scratch / guard.STACK_FILE, os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack)
    seed = int(os.environ[SEED_VARIABLE]) % 2**32
    seed_libraries(seed)
    os.environ[quiet.BATCH_VARIABLE] = str(os.getpid())
    quiet.give_way()

    from ipykernel.kernelapp import IPKernelApp

    # As in JupyterLab, modules beside the notebook can be imported. Python was started without
    # that folder on its path, so that nothing there could shadow the kernel's own imports.
    packages = (i for i, entry in enumerate(sys.path) if entry.endswith("-packages"))
    sys.path.insert(next(packages, 0), "")
    app: Any = IPKernelApp.instance()
    app.initialize()
    # IPython's own `exit` lets the following cells run, and forgets the status.
    app.shell.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)
    events = app.shell.events

    tasks: set[Any] = set()  # of asyncio: those that may yet raise, or that raised unnoticed

    def forget_if_harmless(task: Any) -> None:  # at once, since a task holds on to its result
        if task.done() and not task._log_traceback:
            tasks.discard(task)

    def tracked(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        tasks.add(task := asyncio.Task(coroutine, loop=loop, **options))
        task.add_done_callback(forget_if_harmless)
        return task

    def before_first_cell(_: object) -> None:
        events.unregister("pre_run_cell", before_first_cell)
        random.seed(seed)  # not sooner: IPython draws from it for its banner
        asyncio.get_running_loop().set_task_factory(tracked)

    variables = secrets.in_environment()

    def leave_notes() -> None:
        variables.update(secrets.in_environment())  # a cell may have loaded a .env file
        for task in list(tasks):
            forget_if_harmless(task)
        raised = sorted(one_line(task._exception) for task in tasks if task.done())
        notes = {**imported_packages.note(), "variables": list(variables), "unawaited": raised}
        with contextlib.suppress(OSError):
            (scratch / "notes.tmp").write_text(json.dumps(notes))
            (scratch / "notes.tmp").replace(scratch / guard.NOTES_FILE)

    raised_in_threads: list[threading.ExceptHookArgs] = []

    def note_what_a_thread_raised(raised: threading.ExceptHookArgs) -> None:
        threading.__excepthook__(raised)  # at once, since the cell may wait for it and never end
        raised_in_threads.append(raised)

    threading.excepthook = note_what_a_thread_raised

    def show_what_threads_raised() -> None:  # as the cell's own, which the runner then fails
        while raised_in_threads:
            kind, error, trace, _ = raised_in_threads.pop(0)
            if kind is not SystemExit:
                app.shell.showtraceback((kind, error, trace), tb_offset=0)

    for limit in (DisplayLimit(app.session), PrintLimit(sys.stdout), PrintLimit(sys.stderr)):
        events.register("post_execute", limit.end_cell)
    events.register("pre_run_cell", before_first_cell)
    events.register("pre_execute", quiet.give_way)
    events.register("post_execute", leave_notes)
    events.register("post_execute", show_what_threads_raised)
    app.start()


class PrintLimit:
    """Takes over a stream's `write`, and passes on the first and the last lines of each cell."""

    def __init__(self, stream: Any) -> None:
        self._write, stream.write = stream.write, self.write
        self._sent, self._held, self._tail = 0, 0, ""

    def write(self, text: str) -> int:
        if not self._held and self._sent + len(text) <= HEAD_CHARACTERS:
            self._sent += len(text)
            return int(self._write(text))
        # Only whole lines are kept, so that no secret is cut where it could not be recognized.
        fitting = 0 if self._held else text.rfind("\n", 0, HEAD_CHARACTERS - self._sent) + 1
        if fitting:
            self._write(text[:fitting])
        self._held += len(text) - fitting
        self._tail += text[max(fitting, len(text) - TAIL_CHARACTERS) :]
        if len(self._tail) > 2 * TAIL_CHARACTERS:
            self._tail = self._tail[-TAIL_CHARACTERS:]
        return len(text)

    def end_cell(self) -> None:
        tail = self._tail
        if self._held > TAIL_CHARACTERS:
            tail = tail[-TAIL_CHARACTERS:].partition("\n")[2]
            tail = f"\n[{self._held - len(tail):,} characters are left out here.]\n{tail}"
        if tail:
            self._write(tail)
        self._sent, self._held, self._tail = 0, 0, ""


class DisplayLimit:
    """Takes over a session's `send`, and leaves out each output that a cell has no room for.

    A record is never left out. Pictures have room of their own, which other outputs cannot use up.
    """

    def __init__(self, session: Any) -> None:
        self._send, session.send = session.send, self.send
        self._used, self._left_out = Counter[bool](), 0

    def send(self, stream: Any, message: Any, content: Any = None, *rest: Any, **named: Any) -> Any:
        is_whole = isinstance(message, dict)  # or else it is the type of a message to be made
        kind, body = (message["msg_type"], message["content"]) if is_whole else (message, content)
        if kind == "clear_output":
            self._used.clear()
        elif kind in ("error", "execute_reply") and "evalue" in body:
            body["evalue"] = secrets.abridged(body["evalue"])
            body["traceback"] = list(map(secrets.abridged, body["traceback"]))
        elif kind in _OUTPUTS and not self._has_room(kind, body["data"]):
            self._left_out += 1
            return None
        return self._send(stream, message, content, *rest, **named)

    def _has_room(self, kind: str, data: dict[str, Any]) -> bool:
        if any(form.startswith("application/vnd.explore.") for form in data):
            return True
        parts = (p if isinstance(p, str | bytes) else repr(p) for p in data.values())
        size = max(_LEAST_CHARACTERS, sum(map(len, parts)))
        if kind == "update_display_data":  # it takes the place of an earlier one
            return size <= DISPLAYED_CHARACTERS
        is_picture = any(form.startswith("image/") for form in data)
        if has_room := self._used[is_picture] + size <= DISPLAYED_CHARACTERS:
            self._used[is_picture] += size
        return has_room

    def end_cell(self) -> None:
        if self._left_out:
            print(f"[This cell displays too much. Outputs left out: {self._left_out:,}.]")
        self._used, self._left_out = Counter(), 0


if __name__ == "__main__":
    main()
