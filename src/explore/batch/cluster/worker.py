"""A notebook's trip to a Dask worker: packed with its files, and run in a mirror of their folders.

Reads `Worker.state.tasks` and the nanny's `pre-spawn-environ`, as seen in distributed 2026.11.
"""

import ast
import contextlib
import functools
import glob
import itertools
import json
import os
import pickle
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from explore import host
from explore.batch.plans.parameters import mapped
from explore.batch.plans.plan import Entry
from explore.batch.runner import ThisMachine
from explore.errors import InputError
from explore.runs import store
from explore.runs.store import Executed, Execution

MAX_BYTES = 512 * 2**20  # for one notebook
MAX_FILES = 5000
_stopped: set[str] = set()  # the keys of tasks that the runner has asked to stop


def inputs_of(entry: Entry) -> list[Path]:
    """What is sent: `Path` parameters, local wheels, declared inputs and imported modules."""
    sizes: dict[Path, int] = {}
    total = 0
    for named in itertools.chain(_declared(entry), _imported(entry)):
        for path in _contents(_absolute(named)):
            if path not in sizes:
                sizes[path] = path.stat().st_size
                total += sizes[path]
            if len(sizes) > MAX_FILES or total > MAX_BYTES:
                raise InputError(
                    f"{entry.name}: with {named}, its inputs are over {MAX_BYTES >> 20} MiB or "
                    f"{MAX_FILES:,} files, which is the most that is sent to a worker. Copy it "
                    "there, and give a path that exists only there."
                )
    return list(sizes)


def _absolute(path: Path) -> Path:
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


def _declared(entry: Entry) -> Iterator[Path]:
    defaults = {name: parameter.default for name, parameter in entry.notebook.parameters.items()}
    paths: list[Path] = []
    mapped(
        [defaults | entry.injected, [each.source for each in entry.toolchain]], Path, paths.append
    )
    yield from (entry.folder / path for path in paths)
    for pattern in entry.notebook.needs.inputs:
        matches = glob.iglob(pattern, root_dir=entry.folder, recursive=True)  # noqa: PTH207 (skips hidden files)
        if (first := next(matches, None)) is None:
            raise InputError(f"{entry.name}: its input {pattern!r} fits no file in {entry.folder}.")
        yield from (entry.folder / name for name in itertools.chain([first], matches))


def _imported(entry: Entry) -> Iterator[Path]:
    """The modules that a user's notebook imports from beside it, and those that they import."""
    if entry.notebook.shipped:
        return
    folder = _absolute(entry.folder)
    roots, modules, seen = {folder}, set[str](), set[Path]()
    sources = [cell.source for cell in entry.notebook.document.cells if cell.cell_type == "code"]
    while sources:
        for node in _nodes(sources.pop()):
            match node:
                case ast.Import(aliases):
                    modules |= {alias.name.partition(".")[0] for alias in aliases}
                case ast.ImportFrom(str() as module, _, 0):
                    modules.add(module.partition(".")[0])
                case ast.Call(
                    ast.Attribute(ast.Attribute(ast.Name("sys"), "path")),
                    [*_, ast.Constant(str() as root)],
                ) if not root.startswith("/"):  # an absolute one means the worker's own folder
                    roots.add(_absolute(folder / root))
        places = {root / name for root in roots for top in modules for name in (top, f"{top}.py")}
        for place in sorted(places - seen):
            code = [path for path in _contents(place) if path.suffix == ".py" and path.is_file()]
            # A folder that is no package may only share its name with an installed one.
            yield from [place] if (place / "__init__.py").is_file() else code
            sources += (path.read_text(encoding="utf-8-sig", errors="replace") for path in code)
        seen |= places


def _nodes(source: str) -> Iterator[ast.AST]:
    from IPython.core.inputtransformer2 import TransformerManager

    body = source.partition("\n")[2] if source.startswith("%%") else source
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(TransformerManager().transform_cell(body))
        yield from ast.walk(tree)


@dataclass(frozen=True)
class Parcel:
    """All that a worker needs. Paths are the runner's."""

    key: str  # of its task
    entry: Entry
    pending: Execution
    files: dict[Path, tuple[bytes, int] | None]  # contents and mode; None for a folder
    slots: int  # how many notebooks share the worker's cores
    folder: Path  # where the kernel starts


def pack(key: str, entry: Entry, pending: Execution, inputs: list[Path], slots: int) -> bytes:
    """Pickled here, since Dask would search a `Parcel` for futures and take it apart."""
    files = {
        path: (path.read_bytes(), path.stat().st_mode & 0o777) if path.is_file() else None
        for path in inputs
    }
    return pickle.dumps(Parcel(key, entry, pending, files, slots, _absolute(entry.folder)))


def idle_devices(declared: Sequence[str]) -> dict[str, str]:
    """Those of its `declared` devices that are present but that no library can use, with why."""
    return {
        kind: host.obstacle(kind) or ""
        for kind in declared
        if kind in host.devices()
        if all(host.obstacle(kind, library) for library in ("torch", "cupy", "jax"))
    }


def stop(key: str) -> None:
    _stopped.add(key)  # it may not have begun yet


def work(pickled: bytes) -> bytes:
    """Run a `Parcel`. Returns its `Executed`, pickled too, and without this host's secrets."""
    import distributed

    parcel: Parcel = pickle.loads(pickled)
    worker = distributed.get_worker()
    with (
        # Dask removes that folder if the worker is killed.
        tempfile.TemporaryDirectory(prefix="explore-", dir=worker.local_directory) as scratch,
        ThisMachine(1, print, inherited=_without_the_nannys_settings()) as machine,
        ThreadPoolExecutor(1) as pool,
    ):
        root = Path(scratch).resolve() / "files"
        entry = _unpack(parcel, root)
        (pending,) = machine.expect([entry], [parcel.pending])
        pending = replace(pending, threads=max(1, host.cores() // parcel.slots))
        reports: list[Executed] = []
        running = pool.submit(machine.execute, [(entry, pending)], reports.append)
        while not running.done():
            if _is_abandoned(worker, parcel.key):
                machine.stop()
            wait([running], 0.5)
    _stopped.discard(parcel.key)
    running.result()
    return pickle.dumps(_unmirrored(reports[-1].without_secrets(), root))


def _without_the_nannys_settings() -> dict[str, str]:
    """The environment, less Dask's settings that limit libraries to one thread and slow malloc."""
    import dask.config

    theirs = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    return {name: value for name, value in os.environ.items() if value != str(theirs.get(name))}


def _is_abandoned(worker: Any, key: str) -> bool:
    """Dask cannot stop a task. It only marks it, when the runner or the scheduler is gone."""
    state = getattr(worker.state.tasks.get(key), "state", "cancelled")
    return key in _stopped or state == "cancelled" or worker.status.name in ("closing", "closed")


def _unpack(parcel: Parcel, root: Path) -> Entry:
    """Each file keeps its whole path under `root`, so relative paths mean what they did."""

    def mirror(path: Path) -> Path:
        return root.joinpath(*_absolute(path).parts[1:])

    for path, content in {parcel.folder: None, **parcel.files}.items():
        (mirror(path).parent if content else mirror(path)).mkdir(parents=True, exist_ok=True)
        if content:
            mirror(path).write_bytes(content[0])
            mirror(path).chmod(content[1])

    def if_sent(path: str | Path) -> str | Path:
        was_sent = Path(path).is_absolute() and _absolute(Path(path)) in parcel.files
        return type(path)(mirror(Path(path))) if was_sent else path

    moved = functools.partial(mapped, kind=str | Path, change=if_sent)
    entry, notebook = parcel.entry, parcel.entry.notebook
    defaults = {n: p.default for n, p in notebook.parameters.items() if isinstance(p.default, Path)}
    rewritten = {name: moved(value) for name, value in defaults.items() if moved(value) != value}
    return replace(
        entry,
        notebook=replace(notebook, shipped=False, path=mirror(parcel.folder) / notebook.path.name),
        injected=rewritten | moved(entry.injected),
        toolchain=tuple(replace(each, source=moved(each.source)) for each in entry.toolchain),
    )


def _unmirrored(executed: Executed, root: Path) -> Executed:
    """Turn the worker's temporary paths back into the runner's, which are the same in every run."""

    def restored(value: Any) -> Any:
        return json.loads(json.dumps(value).replace(json.dumps(str(root))[1:-1], ""))

    stored = restored(store.to_dict(executed.execution))
    if (failure := stored["failure"]) and re.match("(File|Module)NotFound", failure["message"]):
        failure["message"] += ". To send a file, add it to the notebook's explore.inputs metadata."
    return Executed(store.from_dict(stored), restored(executed.document))
