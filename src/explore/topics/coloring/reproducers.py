"""A finding as a script. Its first part is a recipe: Python that makes the Assignment `compiled`.

jaxlib alone cannot compile for a GPU that is not there, so the scripts use this package.
"""

import importlib.metadata
import inspect
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from explore.measure.reproducers.scripts import attach
from explore.measure.reproducers.sources import Source, comment
from explore.results.result import Result

MAX_TEXT_CHARACTERS = 1_000_000
_IMPORT = "from explore.topics import coloring\n"


def of_text(text: str, options: Mapping[str, Any]) -> str:
    """`options` are those of `compile_hlo`."""
    if len(text) > MAX_TEXT_CHARACTERS:
        literal = 'open("module.txt").read()  # INCOMPLETE: too long to include, so save it there'
    elif text.replace("\n", "").isprintable() and "'''" not in text:
        literal = f"r'''{text.rstrip()}\n'''"
    else:
        literal = repr(text)
    given = "".join(
        f"    {name}={'coloring.' if is_dataclass(value) else ''}{value!r},\n"  # a Target is one
        for name, value in options.items()
        if value
    )
    call = f"coloring.compile_hlo(\n    text,\n{given})"
    return f"{_toolchain()} It needs no GPU.\n{_IMPORT}\ntext = {literal}\ncompiled = {call}"


def of_function(fn: Callable[..., Any], recipe: str) -> str:
    """The recipe of what JAX lowered `fn` to, under the source of `fn`."""
    source = Source()
    source.write(inspect.unwrap(fn))
    lead = f"The text below is what JAX made of this function.\n{source}"
    return f"{comment(lead)}\n\n{recipe}"


def of_dump(file: Path) -> str:
    return (
        "# This reads a dump, so send the module's files along with it.\n"
        f"{_IMPORT}\n(compiled,) = coloring.load_dump({str(file.absolute())!r}).values()"
    )


def of_run(program: str, ranks: int, platform: str, timeout: float) -> str:
    counts = [ranks] if program == "plain_all_reduce" else []
    return (
        f"{_toolchain()}\n{_IMPORT}\n"
        f"results = coloring.execute_originals({counts}, device={platform!r}, timeout={timeout})\n"
        f"(result,) = results.where(program={program!r})\n"
        'assert result.verdict == "pass", result.detail'
    )


def with_reproducer(result: Result, recipe: str, *assertions: str) -> Result:
    """A recipe that raises needs no assertion. Anything but a finding is left as it is."""
    return attach(result, [recipe, *assertions]) if recipe else result


def _toolchain() -> str:
    return f"# The compiler is that of jaxlib {importlib.metadata.version('jaxlib')}."
