"""NVIDIA's run-time compiler, and the headers that it needs. It runs without a GPU."""

import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from explore import packages
from explore.errors import InputError

# NVRTC has no host headers. The prelude declares what device code takes from the C ones, and
# libcu++ stands in for the C++ ones.
_C_HEADERS = (
    "assert.h cassert cfloat climits cstddef cstdint cstdio cstdlib cstring cuda.h "
    "cuda_profiler_api.h cuda_runtime_api.h device_launch_parameters.h float.h inttypes.h "
    "limits.h math.h stdbool.h stddef.h stdint.h stdio.h stdlib.h string.h"
)
_CPP_HEADERS = "array cmath complex functional limits tuple type_traits utility"
PRELUDE = Path(__file__).with_name("prelude.h").read_text()
_AS_STD = "\nnamespace std { using namespace ::cuda::std; }\n"
HEADERS = {
    **dict.fromkeys(_C_HEADERS.split(), ""),
    **{name: f"#include <cuda/std/{name}>{_AS_STD}" for name in _CPP_HEADERS.split()},
    "cuda_runtime.h": "#include <cuda_device_runtime_api.h>",
    "algorithm": "".join(
        f"#include <cuda/std/__algorithm/{name}.h>\n" for name in ("clamp", "max", "min")
    )
    + _AS_STD,
}
# For NVRTC these make int64_t a long long, and INFINITY and NAN doubles. The system's headers make
# them a long, and floats.
_DECLARE_OTHER_TYPES = (
    "cuda/std/__cuda/cstdint_prelude.h cuda/std/cstdint cuda_awbarrier_helpers.h "
    "cuda_pipeline_helpers.h cuda/std/detail/libcxx/include/cmath"
)


class Output(NamedTuple):
    ptx: str  # empty if the source did not compile
    log: str
    entry: str = ""  # the mangled name of the kernel, if one was asked for


def toolkit() -> Path:
    return Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))


@functools.cache
def _installation() -> tuple[ctypes.CDLL, list[Path]] | None:
    """The library and its include folders: from NVIDIA's wheels, or else from a toolkit."""
    roots = [root for entry in sys.path for root in sorted(Path(entry).glob("nvidia/cu*"))]
    for root in [*roots, toolkit()]:
        for file in sorted(root.glob("lib*/libnvrtc.so.*")):
            with contextlib.suppress(OSError):
                for builtins in file.parent.glob("libnvrtc-builtins.so.*"):
                    ctypes.CDLL(str(builtins))  # NVRTC asks for it by name, and would not find it
                # CUDA 12 has a folder for each wheel, and later releases have one for all.
                same = [r for r in roots if r.name.startswith("cuda_") and "cuda_" in root.name]
                homes = same or [root]
                if not any(any(home.glob("include/**/cub")) for home in homes):
                    homes.append(toolkit())
                folders = [home / name for home in homes for name in ("include", "include/cccl")]
                return ctypes.CDLL(str(file)), [folder for folder in folders if folder.is_dir()]
    return None


@functools.cache
def _with_the_system_s_types(*folders: Path) -> dict[str, str]:
    found = [
        (name, folder / name) for name in _DECLARE_OTHER_TYPES.split() for folder in folders[::-1]
    ]
    texts = {name: path.read_text() for name, path in found if path.is_file()}
    in_prelude = re.compile(r"# *define (U?INT64_M(IN|AX)|INFINITY|NAN) .*")
    texts = {name: in_prelude.sub("", text) for name, text in texts.items()}
    texts["explore_prelude.h"] = PRELUDE
    return {name: re.sub(r"long (long u?int64_t;)", r"\1", text) for name, text in texts.items()}


def absent() -> str | None:
    """If NVRTC is not installed, a sentence on how to get it."""
    if _installation():
        return None
    return f"NVRTC is not installed. On Linux, run: {packages.install_command([], 'nvrtc')}"


def run(
    source: str,
    options: Sequence[str],
    *,
    file: str = "kernel.cu",
    headers: Mapping[str, str] | None = None,
    kernel: str | None = None,
) -> Output:
    """Compile `source`, with `headers` by the names that include them. Safe in several threads."""
    if not (installation := _installation()):
        raise InputError(str(absent()))
    library, folders = installation
    every_header = {**HEADERS, **_with_the_system_s_types(*folders), **(headers or {})}
    flags = ["-default-device", "--pre-include=explore_prelude.h", *options]
    flags.append("--diag-suppress=47")  # libcu++ defines some of the prelude's macros again
    flags += [f"-I{folder}" for folder in folders]
    program = ctypes.c_void_p()
    texts, names = _strings(every_header.values()), _strings(every_header)
    created = ctypes.byref(program), _bytes(source), _bytes(file), len(names), texts, names
    if status := library.nvrtcCreateProgram(*created):
        return Output("", f"error: nvrtcCreateProgram returned {status}")

    def fetch(what: str) -> str:
        getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        text = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"nvrtcGet{what}")(program, text)
        return text.value.decode(errors="replace")

    try:
        if kernel:
            library.nvrtcAddNameExpression(program, _bytes(kernel))
        if status := library.nvrtcCompileProgram(program, len(flags), _strings(flags)):
            return Output("", fetch("ProgramLog") or f"error: NVRTC returned {status}")
        entry = ctypes.c_char_p()
        if kernel:
            library.nvrtcGetLoweredName(program, _bytes(kernel), ctypes.byref(entry))
        return Output(fetch("PTX"), fetch("ProgramLog"), (entry.value or b"").decode())
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace").replace(b"\0", b" ")


def _strings(texts: Any) -> Any:
    encoded = [_bytes(text) for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)
