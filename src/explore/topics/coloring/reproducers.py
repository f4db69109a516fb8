"""A finding as a script. Its first part is a recipe: Python that makes the Assignment `compiled`.

jaxlib alone cannot compile for a GPU that is not there, so the scripts use this package.
"""

import functools
import importlib.metadata
import inspect
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from explore.measure.reproducers.literals import block, without_large_constants
from explore.measure.reproducers.paths import shortened_in
from explore.measure.reproducers.scripts import attach
from explore.measure.reproducers.sources import Source, comment
from explore.results import FINDINGS, Result

_MOST_CHARACTERS = 1_000_000
_IMPORT = "from explore.topics import coloring\n"

Recipe = Callable[[Source], str]  # written only for a finding; it adds to the Source what it needs


def of_text(text: str, options: Mapping[str, Any], source: Source) -> str:
    """`options` are those of `compile_hlo`."""
    shown = without_large_constants(text)
    if shown != text or len(text) > _MOST_CHARACTERS:
        lead = f"{comment(shown)}\n" if len(shown) <= _MOST_CHARACTERS else ""
        assignment = f"{lead}text = {source.saved(text)}"
    else:  # its metadata may name source files
        assignment = f"text = {block(shortened_in(text))}"
    given = "".join(
        f"    {name}={'coloring.' if is_dataclass(value) else ''}{value!r},\n"  # a Target is one
        for name, value in options.items()
        if value
    )
    call = f"coloring.compile_hlo(\n    text,\n{shortened_in(given)})"
    return f"{_toolchain()} It needs no GPU.\n{_IMPORT}\n{assignment}\ncompiled = {call}"


def of_function(fn: Callable[..., Any], recipe: Recipe) -> Recipe:
    """The recipe of what JAX lowered `fn` to, under the source of `fn`."""
    shown = Source()
    shown.write(inspect.unwrap(fn))
    lead = comment(f"The text below is what JAX made of this function.\n{shown}")
    return functools.partial(_under, lead, recipe)


def _under(lead: str, recipe: Recipe, source: Source) -> str:
    return f"{lead}\n\n{recipe(source)}"


def of_dump(file: Path, source: Source) -> str:
    return (
        "# This reads a dump, so send the module's files along with it.\n"
        f"{_IMPORT}\n(compiled,) = coloring.load_dump({source.write(str(file))}).values()"
    )


def of_run(program: str, ranks: int, platform: str, timeout: float, source: Source) -> str:
    counts = [ranks] if program == "plain_all_reduce" else []
    return (
        f"{_toolchain()}\n{_IMPORT}\n"
        f"results = coloring.execute_originals({counts}, device={platform!r}, timeout={timeout})\n"
        f"(result,) = results.where(program={program!r})\n"
        'assert result.verdict == "pass", result.detail'
    )


def with_reproducer(result: Result, recipe: Recipe | None, *assertions: str) -> Result:
    """A recipe that raises needs no assertion. Anything but a finding is left as it is."""
    if not recipe or result.verdict not in FINDINGS:
        return result
    return attach(result, [recipe(source := Source()), *assertions], source)


def _toolchain() -> str:
    return f"# The compiler is that of jaxlib {importlib.metadata.version('jaxlib')}."
