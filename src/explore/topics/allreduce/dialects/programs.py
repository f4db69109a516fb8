"""Kernels as programs for the simulator.

The optimizer is off, so that every load, store and unset variable is there as it was written, and
a multiply is never fused with an add.
"""

import bisect
import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from explore import cuda
from explore.cuda import NotModelled, compiler, nvrtc, signatures
from explore.cuda.simulator import program, ptx
from explore.errors import InputError
from explore.topics.allreduce.dialects import instructions
from explore.topics.allreduce.dialects.translation import translate
from explore.topics.allreduce.kernels import Kernel

_BUILTINS = Path(__file__).with_name("builtins.h")
_FRAME = re.compile(r"%SP(?:\s*[,+]\s*(\d+))?\b")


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
    if built.missing_headers:
        header = built.missing_headers[0]
        line = text.count("\n", 0, text.find(header)) + 1
        raise NotModelled(f"The simulator cannot find the header {header}, on line {line}.")
    return _link(ptx.parse(built.ptx, built.own_files), built.entry, text)


def compile_together(kernels: Sequence[Kernel], lanes: int) -> list[Compiled | None]:
    """Kernels of one target, in one run of NVRTC, whose start-up is most of its cost.

    None stands for a kernel that has to be compiled alone.
    """
    texts = {}
    for number, kernel in enumerate(kernels):
        with contextlib.suppress(NotModelled):
            text = translate(kernel)
            compiler.require_bounded(text)
            if not re.search(r"#\s*(?:include|undef|line)\b", text):
                texts[number] = re.sub(r'extern\s*"C"', 'extern "C++"', text)
    done: list[Compiled | None] = [None] * len(kernels)
    if len(texts) < 2:
        return done
    source = ""
    for number, text in texts.items():
        macros = set(re.findall(r"#\s*define\s+(\w+)", text))
        source += "".join(f'#pragma push_macro("{macro}")\n' for macro in macros)
        source += f'namespace kernel_{number}_ {{\n#include "kernel_{number}.cu"\n}}\n'
        source += "".join(f'#pragma pop_macro("{macro}")\n' for macro in macros)
    headers = {f"kernel_{number}.cu": f"{text}\n" for number, text in texts.items()}
    flags = ["-arch=compute_90", *_options(kernels[0].target, lanes)]
    output = nvrtc.run(source, flags, headers=headers)
    if compiler.USED_BEFORE_SET.search(output.log):
        return done
    files = ptx.source_files(output.ptx)
    module = ptx.parse(
        output.ptx, {n: "" for n, file in files.items() if Path(file).name in headers}
    )
    entries = [name for name, function in module.functions.items() if function.is_kernel]
    for number, text in texts.items():
        if len(own := [name for name in entries if f"kernel_{number}_" in name]) == 1:
            with contextlib.suppress(NotModelled):
                done[number] = _link(module, own[0], text)
    return done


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
    _separate_local_arrays(module.functions[entry])
    linked = program.link(module, entry)
    for step in linked.steps:
        if step.opcode == "dialect.return" and len(step.places) == 1:  # in the kernel itself
            step.opcode = "exit"
        elif step.name == "dialect":
            step.run = instructions.decode(linked, step)
    program.rank_blocks(linked)
    return Compiled(linked, tuple(parameter.name for parameter in parameters))


def _separate_local_arrays(kernel: ptx.Function) -> None:
    """Give each local array bounds of its own. They all lie in one frame, at offsets from %SP."""
    frame = next((variable for variable in kernel.variables if variable.space == "local"), None)
    if not frame:
        return
    uses: dict[int, int] = {}  # the offset that each instruction names
    pointers: dict[str, int] = {}  # the registers that point at the start of an object
    marked: dict[int | None, tuple[str, int]] = {}  # names and sizes, by offset
    for index, (opcode, operands, *_) in enumerate(kernel.body):
        if opcode.startswith("dialect.array."):
            pointer, length = ptx.split_operands(operands)
            marked[pointers.get(pointer)] = opcode.rpartition(".")[2], ptx.integer(length)
        elif opcode != "cvta.local.u64" and (found := _FRAME.search(operands)):
            uses[index] = int(found[1] or 0)
            if opcode == "add.u64":
                pointers[ptx.split_operands(operands)[0]] = uses[index]
    starts = sorted({0, *pointers.values()})
    kernel.variables.remove(frame)
    kernel.variables.append(unused := replace(frame, size=1))
    kernel.body[0].scope.symbols[frame.name] = unused
    for start, end in zip(starts, [*starts[1:], frame.size], strict=True):
        name, size = marked.get(start, (frame.name, end - start))
        kernel.variables.append(array := ptx.Variable(name, "local", "b8", size, is_array=True))
        kernel.body[0].scope.symbols[f"local_{start}"] = array
    for index, offset in uses.items():
        old, start = kernel.body[index], starts[bisect.bisect_right(starts, offset) - 1]
        opcode = "mov.u64" if old.opcode == "add.u64" else old.opcode
        operands = _FRAME.sub(f"local_{start}+{offset - start}", old.operands)
        kernel.body[index] = old._replace(opcode=opcode, operands=operands)
