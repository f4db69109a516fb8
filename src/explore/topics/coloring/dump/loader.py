"""`load_dump`: finding the modules in an `--xla_dump_to` folder, and reading each."""

import contextlib
import functools
import gzip
import os
import re
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from explore.errors import InputError
from explore.files import decode
from explore.topics.coloring.assignment import CPU_DUMP, Assignment, Recipe
from explore.topics.coloring.dump import proto_format, text_format
from explore.topics.coloring.dump.requests import DumpedFlags
from explore.topics.coloring.dump.text_format import DamagedError

MAX_FILE_BYTES = 256 * 2**20

_MODULE_FILE = re.compile(
    r"(?P<module>.+?)\.(?:(?:sm_\d+\.\w+?_|gfx\w+?_)?(?P<platform>[cg]pu)_)?"
    r"(?P<part>(?:after|before)_optimizations.*?|debug_options|config\.pbtxt)(?:\.gz)?"
)
_PROTO = "after_optimizations.hlo.pb"
_TEXT = "after_optimizations-buffer-assignment.txt"
_VALUES = "after_optimizations-buffer-assignment-values.txt"
_LIVE_RANGES = "after_optimizations-live-range.txt"
_HLO = "after_optimizations.txt"
_SOURCE = "before_optimizations.hlo.pb"
# The files of flags, and what follows in each the flags that matter here. Those that differ from
# their defaults are listed in XLA's own order, and xla_dump_to always does differ.
_FLAGS = {"config.pbtxt": r"(?s)debug_options \{.*[\r\n]\}", "debug_options": "xla_dump_to:"}
_HOW_TO_DUMP = "Run the job with XLA_FLAGS='--xla_dump_to=FOLDER --xla_dump_hlo_as_proto'."

Files = dict[str, Path]  # one module's, by the end of their names


class Dump(dict[str, Assignment]):
    """Modules by name. `unreadable` has the others, each with what is wrong with it."""

    unreadable: Mapping[str, str] = {}
    recipe: Recipe | None = None


def load_dump(path: str | os.PathLike[str]) -> Dump:
    """Read the modules that XLA dumped, as a dict by module name. This needs no compiler.

    Modules that share a name keep their number, as in `module_0007.jit_step`. If only a part
    of a folder can be read, `audit` gives an `error` for each module that is damaged or cut short.

    Args:
        path: An `--xla_dump_to` folder, a folder of such folders, or any one file of a module.
    """
    place = Path(path).expanduser()
    if not os.fspath(path) or not (place.is_dir() or place.is_file()):
        raise InputError(f"There is no file or folder {os.fspath(path)!r}. {_HOW_TO_DUMP}")
    if place.is_dir():
        readable, faults = read_folder(place)
    else:
        readable, faults = {place.name: _read_file(place)}, {}
    for fault in faults.values():
        warnings.warn(fault, stacklevel=2)
    plain = {key: str(Path(key).with_name(each.name or "module")) for key, each in readable.items()}
    taken = Counter(plain.values())
    dump = Dump({plain[k] if taken[plain[k]] == 1 else k: each for k, each in readable.items()})
    dump.unreadable, dump.recipe = faults, functools.partial(load_dump, str(place.absolute()))
    return dump


def read_folder(folder: Path) -> tuple[dict[str, Assignment], dict[str, str]]:
    """The readable modules, and what is wrong with each of the others."""
    modules = _modules(folder)
    if not any(map(_assignments, modules.values())):  # a job often gives each process a folder
        for inner in sorted(filter(Path.is_dir, folder.iterdir())):
            modules |= {f"{inner.name}/{name}": files for name, files in _modules(inner).items()}
    finished = {Path(name).name for name, files in modules.items() if _assignments(files)}
    lists_values = any(_VALUES in files for files in modules.values())
    readable = {}
    faults: dict[str, str] = {}
    for name, files in modules.items():
        if not _assignments(files) and Path(name).name in finished:  # it was, in another process
            faults[name] = f"The dump of {folder / name} ends before its buffer assignment."
        for path in _assignments(files):
            try:
                readable[name] = _read_module(path, files)
            except InputError as error:
                faults.setdefault(name, str(error))
                continue
            # Where this XLA is seen to list the values, a text without its list was not finished.
            if readable[name].may_be_cut and lists_values:
                why = f"{path} may be truncated: its *{_VALUES} is missing or cut short."
                faults.setdefault(name, why)
            break
    if not readable:
        raise InputError(
            " ".join(list(faults.values())[:3])
            or f"{folder} holds no XLA buffer assignment: no *{_TEXT} or *{_PROTO}. {_HOW_TO_DUMP} "
            "A module that came from the compilation cache is not dumped."
        )
    return readable, faults


def _modules(folder: Path) -> dict[str, Files]:
    modules: dict[str, Files] = defaultdict(dict)
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    for path in paths:
        match = _MODULE_FILE.fullmatch(path.name)
        if match and not path.name.startswith("._") and path.is_file():  # ._ is macOS metadata
            modules[match["module"]][match["part"]] = path
    return dict(modules)


def _assignments(files: Files) -> list[Path]:
    return [files[part] for part in (_PROTO, _TEXT) if part in files]


def _read_file(path: Path) -> Assignment:
    """Any file of a module stands for it, and its neighbours add lifetimes and the source."""
    number = re.match(r"module_\d+\.", path.name)
    for name, files in _modules(path.parent).items() if number else ():
        if path.name.startswith(f"{name}.") and (assignments := _assignments(files)):
            return _read_module(path if path in assignments else assignments[0], files)
    return _read_module(path, {})


def _read_module(path: Path, files: Files) -> Assignment:
    match = _MODULE_FILE.fullmatch(path.name)
    live_ranges = _text(files, _LIVE_RANGES)
    try:
        data = _bytes(path)
        if decode(data[:200], "replace").lstrip().startswith((text_format.HEADER, "allocation 0:")):
            name = re.sub(r"^.*?module_\d+\.", "", match["module"]) if match else path.stem
            text, listing = decode(data, "replace"), _text(files, _VALUES)
            assignment = text_format.read_assignment(name, text, listing, live_ranges)
        else:
            proto, lifetimes = proto_format.parse(data), text_format.read_lifetimes(live_ranges)
            source, flags = _source(files), _flags(files)
            assignment = proto_format.read_assignment(proto, source, lifetimes, flags)
    except DamagedError as error:
        raise InputError(f"{path} {error}.") from None
    except (LookupError, RecursionError):
        raise InputError(f"{path} is damaged: its module and its buffers do not match.") from None
    if match and match["platform"] == "cpu":
        warning = f"{assignment.name} was compiled for the CPU, which has no collective memory."
        assignment = replace(assignment, backend=CPU_DUMP, warnings=(warning,))
    recipe = functools.partial(load_dump, str(path.absolute()))
    return replace(assignment, hlo=_text(files, _HLO), recipe=recipe)


def _text(files: Files, part: str) -> str:
    """The content of a file that only adds detail. Empty if it is missing or damaged."""
    with contextlib.suppress(KeyError, DamagedError):
        return decode(_bytes(files[part]), "replace")
    return ""


def _source(files: Files) -> Any | None:
    with contextlib.suppress(KeyError, DamagedError):
        return proto_format.parse(_bytes(files[_SOURCE])).hlo_module
    return None


def _flags(files: Files) -> DumpedFlags | None:
    texts = {part: _text(files, part) for part in _FLAGS if part in files}
    for part, text in texts.items():
        if not re.search(_FLAGS[part], text):
            raise InputError(f"{files[part]} is truncated, so a flag that was on may be missing.")
    return DumpedFlags("\n".join(texts.values())) if texts else None


def _bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            is_compressed = file.peek().startswith(b"\x1f\x8b")
            data = (gzip.GzipFile(fileobj=file) if is_compressed else file).read(MAX_FILE_BYTES + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise DamagedError("is truncated or damaged: it does not decompress") from None
    except OSError as error:
        raise DamagedError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise DamagedError(f"is over the limit of {MAX_FILE_BYTES // 2**20} MiB a file")
    return data
