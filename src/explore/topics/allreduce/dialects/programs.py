"""Kernels as programs for the simulator.

The optimizer is off, so that every load, store and unset variable is there as it was written, and
a multiply is never fused with an add.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from explore import cuda
from explore.cuda import NotModelled, compiler, nvrtc, signatures, sources
from explore.cuda.simulator import program, ptx
from explore.errors import InputError
from explore.topics.allreduce.dialects import instructions, translation
from explore.topics.allreduce.dialects.translation import translate
from explore.topics.allreduce.kernels import Kernel

_BUILTINS = Path(__file__).with_name("builtins.h")


@dataclass(frozen=True)
class Compiled:
    program: program.Program
    arrays: tuple[str, ...]  # what the source calls its input and its output


def compile_one(kernel: Kernel, lanes: int) -> Compiled:
    text = translate(kernel)
    if reason := nvrtc.absent():
        raise InputError(reason)
    try:
        built = cuda.compile(f"{text}\n", options=_options(kernel.target, lanes))
    except InputError as error:
        errors = [(int(line), text) for _, line, text in compiler.ERROR.findall(str(error))]
        line, complaint = min(errors, key=lambda each: each[0], default=(0, ""))
        what = f"{complaint.lstrip(': ')}, on line {line}" if errors else str(error)
        raise NotModelled(f"The simulator cannot compile this source: {what}") from None
    return _link(ptx.parse(built.ptx, built.own_files), built.entry, text)


def compile_together(kernels: Sequence[Kernel], lanes: int) -> Iterator[Compiled | None]:
    """Kernels of one target, in one run of NVRTC, whose start-up is most of its cost.

    None stands for a kernel that has to be compiled alone.
    """
    texts = {}
    for number, kernel in enumerate(kernels):
        with contextlib.suppress(NotModelled):
            text = translate(kernel)
            sources.require_bounded(text)
            if not re.search(r"#\s*(?:include|undef|line)\b", text):
                texts[number] = re.sub(r'extern\s*"C"', 'extern "C++"', text)
    module = _one_module(texts, kernels[0].target, lanes) if len(texts) > 1 else ptx.Module()
    entries = [name for name, function in module.functions.items() if function.is_kernel]
    for number in range(len(kernels)):
        linked = None
        if len(own := [name for name in entries if f"kernel_{number}_" in name]) == 1:
            with contextlib.suppress(NotModelled):
                linked = _link(module, own[0], texts[number])
        yield linked


def _one_module(texts: dict[int, str], target: str, lanes: int) -> ptx.Module:
    """Each text in a namespace of its own. The module is empty if one of them needs more care."""
    source = ""
    for number, text in texts.items():
        macros = set(re.findall(r"#\s*define\s+(\w+)", text))
        source += "".join(f'#pragma push_macro("{macro}")\n' for macro in macros)
        source += f'namespace kernel_{number}_ {{\n#include "kernel_{number}.cu"\n}}\n'
        source += "".join(f'#pragma pop_macro("{macro}")\n' for macro in macros)
    headers = {f"kernel_{number}.cu": f"{text}\n" for number, text in texts.items()}
    flags = ["-arch=compute_90", *_options(target, lanes)]
    output = nvrtc.run(source, flags, headers=headers)
    if compiler.USED_BEFORE_SET.search(output.log):
        return ptx.Module()
    files = ptx.source_files(output.ptx)
    own_files = {number: "" for number, file in files.items() if Path(file).name in headers}
    return ptx.parse(output.ptx, own_files)


def _options(target: str, lanes: int) -> list[str]:
    defines = [f"-DDIALECT_{target.upper()}", f"-DDIALECT_LANES={lanes}"]
    return ["-G", "--fmad=false", "--minimal", f"--pre-include={_BUILTINS}", *defines]


def _link(module: ptx.Module, entry: str, text: str) -> Compiled:
    count = len(module.functions[entry].parameters)
    parameters = signatures.parameters(entry, count, text)
    if count != 2 or not all(p.is_pointer and p.dtype in (None, "float32") for p in parameters):
        raise NotModelled(
            "The kernel's arguments must be the input and the output, as arrays of float. "
            "For any other kernel, use explore.cuda.check."
        )
    translation.separate(module.functions[entry])
    linked = program.link(module, entry)
    for step in linked.steps:
        if step.opcode == "dialect.return" and len(step.places) == 1:  # in the kernel itself
            step.opcode = "exit"
        elif step.name == "dialect":
            step.run = instructions.decode(linked, step)
    program.rank_blocks(linked)
    return Compiled(linked, tuple(parameter.name for parameter in parameters))
