"""A name and bounds for each of a kernel's local arrays, which PTX lays end to end in one frame."""

import bisect
import re
from collections import Counter, defaultdict

from explore.cuda.simulator import ptx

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
