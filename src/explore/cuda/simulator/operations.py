"""How the table of instructions is written: its rows, its patterns and its types."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

DTYPES: dict[str, np.dtype[Any]] = {
    **{
        f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
        for letter, kind in ("bu", "uu", "si")
        for size in (1, 2, 4, 8)
    },
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), np.dtype("u2")),
    **dict.fromkeys(("f16x2", "bf16x2", "s16x2", "u16x2", "tf32"), np.dtype("u4")),
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    "pred": np.dtype(bool),
}
_WIDER = {"u16": "u32", "u32": "u64", "s16": "s32", "s32": "s64"}


class Form(NamedTuple):
    """An opcode in parts. PTX fixes the order of its types, but not of its modifiers."""

    name: str
    modifiers: frozenset[str]
    types: tuple[str, ...]

    @classmethod
    def of(cls, opcode: str) -> "Form":
        name, *words = opcode.split(".")
        types = tuple(word for word in words if word in DTYPES)
        return cls(name, frozenset(words).difference(types), types)

    def among(self, options: Any, default: str = "") -> str:
        """The modifier that is one of `options`."""
        return next((word for word in self.modifiers if word in options), default)


@dataclass(frozen=True)
class Operation:
    """An instruction that computes registers from registers, in each thread apart."""

    results: tuple[str, ...]  # PTX types; "carry" is the flag that no operand names
    operands: tuple[str, ...]
    function: Callable[..., Any]
    # It moves or masks bits, or treats each half of a register apart. So part of its result may be
    # defined although part of an operand is not.
    moves_bits: bool = False
    # Where the result is undefined, and what the thread did.
    undefined: tuple[Callable[..., Any], str] | None = None


Builder = Callable[[Form], Operation]


def expand(pattern: str) -> Iterator[str]:
    """Every opcode that a pattern stands for: a{,.b}.{c,d} is a.c, a.d, a.b.c and a.b.d."""
    pieces = [piece.split(",") for piece in re.split("[{}]", pattern)]
    return map("".join, itertools.product(*pieces))


def row(function: Callable[..., Any], signature: str, **options: Any) -> Builder:
    """A signature such as "t u32 -> t" has the types of the function's arguments and results.

    t is the opcode's last type, d its first, and w twice as wide as t. "form" is the Form itself.
    """

    def build(form: Form) -> Operation:
        named = {"t": form.types[-1], "d": form.types[0], "w": _WIDER.get(form.types[-1], "")}
        operands, results = (
            tuple(named.get(word, word) for word in side.split()) for side in signature.split("->")
        )
        if operands[0] == "form":
            return Operation(results, operands[1:], functools.partial(function, form), **options)
        return Operation(results, operands, function, **options)

    return build
