"""What a kernel reads memory for, as its registers show: to wait, to shuffle, or to start a swap.

A read of a flag hands data over. The other two are reads that may be excused from a race.
"""

import bisect
import functools
import itertools
import operator
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.hazards import Grid
from explore.cuda.simulator.program import Program, Step
from explore.cuda.simulator.ptx import Register

_SYNCHRONIZES = re.compile("atom|fence|membar|relaxed|acquire")
_STRONG = re.compile(r"atom|ld\b.*\.(volatile|relaxed|acquire)")
EXCHANGES = {"shfl", "vote", "redux", "match"}
KEPT_STEPS = 4096  # an older read is not excused
# The latest steps of a wave. Each has the threads that ran it and the time after it. A selp also
# has each thread's condition, and an exchange that is carried out, each thread's mask.
Path = deque[tuple[Step, Array, int, Array | None]]
_NUMBER = re.compile(r"-?\d+")
_MOVES = ("mov", "cvt", "ld", "st")
_LOGIC: dict[str, Callable[..., Any]] = {
    "not": operator.not_,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "setp.eq": operator.eq,
    "setp.ne": operator.ne,
    "selp": lambda a, b, first: a if first else b,
}


class Idioms(NamedTuple):
    used: set[Step]  # strong reads whose value some instruction takes
    flags: set[Step]  # those that are compared with something, and that a fence follows
    polls: set[Step]  # those that are compared, or stored, in a loop
    swap_starts: set[Step]  # loads that only give a compare-and-swap loop its first guess


@functools.lru_cache(maxsize=8)
def of(program: Program) -> Idioms:
    # Volatile alone, as in many reductions, hands nothing over.
    if not any(map(_SYNCHRONIZES.search, {step.opcode for step in program.steps})):
        return Idioms(set(), set(), set(), set())
    strong = {step for step in program.steps if _STRONG.match(step.opcode)}
    readers = defaultdict(list)
    for step in program.steps:
        for register in step.inputs:
            readers[register].append(step)

    def goes_into(read: Step) -> set[str]:
        """The instructions that may take its value, or one that is computed from it."""
        seen, stack = {read}, [read]
        while stack:
            takers = {step for each in stack.pop().outputs for step in readers[each]} - seen
            stack += [step for step in takers if step.name not in ("ld", "atom") or step.is_copy]
            seen |= takers
        return {step.name for step in seen - {read}}

    uses = {step: names for step in strong if (names := goes_into(step))}
    fences = {step.index for step in program.steps if step.name in ("fence", "membar")}
    flags = {s for s in uses if "setp" in uses[s] and fences & program.after(s.index)}
    polls = {s for s in uses if uses[s] & {"setp", "st"} and s.index in program.after(s.index)}
    return Idioms(set(uses), flags, polls, _swap_starts(program))


def are_over(
    path: Path, grid: Grid, readers: Array, times: Array, offsets: Array, writers: Array
) -> Array:
    """Whether what each reader read at its time has since gone into an exchange with its writer.

    Shuffles and votes order no memory. But a read is over once its value has gone into one, so the
    lanes that took part cannot change it by a later write. Reductions of a block rely on that.
    """
    lanes = writers % grid.block_size % grid.lanes
    same_warp = readers - readers % grid.block_size % grid.lanes == writers - lanes
    over, nobody = np.zeros((2, len(readers)), bool)
    holds: dict[Register, Array] = {}  # for each read, whether its value has gone into this
    start = max(0, bisect.bisect_left(path, times.min(), key=lambda entry: entry[2]) - 1)
    before = path[start][2]
    for step, threads, time, detail in itertools.islice(path, start, None):
        if (over == same_warp).all():
            break
        reads, before = (before < times) & (times <= time) if time > before else nobody, time
        if reads is nobody and holds.keys().isdisjoint([*step.inputs, *step.outputs]):
            continue
        at = np.searchsorted(threads, readers).clip(max=len(threads) - 1)
        ran = threads[at] == readers
        given = [
            np.any([nobody, *(holds.get(each, nobody) for each in step.registers(text))], axis=0)
            for text in step.parts[1:]
        ]
        if step.name == "selp" and detail is not None:
            given[:2] = [np.where(detail[at], *given[:2])]
        takes = np.any([reads, *given], axis=0)
        if step.name in EXCHANGES and detail is not None:
            over |= ran & takes & same_warp & (detail[at] >> lanes.astype("u8") & 1 != 0)
        for position, register in enumerate(step.outputs):
            own = takes
            if step.name == "ld" and (length := len(step.outputs)) > 1:  # a vector is aligned
                own = takes & (~reads | (offsets // step.size % length == position))
            holds[register] = np.where(ran, own, holds.get(register, nobody))
    return np.asarray(over)


class Address(NamedTuple):
    root: Any  # what it is computed from
    constant: int = 0  # that is added
    variables: frozenset[Register] = frozenset()  # when one of these is set, it becomes another

    def plus(self, more: int) -> "Address":
        return self._replace(constant=self.constant + more)


def _swap_starts(program: Program) -> set[Step]:
    """The plain reads that only give a compare-and-swap loop its first guess.

    A swap that succeeds confirms the guess. So the question is what a thread does if its swap
    fails, which need not happen in the run at hand. Every way on from the read is followed as if it
    did: the thread must try again with a fresh value, and leave nothing in memory from its guess.
    """
    swaps = {step for step in program.steps if ".cas" in step.opcode and not step.guard}
    addresses = _addresses(program) if swaps else {}
    guesses = set()
    for load in (step for step in addresses if step.name == "ld"):
        root, start, _ = addresses[load]  # the compiler may read a guess in two halves
        starts = {swap: addresses[swap].constant for swap in swaps if addresses[swap].root == root}
        own = {swap for swap in starts if 0 <= start - starts[swap] < swap.size}
        if own and _Loop(program, addresses, load, own).only_guesses():
            guesses.add(load)
    return guesses


def _addresses(program: Program) -> dict[Step, Address]:
    """That of each access. Two are equal if they are computed alike, in whatever registers."""
    values: dict[Any, Address] = {}
    first_to_compute: dict[Any, Step] = {}
    # A function that is inlined twice has the same registers, but other bindings.
    settings = Counter((each, id(step.bindings)) for step in program.steps for each in step.outputs)

    def value(step: Step, text: str) -> Address:
        if _NUMBER.fullmatch(text):
            return Address(None, int(text))
        name, _, offset = text.strip("[]").partition("+")
        base = values.get(symbol := step.find(name), Address(symbol or name))
        return base.plus(int(offset) if _NUMBER.fullmatch(offset) else 0)

    addresses = {}
    for step in program.steps:
        given = [value(step, text) for text in step.parts[bool(step.outputs) :]]
        if "[" in step.operands and not step.is_copy:
            addresses[step] = given[0]
        if step in addresses or any(settings[each, id(step.bindings)] > 1 for each in step.outputs):
            result = Address(step, 0, frozenset(step.outputs))
        elif step.is_copy:
            result = given[0]
        elif step.name == "add" and given[1].root is None:
            result = given[0].plus(given[1].constant)
        else:
            variables = frozenset(variable for each in given for variable in each.variables)
            result = Address(first_to_compute.setdefault((step.opcode, *given), step), 0, variables)
        values |= dict.fromkeys(step.outputs, result)
    return addresses


class _State(NamedTuple):
    """A thread on one of the ways on from the read."""

    step: Step
    stage: Literal["guessing", "failed", "retried"] = "guessing"
    truths: frozenset[tuple[Register, int]] = frozenset()  # that follow from the failure
    # The registers and addresses that the guess went into, and the steps that it decides.
    stale: frozenset[Register | Address | Step] = frozenset()
    fresh: frozenset[Any] = frozenset()  # what comes of the value that was there instead
    found: frozenset[Any] = frozenset()  # what holds that value whole

    @property
    def stale_stores(self) -> list[Address]:
        return [each for each in self.stale if isinstance(each, Address)]

    @property
    def is_scratch(self) -> bool:
        """Whether it stores to local memory on a way that the guess chose, as `sinf` does."""
        return self.step.opcode.startswith("st.local") and self.step in self.stale

    def takes(self, values: frozenset[Any]) -> bool:
        """Whether the step depends on any of these."""
        step, inputs = self.step, self.step.inputs
        if step.name == "selp" and (first := self.truth_of(step.parts[3])) is not None:
            inputs = step.registers(step.parts[1 if first else 2])
        return not values.isdisjoint([step, *inputs])

    def truth_of(self, operand: str) -> int | None:
        if _NUMBER.fullmatch(operand):
            return abs(int(operand))
        registers = self.step.registers(operand)
        return next((truth ^ ("!" in operand) for r, truth in self.truths if r in registers), None)

    def truth_of_result(self) -> int | None:
        """Zero or one, if the failure settles what the step computes."""
        step, (name, _, type_) = self.step, self.step.opcode.rpartition(".")
        test = re.fullmatch(r"setp\.(eq|ne)u?", name)
        if test and self.takes(self.stale) and self.takes(self.found):  # did the swap succeed?
            return int(test[1] == "ne")
        logic = int if step.is_copy or step.name == "cvt" else _LOGIC.get(name)
        given = [self.truth_of(operand) for operand in step.parts[1:]]
        if not logic or step.guard or (None in given and type_ != "pred"):
            return None
        cases = itertools.product(*((0, 1) if each is None else (each,) for each in given))
        results = {int(logic(*case)) for case in cases}
        return results.pop() if results in ({0}, {1}) else None


class _Loop:
    def __init__(
        self, program: Program, addresses: dict[Step, Address], load: Step, swaps: set[Step]
    ) -> None:
        self.program, self.addresses, self.load, self.swaps = program, addresses, load, swaps
        self.size = max(swap.size for swap in swaps)
        # A loop for a maximum swaps only if it has to. It must ask that of a fresh value too.
        self.asks_guess = self.asks_again = False

    def only_guesses(self) -> bool:
        reached: dict[Any, _State] = {}
        stack = [_State(self.load)]
        while stack:
            state = stack.pop()
            if other := reached.get(state[:3]):  # two ways meet
                state = _State(*state[:3], *map(operator.or_, state[3:], other[3:]))
            if state == other:
                continue
            if self._does_harm(state):
                return False
            reached[state[:3]], step = state, state.step
            ways = self.program.successors(step.index)
            if step.targets and step.guard and (taken := state.truth_of(step.guard)) is not None:
                ways = ways[:-1] if taken else ways[-1:]
            after = self._after_branch(state) if len(ways) > 1 else self._after(state)
            stack += [after._replace(step=self.program.steps[way]) for way in ways]
        is_tried = any(state.stage == "failed" for state in reached.values())
        return is_tried and (self.asks_again or not self.asks_guess)

    def _is_first_try(self, state: _State) -> bool:
        step = state.step
        is_swap = step in self.swaps and state.stage == "guessing"
        return is_swap and not state.stale.isdisjoint(step.registers(step.parts[2]))

    def _does_harm(self, state: _State) -> bool:
        step, has_stale_store = state.step, bool(state.stale_stores)
        if any(each.variables.intersection(step.outputs) for each in state.stale_stores):
            return True  # the next try stores elsewhere
        if step.name == "exit":
            is_decided = not state.stale.isdisjoint(step.inputs)
            return has_stale_store or is_decided or state.stage == "failed"
        is_write = step in self.addresses and step.name != "ld" and not state.is_scratch
        if not is_write or self._is_first_try(state):
            return False
        if step.name == "st":  # the next try may store there again
            return not state.stale.isdisjoint(step.registers(step.parts[0]))
        return state.takes(state.stale) or (step in self.swaps and has_stale_store)

    def _after_branch(self, state: _State) -> _State:
        is_stale = state.takes(state.stale)
        if not (is_stale or (state.stage == "failed" and state.takes(state.fresh))):
            return state
        decided = set(self.program.until_ways_meet(state.step)[0])
        if decided.isdisjoint(self.swaps):
            return state._replace(stale=state.stale | decided) if is_stale else state
        if is_stale:
            self.asks_guess, accesses = True, decided & self.addresses.keys()
            return state._replace(stale=state.stale | (accesses - self.swaps))
        self.asks_again = True
        return state._replace(stage="retried", truths=frozenset())

    def _after(self, state: _State) -> _State:
        step, stage, truths, stale, fresh, found = state
        read = self.addresses.get(step) if step.name == "ld" else None
        is_stale, is_fresh, is_found = (state.takes(each) or read in each for each in state[3:])
        if is_found and (step.name not in _MOVES or "{" in step.operands or step.size < self.size):
            is_found = False
        if self._is_first_try(state):
            stage, is_stale, is_fresh, is_found = "failed", False, True, True
            stale = frozenset(each for each in stale if not isinstance(each, Step))
        elif step in self.swaps and stage == "failed":
            stage, truths = "retried", frozenset()
        elif read == self.addresses[self.load]:
            is_stale = step is self.load and stage == "guessing"
            is_fresh = is_found = stage == "failed"
        changed: set[Any] = {*step.outputs}
        if step.name == "st" and not changed and not state.is_scratch:
            changed = {self.addresses[step]}
        if not step.guard:
            stale, fresh = stale - changed, fresh - changed
        truths = frozenset(pair for pair in truths if pair[0] not in changed)
        if stage == "failed" and step.outputs and (truth := state.truth_of_result()) is not None:
            truths, is_stale, is_fresh = truths | {(step.outputs[0], truth)}, False, False
        stale = stale | changed if is_stale else stale
        fresh = fresh | changed if is_fresh else fresh
        found = found | changed if is_found else found - changed
        return _State(step, stage, truths, stale, fresh, found)
