"""CUDA, Metal or OpenCL source as CUDA C++ for builtins.h. Every line keeps its number."""

import bisect
import math
import re
from collections import Counter, defaultdict

from explore.cuda import NotModelled
from explore.cuda.simulator import ptx
from explore.cuda.sources import without_comments
from explore.topics.allreduce.devices.cuda import without_includes
from explore.topics.allreduce.kernels import Kernel

MAX_CHARACTERS = 200_000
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


def translate(kernel: Kernel) -> str:
    if len(kernel.source) > MAX_CHARACTERS:
        raise NotModelled(f"The simulator takes a source of up to {MAX_CHARACTERS:,} characters.")
    # A return compiles to a jump to the kernel's end, which looks like a branch that was not taken.
    text = without_comments(kernel.source, keep_quoted=True)
    text = re.sub(r"\breturn(\s*);", r'{ asm volatile("dialect.return;"); return\1; }', text)
    if kernel.target == "cuda":
        return mark(_WARP_FUNCTION.sub(r"dialect::\g<0>", without_includes(text)))
    text = re.sub(r"(?m)^[ \t]*#[ \t]*include[ \t]*<.*", "", text)
    if kernel.target == "metal":
        text = _METAL_KERNEL.sub(lambda found: _metal_head(found, kernel), text)
    for keyword, in_cuda in _KEYWORDS[kernel.target].items():
        text = re.sub(rf"\b(?:{keyword})\b", in_cuda, text)
    # In a pointer's type the word only says where it points, which CUDA does not need to know.
    shared = rf"\b{_SHARED[kernel.target]}\b"
    if re.search(rf"__global__[^(;{{]*\([^{{;]*{shared}", text):
        raise NotModelled(
            "The simulator does not model shared memory that is passed as an argument."
        )
    return mark(re.sub(shared, "__shared__", re.sub(rf"{shared}(?=[\w\s:<>]*[*&])", "", text)))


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


def mark(text: str) -> str:
    """Have the source state each array's name and size, in a made-up instruction.

    The alignment leaves a gap around each, into which a constant index that strays will fall.
    """
    body = _KERNEL_BODY.search(text)
    if not body or re.search(r"\b(?:struct|union|class)\b", body[1]):
        return text
    marked = _LOCAL_ARRAY.sub(_MARKED_ARRAY, body[1])
    return text[: body.start(1)] + marked + text[body.end(1) :]


def separate(kernel: ptx.Function) -> None:
    """Replace the frame with a variable for each object in it, at the offsets from %SP in use."""
    body, frame = kernel.body, next((v for v in kernel.variables if v.space == "local"), None)
    if not frame:
        return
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
            body[index] = body[index]._replace(opcode="nop", operands="")
    starts, uses = sorted({0, *pointers.values()}), defaultdict(list)
    mentions = Counter(re.findall(r"%rd\d+", " ".join(each.operands for each in body)))
    for index, offset in offsets.items():
        if (
            body[index].opcode == "add.u64"
            and mentions[body[index].operands.split(",")[0].strip()] == 1
        ):
            body[index] = body[index]._replace(opcode="nop")  # only a mark used this pointer
        else:
            uses[starts[bisect.bisect_right(starts, offset) - 1]].append(index)

    kernel.variables.remove(frame)
    for start, end in zip(starts, [*starts[1:], frame.size], strict=True):
        name, size = marks.get(start, (frame.name, end - start))
        symbol, own = f"local_{start}", uses[start]
        # TVM holds every value in an array of one, which is much quicker to run as a register.
        if size == 4 and all(
            offsets[i] == start and _WORD_ACCESS.fullmatch(body[i].opcode) for i in own
        ):
            body[0].scope.symbols[symbol] = ptx.Register(name, 4, "array")
            for index in own:
                operands = re.sub(r"\[[^]]*\]", symbol, body[index].operands)
                body[index] = body[index]._replace(
                    opcode="mov" + body[index].opcode[2:], operands=operands
                )
        elif own:
            kernel.variables.append(array := ptx.Variable(name, "local", "b8", size, is_array=True))
            body[0].scope.symbols[symbol] = array
            for index in own:
                operands = _IN_FRAME.sub(f"{symbol}+{offsets[index] - start}", body[index].operands)
                opcode = body[index].opcode.replace("add.u64", "mov.u64")
                body[index] = body[index]._replace(opcode=opcode, operands=operands)
