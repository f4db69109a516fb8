"""Registers and shared memory of CUDA kernels, from NVIDIA's compiler. It needs no GPU."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from explore.cuda import nvrtc
from explore.topics.allreduce.devices.batches import DidNotRun, one_program
from explore.topics.allreduce.devices.cuda import with_c_linkage
from explore.topics.allreduce.kernels import ARCH, Kernel

NAME = f"nvrtc:{ARCH}"
_USAGE = re.compile(r"Compiling entry function '(\w+)'.*?Used (\d+) registers([^\n]*)", re.DOTALL)


@dataclass(frozen=True)
class Usage:
    registers: int  # for each thread
    shared_bytes: int


def usage(kernels: Sequence[Kernel]) -> list[Usage | DidNotRun]:
    """What ptxas reports for each kernel. Safe to call from several threads."""
    if why := nvrtc.absent():
        return [DidNotRun("skipped", why)] * len(kernels)
    source, entries = one_program([with_c_linkage(kernel.source) for kernel in kernels])
    log = nvrtc.run(source, [f"-arch={ARCH}", "--ptxas-options=-v"]).log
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
