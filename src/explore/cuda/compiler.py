"""`compile`: CUDA C++ or PTX, as a kernel that can be launched."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from explore import files
from explore.cuda import host_code, nvrtc, signatures
from explore.cuda.findings import NotModelled
from explore.cuda.signatures import Parameter
from explore.cuda.simulator import program, ptx
from explore.errors import InputError, nearest
from explore.words import listed, some

_INCLUDE = re.compile(r'(?m)^[ \t]*#[ \t]*include[ \t]*([<"])([^>"\n]+)[>"]')
ERROR = re.compile(r"(?m)^(.+?)\((\d+)\): (?:catastrophic )?error\b(.*)")
USED_BEFORE_SET = re.compile(r'(?m)^(.+?)\((\d+)\): warning #549-D: variable "(\w+)"')
_ATTEMPTS = 60
_MAX_EXPANSION, _MAX_NESTING = 10_000_000, 250


@dataclass(frozen=True, eq=False)
class Kernel:
    """One compiled kernel. The simulator and the GPU both run `ptx`."""

    name: str
    ptx: str = field(repr=False)
    entry: str = field(repr=False)  # its name in the PTX
    source: str = field(repr=False)
    parameters: tuple[Parameter, ...] = field(repr=False)
    # The user's files by their numbers in the PTX; "" is `source`. None if `source` is the PTX.
    own_files: dict[int, str] | None = field(default=None, repr=False)
    missing_headers: tuple[str, ...] = ()  # the user's own, which were not found and were left out
    recompile: Callable[..., "Kernel"] | None = field(default=None, repr=False)  # with "-G"
    made_by: "partial[Kernel] | None" = field(default=None, repr=False)  # for a reproducer

    @cached_property
    def unoptimized(self) -> "Kernel | None":
        """The same source with every variable as it was written, if there is a source."""
        return self.recompile() if self.recompile else None

    @cached_property
    def program(self) -> program.Program:
        linked = program.link(ptx.parse(self.ptx, self.own_files), self.entry)
        program.rank_blocks(linked)
        return linked

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "program"}


def compile(
    source: str | os.PathLike[str],
    name: str | None = None,
    *,
    defines: Mapping[str, object] | None = None,
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    arch: str = "sm_90",
    options: Iterable[str] = (),
) -> Kernel:
    """Compile one kernel with NVRTC. It needs no GPU, and host code in the file is left out.

    Args:
        source: CUDA C++ or PTX, as text or as a Path.
        name: The kernel, such as "rms_norm<__half, 4>". Optional if there is only one.
        defines: Macros and their values, as with -D.
        include_dirs: Folders of your own headers. A file's own folder is always searched.
        arch: The architecture to compile for.
        options: More flags for NVRTC, such as "--use_fast_math", or "-G" to turn off the optimizer.
    """
    folders = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else list(include_dirs)
    if absent := [str(folder) for folder in folders if not Path(folder).is_dir()]:
        raise InputError(f"include_dirs must be folders, and {listed(absent)} is not one.")
    text, path = _read(source)
    if re.search(r"(?m)^\s*\.version\s+\d", text):
        return replace(_from_ptx(text, name), made_by=partial(compile, text, name))
    if not re.fullmatch(r"(?:sm|compute)_\d+[af]?", str(arch)):
        raise InputError(f"arch is an architecture such as 'sm_90', not {arch!r}.")
    flags = [f"-arch={arch.replace('sm_', 'compute_')}", "-lineinfo"]
    flags += (options := [options] if isinstance(options, str) else list(options))
    for macro, value in (defines or {}).items():
        spelled = int(value) if isinstance(value, bool) else value
        flags.append(f"-D{macro}" if value is None else f"-D{macro}={spelled}")
    searched = [*([path.parent] if path else []), *map(Path, folders)]
    main = path.name if path else "kernel.cu"
    sources = {main: text}
    _gather_headers(text, searched, sources)
    require_bounded("\n".join(sources.values()))
    given = {"defines": dict(defines or {}), "arch": arch, "options": options}
    settings: dict[str, Any] = given | {"include_dirs": searched if len(sources) > 1 else []}
    again = partial(compile, text, name, **{key: value for key, value in settings.items() if value})
    return replace(_build(sources, main, flags, name), made_by=again)


def _build(sources: dict[str, str], main: str, flags: list[str], name: str | None) -> Kernel:
    """`sources` holds the main file and the user's headers, by the names that include them."""
    output, missing = _compile_device_code(sources, main, flags, name)
    entry = output.entry or _only_kernel(_entries(output.ptx), "\n".join(sources.values()))
    own_files = {
        number: "" if known == main else known
        for number, file in ptx.source_files(output.ptx).items()
        for known in sources
        if os.path.normpath(file) in (os.path.normpath(known), os.path.abspath(known))  # noqa: PTH100
    }
    parameters = _parameters(output.ptx, entry, "\n".join(sources.values()))
    again = None if "-G" in flags else partial(_build, sources, main, [*flags, "-G"], name)
    own_missing = tuple(h for h in missing if any(f'"{h}"' in each for each in sources.values()))
    return Kernel(
        signatures.kernel_name(entry),
        output.ptx,
        entry,
        sources[main],
        parameters,
        own_files,
        own_missing,
        again,
    )


def _read(source: str | os.PathLike[str]) -> tuple[str, Path | None]:
    is_file_name = isinstance(source, str) and re.fullmatch(r"[^\n;{]+\.(?:cuh?|ptx|h)", source)
    if isinstance(source, os.PathLike) or is_file_name:
        path = Path(source).expanduser()
        try:
            return _normalized(files.decode(path.read_bytes(), "replace")), path
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(source, str):
        raise TypeError(f"source is text or a Path, not {type(source).__name__}")
    return _normalized(source), None


def require_bounded(text: str) -> None:
    """Refuse what would hang NVRTC or overflow its stack, since it runs in this process."""
    sizes: dict[str, int] = {}
    for name, body in re.findall(r"#\s*define\s+(\w+)((?:\\\n|.)*)", text):
        sizes[name] = len(body) + sum(sizes.get(word, 0) for word in re.findall(r"\w+", body))
        if sizes[name] > _MAX_EXPANSION:
            raise NotModelled(
                f"The macro {name} would expand to over {_MAX_EXPANSION:,} characters."
            )
    if re.search(rf"(?:[-+!~*&(\[{{]\s*){{{_MAX_NESTING}}}", host_code.without_comments(text)):
        raise NotModelled(f"The source has nesting that is over {_MAX_NESTING} deep.")


def _normalized(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))


def _gather_headers(text: str, folders: list[Path], found: dict[str, str]) -> None:
    """Read the user's own headers, so that their host code can be left out too."""
    for _, name in _INCLUDE.findall(text):
        path = next((f / name for f in folders if (f / name).is_file()), None)
        if path and name not in found:
            found[name] = _read(path)[0]
            _gather_headers(found[name], [path.parent, *folders], found)


def _compile_device_code(
    sources: dict[str, str], main: str, flags: list[str], name: str | None
) -> tuple[nvrtc.Output, list[str]]:
    """Compile, and while that fails, drop the host code and the missing headers that are blamed."""
    marks = host_code.device_marks(sources.values())
    texts = {file: host_code.remove(text, marks) for file, text in sources.items()}
    missing: list[str] = []
    dropped: list[str] = []

    def attempt(given: dict[str, str]) -> nvrtc.Output:
        headers = {**dict.fromkeys(missing, ""), **given}
        return nvrtc.run(headers.pop(main), flags, file=main, headers=headers, kernel=name)

    for _ in range(_ATTEMPTS):
        output = attempt(texts)
        if output.ptx and (exposed := _expose_unset_variables(texts, output.log)) != texts:
            output = again if (again := attempt(exposed)).ptx else output
        if output.ptx:
            return output, missing
        errors = ERROR.findall(output.log)
        not_found = re.findall(r'(?:cannot|could not) open source file "([^"]+)"', output.log)
        edited = {
            file: host_code.remove(text, marks, lines)
            if (lines := [int(line) for where, line, _ in errors if where == file])
            else text
            for file, text in texts.items()
        }
        if not_found and not_found[0] not in missing:
            missing.append(not_found[0])
        elif edited == texts:
            break
        else:
            texts = edited
            dropped += [f"{file}({line}): error{message}" for file, line, message in errors]
    notes = [f"The source does not compile:\n{output.log.strip()}"]
    # A declaration that was dropped as host code may be what the device code now lacks.
    if earlier := [error for error in dropped if error not in output.log]:
        notes.append("Code that is not marked __device__ was left out after these errors:")
        notes += list(dict.fromkeys(earlier))[:5]
    if missing:
        notes.append(f"These headers were not found: {some(missing, 8)}. See include_dirs.")
    raise InputError("\n".join(notes))


def _expose_unset_variables(texts: dict[str, str], log: str) -> dict[str, str]:
    """Make volatile each variable that the compiler saw used before it was set.

    Otherwise the compiler puts some constant in its place, and the simulator sees nothing amiss.
    """
    texts = dict(texts)
    for file, line, name in USED_BEFORE_SET.findall(log):
        before = "\n".join(host_code.without_comments(texts.get(file, "")).split("\n")[: int(line)])
        declaration = (
            rf"(?<=[;{{}}(])\s*(?=(?!return|else)\w[\w: ]* (?:[^;{{}}()]*,\s*)?{name}\s*[,;])"
        )
        if starts := [found.end() for found in re.finditer(declaration, before)]:
            texts[file] = f"{texts[file][: starts[-1]]}volatile {texts[file][starts[-1] :]}"
    return texts


def _entries(text: str) -> list[str]:
    # Including CUB adds a kernel of its own.
    return [name for name in re.findall(r"\.entry\s+([\w$]+)", text) if "EmptyKernel" not in name]


def _only_kernel(entries: list[str], source: str) -> str:
    if len(entries) == 1:
        return entries[0]
    if entries:
        names = some((repr(signatures.kernel_name(entry)) for entry in entries), 12)
        raise InputError(f"There are {len(entries)} kernels, so give the name of one: {names}.")
    if "__global__" in source:
        raise InputError(
            "No kernel is instantiated. Name a template in full, as in 'sum<float, 4>'."
        )
    raise InputError("The source has no kernel: no function is marked __global__.")


def _parameters(text: str, entry: str, source: str) -> tuple[Parameter, ...]:
    head = re.search(rf"\.entry\s+{re.escape(entry)}\s*\(([^)]*)\)", text)
    return signatures.parameters(entry, head[1].count(".param") if head else 0, source)


def _from_ptx(text: str, name: str | None) -> Kernel:
    entries = [name for name, function in ptx.parse(text).functions.items() if function.is_kernel]
    if name is not None:
        known = {spelled: e for e in entries for spelled in (e, signatures.kernel_name(e))}
        if name not in known:
            raise InputError(f"The PTX has no kernel called {name!r}.{nearest(name, known)}")
        entries = [known[name]]
    entry = _only_kernel(entries, "")
    return Kernel(signatures.kernel_name(entry), text, entry, text, _parameters(text, entry, ""))
