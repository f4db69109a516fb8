"""CUDA, Metal and OpenCL source as programs for the one PTX simulator, at any warp width.

Each language is rewritten as CUDA C++, which builtins.h completes with made-up PTX instructions.
The optimizer is off, so that every load, store and unset variable is there as it was written, and
a multiply is never fused with an add.
"""

import bisect
import contextlib
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from explore import cuda
from explore.cuda import NotModelled, compiler, nvrtc, signatures, sources
from explore.cuda.simulator import ptx
from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.instructions import barriers, warps
from explore.cuda.simulator.program import Program, Step, link, rank_blocks
from explore.cuda.simulator.registers import Value
from explore.cuda.simulator.wave import SPACES, Action, Operand, Wave
from explore.errors import InputError
from explore.topics.allreduce.kernels import Kernel

_BUILTINS = Path(__file__).with_name("builtins.h")


@dataclass(frozen=True)
class Compiled:
    program: Program
    arrays: tuple[str, ...]  # what the source calls its input and its output


def compile_one(kernel: Kernel, lanes: int) -> Compiled:
    text = _translate(kernel)
    if reason := nvrtc.absent():
        raise InputError(reason)
    try:
        built = cuda.compile(f"{text}\n", options=_options(kernel.target, lanes))
    except InputError as error:
        errors = [(int(line), text) for _, line, text in compiler.ERROR.findall(str(error))]
        line, complaint = min(errors, key=lambda each: each[0], default=(0, ""))
        what = f"{complaint.lstrip(': ')}, on line {line}" if errors else str(error)
        what = what.replace("add its folder to include_dirs", "paste it into the source")
        raise NotModelled(f"The simulator cannot compile this source: {what}") from None
    return _link(ptx.parse(built.ptx, built.own_files), built.entry, text)


def compile_together(
    kernels: Sequence[Kernel], lanes: int
) -> Iterator[tuple[Kernel, Compiled | None]]:
    """Kernels of one target, in one run of NVRTC, whose start-up is most of its cost.

    None stands for a kernel that has to be compiled alone.
    """
    texts = {}
    for number, kernel in enumerate(kernels):
        with contextlib.suppress(NotModelled):
            text = _translate(kernel)
            sources.require_bounded(text)
            if not re.search(r"#\s*(?:include|undef|line)\b", text):
                texts[number] = re.sub(r'extern\s*"C"', 'extern "C++"', text)
    module = _one_module(texts, kernels[0].target, lanes) if len(texts) > 1 else ptx.Module()
    entries = [name for name, function in module.functions.items() if function.is_kernel]
    for number, kernel in enumerate(kernels):
        linked = None
        if len(own := [name for name in entries if f"kernel_{number}_" in name]) == 1:
            with contextlib.suppress(NotModelled):
                linked = _link(module, own[0], texts[number])
        yield kernel, linked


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
    code = output.ptx.partition(".section\t.debug_")[0]  # the rest is for debuggers
    return ptx.parse(code, own_files)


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
    _separate_arrays(module.functions[entry])
    linked = link(module, entry)
    for step in linked.steps:
        if step.opcode == "dialect.return" and len(step.places) == 1:  # in the kernel itself
            step.opcode = "exit"
        elif step.name == "dialect":
            step.run = _decode(linked, step)
    rank_blocks(linked)
    return Compiled(linked, tuple(parameter.name for parameter in parameters))


# The three languages, rewritten as CUDA C++.

MAX_CHARACTERS = 200_000
_TVM_HEADERS = re.compile(r"(?ms)^#ifdef __CUDACC_RTC__\n.*?^#endif$")
_USUAL_HEADERS = re.compile(
    r'(?m)^[ \t]*#[ \t]*include[ \t]*[<"]'
    r"(?:(?:cuda|cuda_runtime|device_launch_parameters|float|limits|math|stdint|stdio)\.h"
    r'|c(?:float|limits|math|stdint|stdio))[>"]'
)
_WARP_FUNCTION = re.compile(
    r"\b__(?:shfl(?:_up|_down|_xor)?_sync|activemask|syncwarp|ballot_sync)\b"
)
_SHARED = {"metal": "threadgroup", "opencl": "(?:__)?local"}
_KEYWORDS = {
    "metal": {"kernel": "__global__", "device|thread": "", "constant": "const"},
    "opencl": {
        "(?:__)?kernel": "__global__",
        "(?:__)?(?:global|private)": "",
        "(?:__)?constant": "const",
        "restrict": "__restrict__",
    },
}
_METAL_KERNEL = re.compile(r"(\bkernel\b[^(;{]*\()([^{;]*)\)(\s*)\{")
_ATTRIBUTE = re.compile(r"\[\[\s*(\w+)\s*(?:\(([^)]*)\))?\s*\]\]")
_INDEX = "(::threadIdx.x + ::blockDim.x * (::threadIdx.y + ::blockDim.y * ::threadIdx.z))"
_METAL_VECTORS = {
    "thread_position_in_threadgroup": "::threadIdx",
    "thread_position_in_grid": "::threadIdx",
    "threadgroup_position_in_grid": "::blockIdx",
    "threads_per_threadgroup": "::blockDim",
    "threads_per_grid": "::blockDim",
    "threadgroups_per_grid": "::gridDim",
}
_METAL_NUMBERS = {
    "thread_index_in_threadgroup": _INDEX,
    "thread_index_in_simdgroup": f"{_INDEX} % DIALECT_LANES",
    "simdgroup_index_in_threadgroup": f"{_INDEX} / DIALECT_LANES",
    "threads_per_simdgroup": "DIALECT_LANES",
    "simdgroups_per_threadgroup": "({threads} + DIALECT_LANES - 1) / DIALECT_LANES",
}


def without_includes(source: str) -> str:
    """Drop the includes that are slow to compile, or need a toolkit. Lines keep their numbers."""
    text = _TVM_HEADERS.sub(lambda found: "\n" * found[0].count("\n"), source, count=1)
    return _USUAL_HEADERS.sub("", text)


def _translate(kernel: Kernel) -> str:
    """The source as CUDA C++ for builtins.h. Every line keeps its number."""
    if len(kernel.source) > MAX_CHARACTERS:
        raise NotModelled(f"The simulator takes a source of up to {MAX_CHARACTERS:,} characters.")
    # A return compiles to a jump to the kernel's end, which looks like a branch that was not taken.
    text = sources.without_comments(kernel.source, keep_quoted=True)
    text = re.sub(r"\breturn(\s*);", r'{ asm volatile("dialect.return;"); return\1; }', text)
    if kernel.target == "cuda":
        return _mark_arrays(_WARP_FUNCTION.sub(r"dialect::\g<0>", without_includes(text)))
    text = re.sub(r"(?m)^[ \t]*#[ \t]*include[ \t]*<.*", "", text)
    if kernel.target == "metal":
        text = _METAL_KERNEL.sub(lambda found: _metal_head(found, kernel), text)
    for keyword, in_cuda in _KEYWORDS[kernel.target].items():
        text = re.sub(rf"\b(?:{keyword})\b", in_cuda, text)
    shared = rf"\b{_SHARED[kernel.target]}\b"
    if re.search(rf"__global__[^(;{{]*\([^{{;]*{shared}", text):
        raise NotModelled("The simulator does not model shared memory that is an argument.")
    # In a pointer's type the word only says where it points, which CUDA does not need to know.
    text = re.sub(rf"{shared}(?=[\w\s:<>]*[*&])", "", text)
    return _mark_arrays(re.sub(shared, "__shared__", text))


def _metal_head(head: re.Match[str], kernel: Kernel) -> str:
    """Buffers stay as parameters. A thread's position and its like become local variables."""
    buffers: list[str] = []
    variables = []
    for parameter in head[2].split(","):
        attribute = _ATTRIBUTE.search(parameter)
        declared = " ".join(_ATTRIBUTE.sub("", parameter).split())
        name = attribute[1] if attribute else "buffer"
        if name == "buffer" and (not attribute or attribute[2].strip() == str(len(buffers))):
            buffers.append(declared)
        elif name == "buffer":
            raise NotModelled("The simulator needs buffers numbered 0 and 1, in that order.")
        elif name in _METAL_NUMBERS:
            value = _METAL_NUMBERS[name].format(threads=math.prod(kernel.shape))
            variables.append(f"{declared} = {value};")
        elif name in _METAL_VECTORS:
            axes = int(found[1]) if (found := re.search(r"(?:int|short)([23])\b", declared)) else 1
            if math.prod(kernel.shape[: 3 - axes]) > 1:
                raise NotModelled(
                    f"[[{name}]] has too few axes for a block of {kernel.shape[::-1]}."
                )
            parts = ", ".join(f"{_METAL_VECTORS[name]}.{axis}" for axis in "xyz"[:axes])
            variables.append(f"{declared} = {{{parts}}};" if axes > 1 else f"{declared} = {parts};")
        else:
            raise NotModelled(f"The simulator does not model [[{name}]].")
    line_breaks = "\n" * head[2].count("\n")
    return f"{head[1]}{', '.join(buffers)}){line_breaks}{head[3]}{{ {' '.join(variables)}"


# Local arrays. The compiler puts them all in one frame, which has no names and no bounds.

_KERNEL_BODY = re.compile(r"__global__[^;{]*(\{.*?(?:\n\}|\Z))", re.DOTALL)
_LOCAL_ARRAY = re.compile(
    r"(?<=[;{}])(\s*)((?:alignas\(\d+\) )?(?:(?:const|volatile|unsigned) )*"
    r"(?:float|double|u?int|u?long|u?short|u?char) +(\w+)(?:\[[^]\n]*\])+(?: *= *\{[^;]*\})?;)"
)
_MARKED_ARRAY = (
    r'\1alignas(256) \2 asm volatile("dialect.array.\3 %0, %1;" :: "l"(\3), "n"(sizeof(\3))); '
    r'alignas(256) char after_\3[1]; asm volatile("" :: "l"(after_\3));'
)
_IN_FRAME = re.compile(r"%SP(?:\s*[,+]\s*(\d+))?\b")
_WORD_ACCESS = re.compile(r"(?:ld|st)\.([bfsu]32)")


def _mark_arrays(text: str) -> str:
    """Have the source state each array's name and size, in a made-up instruction.

    The alignment leaves a gap around each, into which a constant index that strays will fall.
    """
    body = _KERNEL_BODY.search(text)
    if not body or re.search(r"\b(?:struct|union|class)\b", body[1]):
        return text
    marked = _LOCAL_ARRAY.sub(_MARKED_ARRAY, body[1])
    return text[: body.start(1)] + marked + text[body.end(1) :]


def _separate_arrays(kernel: ptx.Function) -> None:
    """Replace the frame with a variable for each object in it, at the offsets from %SP in use."""
    body, frame = kernel.body, next((v for v in kernel.variables if v.space == "local"), None)
    if not frame:
        return

    def rewrite(index: int, opcode: str, operands: str = "") -> None:
        body[index] = body[index]._replace(opcode=opcode, operands=operands)

    offsets: dict[int, int] = {}  # that each instruction names
    pointers: dict[str, int] = {}  # the registers that point at the start of an object
    marks: dict[int | None, tuple[str, int]] = {}  # names and sizes, by offset
    for index, (opcode, operands, *_) in enumerate(body):
        if opcode.startswith("dialect.array."):
            pointer, length = ptx.split_operands(operands)
            marks[pointers.get(pointer)] = opcode.rpartition(".")[2], ptx.integer(length)
        elif opcode != "cvta.local.u64" and (found := _IN_FRAME.search(operands)):
            offsets[index] = int(found[1] or 0)
            if opcode == "add.u64":
                pointers[ptx.split_operands(operands)[0]] = offsets[index]
        if opcode.startswith("dialect.array.") or frame.name in operands or "%SPL" in operands:
            rewrite(index, "nop")
    starts, uses = sorted({0, *pointers.values()}), defaultdict(list)
    mentions = Counter(re.findall(r"%rd\d+", " ".join(each.operands for each in body)))
    for index, offset in offsets.items():
        opcode, operands, *_ = body[index]
        if opcode == "add.u64" and mentions[operands.split(",")[0].strip()] == 1:
            rewrite(index, "nop")  # only a mark used this pointer
        else:
            uses[starts[bisect.bisect_right(starts, offset) - 1]].append(index)

    kernel.variables.remove(frame)
    for start, end in zip(starts, [*starts[1:], frame.size], strict=True):
        name, size = marks.get(start, (frame.name, end - start))
        symbol, own = f"local_{start}", {index: body[index] for index in uses[start]}
        as_word = (offsets[i] == start and _WORD_ACCESS.fullmatch(own[i].opcode) for i in own)
        # TVM holds every value in an array of one, which is much quicker to run as a register.
        if size == 4 and all(as_word):
            body[0].scope.symbols[symbol] = ptx.Register(name, 4, "array")
            for index, (opcode, operands, *_) in own.items():
                rewrite(index, "mov" + opcode[2:], re.sub(r"\[[^]]*\]", symbol, operands))
        elif own:
            kernel.variables.append(array := ptx.Variable(name, "local", "b8", size, is_array=True))
            body[0].scope.symbols[symbol] = array
            for index, (opcode, operands, *_) in own.items():
                placed = _IN_FRAME.sub(f"{symbol}+{offsets[index] - start}", operands)
                rewrite(index, opcode.replace("add.u64", "mov.u64"), placed)


# The made-up instructions of builtins.h. They share the simulator's masks, order and memory.

_METAL = -1  # in place of a shuffle's width


def _decode(program: Program, step: Step) -> Action:
    _, name, *words = step.opcode.split(".")
    collective = functools.partial(warps.collective, program, step)
    if name == "shfl":
        mode, type_, mask_type = words
        return collective(functools.partial(_shuffle, mode), f"{type_} s32 s32", mask_type)
    if name == "syncwarp":
        return collective(warps.meet, "", words[0])
    if name == "ballot":
        return collective(_ballot, "s32", words[0])
    if name == "simd":
        return collective(functools.partial(_across_simdgroup, words[0]), words[1], None)
    if name == "return":  # from a function that the kernel calls
        return lambda wave: None
    if name == "activemask":
        return warps.active_mask(program, step)
    if words == ["warp"]:
        return collective(lambda wave, named, f: warps.meet(wave, named, _spaces(f)), "s32", None)
    flags = Operand(program, step, step.operands.strip(), "s32")
    return lambda wave: barriers.arrive(wave, step, spaces=_spaces(flags.read(wave)))


def _spaces(flags: Value) -> list[str]:
    """The memory that a barrier orders."""
    bits = np.bitwise_and.reduce(flags[0])
    return [space for bit, space in enumerate(SPACES) if bits >> bit & 1]


def _shuffle(
    mode: str, wave: Wave, named: Array, offered: Value, by: Value, width: Value
) -> list[Value]:
    lanes, own, span, asked = wave.grid.lanes, wave.lane[wave.on], width[0], by[0]
    wave.log.require_defined(width[1], "is the width of a shuffle")
    if span[0] == _METAL:
        span = np.full_like(span, lanes)
        if mode == "index" and (bad := (asked < 0) | (asked >= lanes)).any():
            message = (
                f"asks for lane {asked[bad.argmax()]} of {lanes}. The value is right only if the "
                "hardware wraps the lane, as this model does"
            )
            _report_lane(wave, bad, message)
    elif (bad := (span < 1) | (span > lanes) | (span & (span - 1) != 0)).any():
        problem = f"a width of {span[bad.argmax()]}, which is no power of two up to {lanes} lanes"
        _report_lane(wave, bad, f"shuffles with {problem}")
        span = np.where(bad, lanes, span)
    distance, start = asked.view("u4").astype(np.int64), own & -span
    if mode == "index":
        wanted = start + (distance & span - 1)
    elif mode == "xor":
        wanted = own ^ distance
    else:
        wanted = own + distance if mode == "down" else own - distance
    # Past the edge of its segment a lane keeps its own value, though xor may look back.
    inside = (wanted < start + span) & ((wanted >= start) | (mode == "xor"))
    return warps.exchange(wave, named, offered, np.where(inside, wanted, own), by)


def _report_lane(wave: Wave, bad: Array, message: str) -> None:
    thread = wave.on[bad.argmax()]
    wave.log.report("lane", f"{wave.name(thread)} {message}", thread)


def _ballot(wave: Wave, named: Array, vote: Value) -> list[Value]:
    wave.log.require_defined(vote[1], "is voted on")
    return [(warps.lanes_of(wave, wave.on[vote[0] != 0])[wave.warp[wave.on]] & named, None)]


def _pairwise(combine: Callable[..., Any], values: Array) -> Array:
    """Metal leaves the order open. This is the balanced tree that shuffles would make."""
    while values.shape[1] > 1:
        values = combine(*np.split(values, 2, axis=1))
    return values[:, 0]


def _across_simdgroup(name: str, wave: Wave, named: Array, given: Value) -> list[Value]:
    """simd_sum and its like, over the lanes that are active."""
    bit = wave.bit[wave.on]
    if "prefix" in name:
        named = named & (bit - 1 if "exclusive" in name else 2 * bit - 1)
    elif name == "simd_broadcast_first":
        named = named & ~named + 1
    values, listed, origin = warps.across(wave, named, given)
    wave.launch.count("shuffles")
    if name in ("simd_max", "simd_min"):
        return [(_pairwise(np.fmax if name == "simd_max" else np.fmin, values), origin)]
    combine, identity = (np.multiply, 1) if name == "simd_product" else (np.add, 0)
    return [(_pairwise(combine, np.where(listed, values, values.dtype.type(identity))), origin)]
