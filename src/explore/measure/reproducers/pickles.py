"""A pickle for a script to carry, with nothing in it that was taken from the environment."""

import itertools
import pickle
import pickletools
import sys
from typing import Any

from explore import secrets
from explore.measure.nesting import leaves
from explore.measure.reproducers.origins import environment_assignment
from explore.measure.reproducers.tensors import Write, compressed

# Lenient, since a copy of the whole environment names variables that the reader will not have.
_LOOKUP = "__import__('os').getenv({!r}, '')"


def pickled(raw: bytes, write: Write) -> str:
    """An expression for the pickle `raw`, changed to read environment values as it is loaded."""
    opcodes = list(pickletools.genops(raw))
    sources = _replacements({at: text for _, text, at in opcodes if isinstance(text, str | bytes)})
    starts = [at or 0 for _, _, at in opcodes]
    parts = [
        _evaluating(sources[start]) if start in sources else raw[start:end]
        for (opcode, _, _), start, end in zip(opcodes, starts, [*starts[1:], None], strict=True)
        if opcode.name != "FRAME"  # frames are optional, and their lengths would now be wrong
    ]
    return compressed(b"".join(parts), write)


def _replacements(texts: dict[Any, str | bytes]) -> dict[int, str]:
    """The source to evaluate in place of some of a pickle's strings, by their offsets."""
    derived = _derived_globals()
    sources = {}
    for at, text in texts.items():
        if source := secrets.expression(text, _LOOKUP):
            sources[at] = source
        elif text in derived:
            note = f"<left out: {derived[text]} is computed from the environment>"
            sources[at] = repr(note.encode() if isinstance(text, bytes) else note)
    pairs = list(itertools.pairwise(texts.items()))
    if secrets.is_copy_of_environment([(name, value) for (_, name), (_, value) in pairs]):
        for (_, name), (at, value) in pairs:
            # Python shares its one-character strings, so other data may refer to the same one.
            if secrets.is_variable(name, value) and len(value) > 1:
                sources[at] = _LOOKUP.format(name)
    return sources


def _derived_globals() -> dict[str | bytes, str]:
    """Text that a notebook or script computed from the environment, with its variable's name."""
    variables = vars(sys.modules["__main__"])
    return {
        text: name
        for name, value in list(variables.items())
        if not name.startswith("_") and environment_assignment(name, variables)
        for _, text in leaves(value)
        if isinstance(text, str | bytes) and len(text) >= secrets.SHORTEST_VALUE
    }


def _evaluating(source: str) -> bytes:
    """The opcodes that push the value of the Python expression `source`."""
    encoded = source.encode()
    argument = pickle.BINUNICODE + len(encoded).to_bytes(4, "little") + encoded
    return pickle.GLOBAL + b"builtins\neval\n" + argument + pickle.TUPLE1 + pickle.REDUCE
