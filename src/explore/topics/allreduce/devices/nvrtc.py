"""Registers and shared memory of CUDA kernels, from NVIDIA's compiler. It needs no GPU."""

import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from explore.topics.allreduce.devices.batches import DidNotRun, one_program
from explore.topics.allreduce.devices.cuda import standalone
from explore.topics.allreduce.kernels import ARCH, Kernel

NAME = f"nvrtc:{ARCH}"
_USAGE = re.compile(r"Compiling entry function '(\w+)'.*?Used (\d+) registers([^\n]*)", re.DOTALL)


@dataclass(frozen=True)
class Usage:
    registers: int  # for each thread
    shared_bytes: int


@functools.cache
def _library() -> ctypes.CDLL | None:
    wheels = [file for entry in sys.path for file in Path(entry).glob("nvidia/*/lib/libnvrtc.so.*")]
    for file in [*wheels, Path("libnvrtc.so.12"), Path("libnvrtc.so.13")]:
        with contextlib.suppress(OSError):
            for builtins in file.parent.glob("libnvrtc-builtins.so.*") if file in wheels else ():
                ctypes.CDLL(str(builtins))  # NVRTC asks for it by name, and would not find it
            return ctypes.CDLL(str(file))
    return None


def usage(kernels: Sequence[Kernel]) -> list[Usage | DidNotRun]:
    """What ptxas reports for each kernel. Safe to call from several threads."""
    if (library := _library()) is None:
        why = "NVRTC is not installed. On Linux, run: pip install nvidia-cuda-nvrtc-cu12"
        return [DidNotRun("skipped", why)] * len(kernels)
    source, entries = one_program([standalone(kernel.source) for kernel in kernels])
    log = _compile(library, source)
    found = {
        entry: Usage(int(registers), sum(map(int, re.findall(r"(\d+) bytes smem", rest))))
        for entry, registers, rest in _USAGE.findall(log)
    }
    complaint = re.search(r".*\berror\b *:.*", log)
    if not complaint and set(entries) <= set(found):
        return [found[entry] for entry in entries]
    if len(kernels) > 1:
        return usage(kernels[: len(kernels) // 2]) + usage(kernels[len(kernels) // 2 :])
    unnamed = f"NVRTC compiled no kernel called {entries[0]}"
    return [DidNotRun("error", complaint[0].strip() if complaint else unnamed, log)]


def _compile(library: ctypes.CDLL, source: str) -> str:
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    text = source.encode(errors="replace")
    if status := library.nvrtcCreateProgram(
        ctypes.byref(program), text, b"kernel.cu", 0, None, None
    ):
        return f"error: nvrtcCreateProgram returned {status}"
    try:
        options = (ctypes.c_char_p * 2)(
            f"--gpu-architecture={ARCH}".encode(), b"--ptxas-options=-v"
        )
        status = library.nvrtcCompileProgram(program, len(options), options)
        library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
        log = ctypes.create_string_buffer(size.value)
        library.nvrtcGetProgramLog(program, log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
    failure = f"\nerror: nvrtcCompileProgram returned {status}" if status else ""
    return log.value.decode(errors="replace") + failure
