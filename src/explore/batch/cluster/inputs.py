"""The files that a notebook needs on a worker, which shares no file system with the runner."""

import ast
import contextlib
import glob
import os
import re
import shlex
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from explore.batch.plan import Entry
from explore.errors import InputError

MAX_BYTES = 512 * 2**20  # for one notebook
MAX_FILES = 5000
_LONGEST_NAME = 300


class _TooMuch(Exception):
    pass


def find(entry: Entry, say: Callable[[str], None]) -> list[Path]:
    """Files and folders, by absolute path. What is only guessed at is dropped if it is too big."""
    found: dict[Path, int] = {}

    def add(path: Path) -> None:
        fuller, size = dict(found), sum(found.values())
        for each in _contents(path):
            if each not in fuller:
                fuller[each] = each.stat().st_size
                size += fuller[each]
            if len(fuller) > MAX_FILES or size > MAX_BYTES:
                raise _TooMuch
        found.update(fuller)

    limit = f"{MAX_BYTES >> 20} MiB or {MAX_FILES:,} files"
    for path in _declared(entry):
        try:
            add(path)
        except _TooMuch:
            raise InputError(
                f"{entry.name}: with {path}, its inputs are over {limit}, which is the most that "
                "is sent to a worker. Copy it there, and give a path that exists only there."
            ) from None
    for path in dict.fromkeys(_mentioned(entry)):
        try:
            add(path)
        except _TooMuch:
            say(f"{entry.name} mentions {path}, which is not sent: it would make over {limit}.")
    return list(found)


def absolute(path: Path) -> Path:
    """Without `..`, and with links left as they are, so that the worker's copy has its name."""
    return Path(os.path.normpath(path.absolute()))


def _contents(path: Path) -> Iterator[Path]:
    if path.is_file() or path.is_dir():
        yield path
    for folder, folders, files in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        shown = (Path(folder, name) for name in (*folders, *files) if not name.startswith("."))
        yield from (each for each in shown if each.is_file() or each.is_dir())


def _values(entry: Entry) -> Iterator[Any]:
    defaults = {name: parameter.default for name, parameter in entry.notebook.parameters.items()}
    waiting = list((defaults | entry.injected).values())
    for value in waiting:
        if isinstance(value, dict | list | tuple | set):
            waiting += value.values() if isinstance(value, dict) else value
        else:
            yield value


def _declared(entry: Entry) -> Iterator[Path]:
    paths = [entry.folder / value for value in _values(entry) if isinstance(value, Path)]
    paths += [wish.source for wish in entry.toolchain if isinstance(wish.source, Path)]
    for pattern in entry.notebook.needs.inputs:
        if not (matches := _matches(pattern, entry.folder)):
            raise InputError(f"{entry.name}: its input {pattern!r} fits no file in {entry.folder}.")
        paths += matches
    return map(absolute, paths)


def _matches(pattern: str, folder: Path) -> list[Path]:
    return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder, recursive=True))]  # noqa: PTH207


def _mentioned(entry: Entry) -> Iterator[Path]:
    """What text parameters name; and, in a user's notebook, what its code imports or names."""
    folder, notebook = absolute(entry.folder), entry.notebook
    texts = [value for value in _values(entry) if isinstance(value, str)]
    yield from _existing(texts if not notebook.shipped else filter(os.path.isabs, texts), folder)
    cells = [cell.source for cell in notebook.document.cells if cell.cell_type == "code"]
    sources, seen = [] if notebook.shipped else cells, set()
    for source in sources:
        # An absolute path in code is taken to mean the worker's own file.
        names = [name for name in _names_in(source) if not name.startswith(("/", "~"))]
        for path in _existing(names, folder):
            yield path
            if path not in seen and (path.suffix == ".py" or (path / "__init__.py").is_file()):
                seen.add(path)
                modules = [path] if path.is_file() else list(path.rglob("*.py"))
                sources += (module.read_text(errors="replace") for module in modules)


def _existing(names: Iterable[str], folder: Path) -> Iterator[Path]:
    for name in names:
        if 0 < len(name) <= _LONGEST_NAME and name.isprintable():
            with contextlib.suppress(OSError):
                path = absolute(folder / name)
                if path.exists():
                    paths = [path]
                elif "*" in name and re.search(r"\w", name) and "**" not in name:
                    paths = list(map(absolute, _matches(name, folder)))
                else:  # "shards/part_", to which the code adds the rest
                    paths = [path.parent] * (not name.startswith("/") and path.parent.is_dir())
                for each in paths:  # never the whole of the notebook's folder, nor .env or .ssh
                    parts = Path(os.path.relpath(each, folder)).parts
                    hidden = any(part.startswith(".") and part != ".." for part in parts)
                    if not folder.is_relative_to(each) and (name.startswith("/") or not hidden):
                        yield each


def _names_in(source: str) -> Iterator[str]:
    """Its strings, its imports as file names, and the words of its magics and shell commands."""
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(TransformerManager().transform_cell(source))
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Constant(str() as text):
                yield text
            case ast.Import(aliases):
                yield from (name for alias in aliases for name in _module_files(alias.name))
            case ast.ImportFrom(str() as module, _, 0):
                yield from _module_files(module)
            case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), call), arguments):
                texts = [str(a.value) for a in arguments if isinstance(a, ast.Constant)]
                for text in texts:
                    with contextlib.suppress(ValueError):
                        yield from shlex.split(text)
                if call == "run_cell_magic":
                    yield from _names_in(texts[-1])


def _module_files(module: str) -> tuple[str, str]:
    top = module.partition(".")[0]
    return f"{top}.py", top
