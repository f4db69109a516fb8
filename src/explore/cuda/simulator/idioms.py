"""What a kernel reads memory for, as far as its registers show: to wait, or to start a swap."""

import functools
import re
from collections import defaultdict
from typing import NamedTuple

from explore.cuda.simulator import ptx
from explore.cuda.simulator.program import Program, Step, registers_in

_SYNCHRONIZES = re.compile("atom|fence|membar|relaxed|acquire")
_STRONG = {"atom", "volatile", "relaxed", "acquire"}


class Idioms(NamedTuple):
    used: set[Step]  # strong reads whose value some instruction takes
    flags: set[Step]  # those that are compared with something, and that a fence follows
    polls: set[Step]  # those that are compared, or stored, in a loop
    swap_starts: set[Step]  # loads of what a compare-and-swap loop then expects at that address


@functools.lru_cache(maxsize=8)
def of(program: Program) -> Idioms:
    # Volatile alone, as in many reductions, hands nothing over.
    if not any(map(_SYNCHRONIZES.search, {step.opcode for step in program.steps})):
        return Idioms(set(), set(), set(), set())
    strong = {s for s in program.steps if _reads_memory(s) and _STRONG & {*s.opcode.split(".")}}
    writers: dict[ptx.Register, list[Step]] = defaultdict(list)
    inputs: dict[Step, list[ptx.Register]] = {}
    for step in program.steps:
        operands = [registers_in(step, text) for text in ptx.split_operands(step.operands)]
        has_result = step.name not in ("st", "red") or ".param" in step.opcode
        for register in operands.pop(0) if has_result and operands else ():
            writers[register].append(step)
        inputs[step] = [register for operand in operands for register in operand]

    def sources(registers: list[ptx.Register]) -> set[Step]:
        """The reads of memory, and the steps without inputs, that these are computed from."""
        ends, seen, stack = set(), set(registers), list(registers)
        while stack:
            for step in writers[stack.pop()]:
                if _reads_memory(step) or not any(writers[each] for each in inputs[step]):
                    ends.add(step)
                else:
                    stack += set(inputs[step]) - seen
                    seen.update(inputs[step])
        return ends

    def sources_of(step: Step, operand: int) -> set[Step]:
        return sources(registers_in(step, ptx.split_operands(step.operands)[operand]))

    def address(step: Step) -> set[object]:
        """What an address is computed from. Unoptimized code names a variable anew each time."""
        roots = sources_of(step, 1)
        names = {ptx.split_operands(root.operands)[-1] for root in roots if root.name != "ld"}
        base = ptx.split_address(ptx.split_operands(step.operands)[1])[0]
        return {root for root in roots if root.name == "ld"} | names if roots else {base}

    def taken_by(*names: str) -> set[Step]:
        return sources([r for s in program.steps if s.name in names for r in inputs[s]]) & strong

    taken = {register for registers in inputs.values() for register in registers}
    used = {step for register in taken for step in writers[register]} & strong
    fences = {step.index for step in program.steps if step.name in ("fence", "membar")}
    flags = {step for step in taken_by("setp") if fences & program.after(step.index)}
    polls = {step for step in taken_by("setp", "st") if step.index in program.after(step.index)}
    swap_starts = {
        load
        for swap in polls
        if ".cas" in swap.opcode
        for load in sources_of(swap, 2)
        if load.name == "ld" and _reads_memory(load) and address(load) == address(swap)
    }
    return Idioms(used, flags, polls, swap_starts)


def _reads_memory(step: Step) -> bool:
    return step.name in ("ld", "atom") and ".param" not in step.opcode
