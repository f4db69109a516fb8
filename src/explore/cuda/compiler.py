"""`compile`: CUDA C++ or PTX, as a kernel that can be launched."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from explore.cuda import nvcc, nvrtc, signatures
from explore.cuda.signatures import Parameter
from explore.cuda.simulator import program, ptx
from explore.cuda.sources import (
    Sources,
    gather,
    macros_tested,
    read,
    require_bounded,
    without_comments,
)
from explore.errors import InputError, nearest
from explore.words import listed, some

ERROR = re.compile(r"(?m)^(.+?)\((\d+)\): (?:catastrophic )?error\b(.*)")
USED_BEFORE_SET = re.compile(r'(?m)^(.+?)\((\d+)\): warning #549-D: variable "(\w+)"')
# The ways in which the compilers and the preprocessor name a place, as its file and line.
_PLACE = re.compile(
    r"(?m)^(?:In file included from | +from )?(?P<file>.+?)[(:](?P<line>\d+)[):,]"
    r"|at line (?P<outer_line>\d+) of (?P<outer_file>.+)"
)
_LIBRARY = re.compile(
    r"/(?:nvidia|cuda[-\d.]*|usr/include|triton/language|include/(?:ATen|c10|torch))/"
)
# An #if on these comes out the same in both compilers.
_SHARED_MACROS = ("__CUDA_ARCH__", "__CUDACC__", "__cplusplus", "_WIN32", "_MSC_VER", "USE_ROCM")
_LEFT_TO_NVCC = re.compile(
    r"""\b(?:__CUDACC_VER\w*|(?:CUDA|CUDART|CUB|CCCL|THRUST)_VERSION)\b
    | \bNDEBUG\b                      # NVRTC defines assert before it reads the source
    | (?<=ifndef\ )\w+_M(?:AX|IN)\b   # the system's headers define more limits than the stand-ins
    | \b(?:pow|fma)(?=\ *\()          # with an integer, NVRTC's own overloads stay in float
    """,
    re.VERBOSE,
)
_INCLUDE_FLAG = re.compile(r"(?m)^(?:-I\n?|--include-path[=\n])(.+)")
_LOG_LINES = 20


@dataclass(frozen=True, eq=False)
class Kernel:
    """One compiled kernel. The simulator and the GPU both run `ptx`."""

    name: str
    ptx: str = field(repr=False)
    entry: str = field(repr=False)  # its name in the PTX
    source: str = field(repr=False)
    parameters: tuple[Parameter, ...] = field(repr=False)
    # The user's files by their numbers in the PTX; "" is `source`. None if it names none.
    own_files: dict[int, str] | None = field(default=None, repr=False)
    other_sources: Mapping[str, str] = field(default_factory=dict, repr=False)  # by those names
    recompile: Callable[..., "Kernel"] | None = field(default=None, repr=False)  # with "-G"
    made_by: "partial[Kernel] | None" = field(default=None, repr=False)  # for a reproducer

    @cached_property
    def unoptimized(self) -> "Kernel":
        """The same source with every variable as it was written, if there is a source."""
        return self.recompile() if self.recompile else self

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
    """Compile one kernel. It needs no GPU.

    NVRTC takes plain device code, in milliseconds. Any other source goes to nvcc as it is, with its
    host code and the system's and torch's headers, and the result is cached.

    Args:
        source: CUDA C++ or PTX, as text or as a Path.
        name: The kernel, such as "rms_norm<__half, 4>". Optional if there is only one.
        defines: Macros and their values, as with -D.
        include_dirs: Folders of your own headers. A file's own folder is always searched.
        arch: The architecture to compile for.
        options: More compiler flags, such as "-std=c++20",
            "--use_fast_math", or "-G" to turn off the optimizer.
    """
    folders = [include_dirs] if isinstance(include_dirs, str | os.PathLike) else list(include_dirs)
    if absent := [str(folder) for folder in folders if not Path(folder).is_dir()]:
        raise InputError(f"include_dirs must be folders, and {listed(absent)} is not one.")
    text, path = read(source)
    if re.search(r"(?m)^\s*\.version\s+\d", text):
        return replace(_from_ptx(text, name), made_by=partial(compile, text, name))
    if not re.fullmatch(r"(?:sm|compute)_\d+[af]?", str(arch)):
        raise InputError(f"arch is an architecture such as 'sm_90', not {arch!r}.")
    flags = [f"-arch={arch.replace('sm_', 'compute_')}", "-lineinfo"]
    flags += (options := [options] if isinstance(options, str) else list(options))
    for macro, value in (defines or {}).items():
        spelled = int(value) if isinstance(value, bool) else value
        flags.append(f"-D{macro}" if value is None else f"-D{macro}={spelled}")
    if not any(re.match(r"--?std\b", flag) for flag in flags):
        flags.append("-std=c++17")
    folders += _INCLUDE_FLAG.findall("\n".join(options))
    flags = list(filter(None, _INCLUDE_FLAG.sub("", "\n".join(flags)).split("\n")))
    sources = gather(text, path, [Path(folder) for folder in folders])
    require_bounded(sources.whole)
    given = {"defines": dict(defines or {}), "arch": arch, "options": options}
    settings: dict[str, Any] = given | {"include_dirs": sources.headers and list(sources.folders)}
    again = partial(compile, text, name, **{key: value for key, value in settings.items() if value})
    return replace(_build(sources, flags, name), made_by=again)


def _build(sources: Sources, flags: list[str], name: str | None) -> Kernel:
    output = _compile(sources, flags, name)
    if not output.ptx:
        raise InputError(_complaint(sources, output.log, name))
    if edited := _expose_unset_variables(sources, output.log):
        with tempfile.TemporaryDirectory() as folder:
            exposed = _compile(sources.copy(Path(folder), edited), flags, name)
        output = exposed if exposed.ptx else output
    text, entry = output.ptx, output.entry or _only_kernel(_entries(output.ptx), sources.whole)
    if entry not in _entries(text):
        raise InputError(f"{name} is not a kernel: it is not marked __global__.")
    again = None if "-G" in flags else partial(_build, sources, [*flags, "-G"], name)
    parameters = signatures.parameters(entry, ptx.parameter_count(text, entry), sources.whole)
    names = {number: sources.own_name(file) for number, file in ptx.source_files(text).items()}
    own_files = {number: own for number, own in names.items() if own is not None}
    name = signatures.kernel_name(entry)
    return Kernel(name, text, entry, sources.text, parameters, own_files, recompile=again)


def _compile(sources: Sources, flags: list[str], name: str | None) -> nvrtc.Output:
    """With NVRTC if that succeeds and must give nvcc's program, and otherwise with nvcc."""
    only_nvrtc = "--minimal" in flags  # nvcc has no such flag
    why, log = None if only_nvrtc else _could_differ(sources, flags) or nvrtc.absent(), ""
    if not why:
        options = [*flags, *(f"-I{folder}" for folder in sources.folders)]
        output = nvrtc.run(sources.text, options, file=sources.main, kernel=name)
        if output.ptx or only_nvrtc:
            return output
        why, log = "NVRTC cannot compile this source, though nvcc may.", output.log
    if obstacle := nvcc.absent():
        complaint = _complaint(sources, log, name) if log else ""
        raise InputError(f"{complaint}\n{why} {obstacle}".strip())
    if name and "<" not in name:  # one compile of the file serves all such names
        output = nvcc.run(sources, flags, None)
        entries = [each for each in _entries(output.ptx) if signatures.kernel_name(each) == name]
        if len(entries) == 1 or not output.ptx:
            return output._replace(entry="".join(entries))
    return nvcc.run(sources, flags, name)


def _could_differ(sources: Sources, flags: list[str]) -> str | None:
    """NVRTC has stand-ins for the system's headers, and another release and macros than nvcc."""
    given = [*_SHARED_MACROS, *re.findall(r"(?m)^-D(\w+)", "\n".join(flags))]
    settled = _LEFT_TO_NVCC.findall(without_comments(sources.whole))
    hidden = [name for name, _ in sources.headers.values() if name in nvrtc.HEADERS]
    if names := sorted({*macros_tested(sources.whole, given), *settled, *hidden}):
        return f"Only nvcc knows what {some(names, 3)} would be in your build."
    return None


def _complaint(sources: Sources, log: str, name: str | None) -> str:
    """The first error, on the innermost line of the user's that led to it, and then the log."""
    lines = log.strip().split("\n")
    first = next((n for n, line in enumerate(lines) if re.search(r"\berror\b.*:", line)), 0)
    message = re.sub(r"^.*?\berror\b[^:]*: *", "", lines[first])
    if lines[first].startswith(nvcc.NAME_FILE):
        return f"{name!r} names no kernel: {message}. Give its namespace and template arguments."
    if header := re.search(r'(\S+): No such file|open source file "([^"]+)"', message):
        missing = header[1] or header[2]
        message = f"the header {missing} was not found; add its folder to include_dirs"
    # What included the file comes before the error, and what instantiated the template after it.
    rest = re.split(r"\n(?=\S.*\b(?:error|warning)\b)", "\n".join(lines[first:]))[0]
    including = [line for line in lines[:first] if re.match(r"In file included| +from ", line)]
    for place in _PLACE.finditer("\n".join([rest, *including])):
        file, line = place["file"] or place["outer_file"], place["line"] or place["outer_line"]
        if (own := sources.own_name(file)) is not None:
            message = f"{own or sources.main}({line}): error: {message}"
            break
    shown = [line[:300] for line in lines[first : first + _LOG_LINES]]
    if len(lines) > first + _LOG_LINES:
        shown.append(f"... and {len(lines) - first - _LOG_LINES:,} more lines")
    return "\n".join([message, *shown[shown[0] == message :]])


def _expose_unset_variables(sources: Sources, log: str) -> dict[str, str]:
    """The user's files that use a variable before it is set, with that variable made volatile.

    Otherwise the compiler puts some constant in its place, and the simulator sees nothing amiss.
    """
    texts, edited = {"": sources.text, **dict(sources.headers.values())}, {}
    for file, line, name in USED_BEFORE_SET.findall(log):
        if (own := sources.own_name(file)) is None:
            continue
        before = "\n".join(without_comments(text := texts[own]).split("\n")[: int(line)])
        declaration = (
            rf"(?<=[;{{}}(])\s*(?=(?!return|else)\w[\w: ]* (?:[^;{{}}()]*,\s*)?{name}\s*[,;])"
        )
        if starts := [found.end() for found in re.finditer(declaration, before)]:
            edited[own] = texts[own] = f"{text[: starts[-1]]}volatile {text[starts[-1] :]}"
    return edited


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


def _from_ptx(text: str, name: str | None) -> Kernel:
    entries = [name for name, function in ptx.parse(text).functions.items() if function.is_kernel]
    if name is not None:
        known = {spelled: e for e in entries for spelled in (e, signatures.kernel_name(e))}
        if name not in known:
            raise InputError(f"The PTX has no kernel called {name!r}.{nearest(name, known)}")
        entries = [known[name]]
    entry = _only_kernel(entries, "")
    named = ptx.source_files(text).items()
    own_files = {number: Path(file).name for number, file in named if not _LIBRARY.search(file)}
    parameters = signatures.parameters(entry, ptx.parameter_count(text, entry), "")
    return Kernel(signatures.kernel_name(entry), text, entry, text, parameters, own_files or None)
