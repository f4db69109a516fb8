"""The files that a notebook needs on a worker, which shares no file system with the runner."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from explore.batch.cluster import file_references
from explore.batch.plans.plan import Entry
from explore.errors import InputError
from explore.runs.store import Execution

MAX_BYTES = 512 * 2**20  # for one notebook
MAX_FILES = 5000
_LONGEST_NAME = 300

_Named = tuple[str, list[Path]]  # a name or pattern, and what it stands for


class _TooMuch(Exception):
    pass


def find(entry: Entry, say: Callable[[str], None]) -> list[Path]:
    """The files and folders to send, by absolute path.

    Past the size limit, a declared input is an error. One that the code only mentions is left
    out, with a message through `say`.
    """
    found: dict[Path, int] = {}

    def add(paths: Iterable[Path]) -> None:
        """All of them or none, since a notebook would not notice that a pattern fits fewer."""
        new: dict[Path, int] = {}
        size = sum(found.values())
        for each in (each for path in paths for each in _contents(path)):
            if each not in found and each not in new:
                new[each] = each.stat().st_size
                size += new[each]
            if len(found) + len(new) > MAX_FILES or size > MAX_BYTES:
                raise _TooMuch
        found.update(new)

    limit = f"{MAX_BYTES >> 20} MiB or {MAX_FILES:,} files"
    for name, paths in _declared(entry):
        try:
            add(paths)
        except _TooMuch:
            raise InputError(
                f"{entry.name}: with {name}, its inputs are over {limit}, which is the most that "
                "is sent to a worker. Copy it there, and give a path that exists only there."
            ) from None
    for name, paths in _mentioned(entry):
        try:
            add(paths)
        except _TooMuch:
            say(f"{entry.name} mentions {name}, which is not sent: it would make over {limit}.")
    return list(found)


def absolute(path: Path) -> Path:
    """Without `..`, and with links left as they are, so that the worker's copy has its name."""
    return Path(os.path.normpath(path.absolute()))


def _can_be_sent(path: Path) -> bool:
    return path.is_file() or path.is_dir()


def _contents(path: Path) -> Iterator[Path]:
    if _can_be_sent(path):
        yield path
    for folder, folders, files in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        shown = (Path(folder, name) for name in (*folders, *files) if not name.startswith("."))
        yield from filter(_can_be_sent, shown)


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, dict | list | tuple | set):
            yield from _leaves(value.values() if isinstance(value, dict) else value)
        else:
            yield value


def _declared(entry: Entry) -> Iterator[_Named]:
    defaults = {name: parameter.default for name, parameter in entry.notebook.parameters.items()}
    values = _leaves((defaults | entry.injected).values())
    paths = [entry.folder / value for value in values if isinstance(value, Path)]
    paths += [
        requested.source for requested in entry.toolchain if isinstance(requested.source, Path)
    ]
    yield from ((str(path), [absolute(path)]) for path in paths)
    for pattern in entry.notebook.needs.inputs:
        if not (matches := _matches(pattern, entry.folder)):
            raise InputError(f"{entry.name}: its input {pattern!r} fits no file in {entry.folder}.")
        yield pattern, matches


def _matches(pattern: str, folder: Path) -> list[Path]:
    """The paths that fit `pattern`. It stops once more than `MAX_FILES` of them would be sent."""
    home, matches, counted = absolute(folder), [], set()
    for name in glob.iglob(pattern, root_dir=folder, recursive=True):  # noqa: PTH207 (skips hidden files)
        matches.append(path := absolute(folder / name))
        if _can_be_sent(path) and not home.is_relative_to(path):
            counted.add(path)
        if len(counted) > MAX_FILES:
            break
    return matches


def _mentioned(entry: Entry) -> Iterator[_Named]:
    """The files named by text parameters, and those that a user's notebook imports or names."""
    folder, notebook = absolute(entry.folder), entry.notebook
    for text in _leaves(entry.injected.values()):
        if isinstance(text, str) and (text.startswith("/") or not notebook.shipped):
            yield text, _meant(text, folder)
    if notebook.shipped:
        return
    roots, modules = {folder}, set()  # any folder that is named may be on sys.path
    seen: set[str] = set()
    sources = [cell.source for cell in notebook.document.cells if cell.cell_type == "code"]
    while sources:
        named, imported = file_references.in_source(sources.pop())
        # An absolute path in code is taken to mean the worker's own file.
        named = [name for name in named if not name.startswith(("/", "~")) and _could_be_path(name)]
        roots |= {
            absolute(folder / name) for name in named if os.access(f"{folder / name}/.", os.R_OK)
        }
        modules |= set(imported)
        places = (root / file for root in roots for top in modules for file in (f"{top}.py", top))
        meant = {name: _meant(name, folder) for name in named if name not in seen}
        meant |= {
            str(path): [path]
            for path in places
            if str(path) not in seen
            and os.access(path, os.R_OK)
            and not folder.is_relative_to(path)
        }
        seen |= set(meant)
        for name, paths in meant.items():
            yield name, paths
            sources += (source for path in paths for source in file_references.code_of(path))


def _could_be_path(name: str) -> bool:
    return 0 < len(name) <= _LONGEST_NAME and name.isprintable()


def _meant(name: str, folder: Path) -> list[Path]:
    """The paths that `name` may mean, but never the notebook's whole folder or a hidden file."""
    if not _could_be_path(name):
        return []
    path = absolute(folder / name)
    if os.access(path, os.R_OK):
        paths = [path]
    elif "*" in name:
        paths = _matches(name, folder) if re.search(r"\w", name) else []
    else:  # a file that the notebook will write, or a name that it will complete
        has_folder = not name.startswith("/") and os.access(path.parent, os.R_OK)
        paths = [path.parent] if has_folder else []
    hidden = not name.startswith("/") and re.search(r"(^|/)\.[^./]", name)
    return [each for each in paths if not hidden and not folder.is_relative_to(each)]


def with_advice(execution: Execution) -> Execution:
    """A file that was not sent is the likeliest cause of these two errors on a worker."""
    failure = execution.failure
    if not (failure and failure.message.startswith(("FileNotFoundError", "ModuleNotFoundError"))):
        return execution
    advice = "If the runner has that file, list it under explore.inputs in the notebook's metadata."
    return replace(execution, failure=replace(failure, message=f"{failure.message}. {advice}"))
