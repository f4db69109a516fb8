"""Attaching a reproducer to a finding: `attach` for any, and those of `sweep` and `race`."""

import contextlib
import faulthandler
import functools
import importlib
import importlib.metadata
import platform
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from explore import secrets
from explore.measure.generators import SEEDING_CALLS, Seeds
from explore.measure.reproducers.literals import arguments
from explore.measure.reproducers.sources import Source, comment
from explore.results.result import FINDINGS, Result, case_text

MOST_CHARACTERS = 10_000_000  # in all the reproducers of one sweep

# How a script shows a finding, by what the function did. A call that raises or dies needs no more.
ENDINGS = {
    "raised": "{fn}({arguments})",
    "compared": "comparison = {fn}({arguments})\nassert comparison.ok, comparison",
    "gave one": "result = {fn}({arguments})\nassert result.verdict != {verdict!r}, result.detail",
    "gave several": (
        "for result in {fn}({arguments}):\n    assert result.verdict != {verdict!r}, result.detail"
    ),
    "gave nothing usable": (
        "(result,) = {explore}.sweep({fn}, [dict({arguments})])\n"
        "assert result.verdict != 'error', result.detail"
    ),
}
ENDING = "how it ended"  # the artifact in which a case tells the sweep its key of ENDINGS


class Reproducers:
    """The reproducers of one sweep. The function's source is written once, at the first finding."""

    def __init__(self, fn: Callable[..., Any], timeout: float | None) -> None:
        self._fn, self._timeout = fn, timeout
        self._room = MOST_CHARACTERS

    @functools.cached_property
    def _written(self) -> tuple[Source, str]:
        source = Source()
        return source, source.write(self._fn)

    def attach(self, result: Result, point: Mapping[str, Any], seeds: Seeds) -> Result:
        if result.verdict not in FINDINGS:
            return result
        artifacts = dict(result.artifacts)
        ending = artifacts.pop(ENDING, "raised")
        if "reproducer" not in artifacts:
            artifacts["reproducer"] = self._script(result, point, seeds, ending)
        return replace(result, artifacts=artifacts)

    def _script(self, result: Result, point: Mapping[str, Any], seeds: Seeds, ending: str) -> str:
        if self._room < 0:
            return "# INCOMPLETE: too many findings to write each out. Sweep this case alone.\n"
        shared, fn = self._written
        source = shared.copy()
        given = arguments((), point, source.write)
        explore = source.write(sys.modules["explore"]) if "{explore}" in ENDINGS[ending] else ""
        lines = _seeding(source, seeds)
        if result.verdict == "timeout" and ending == "raised":
            lines += [
                f"{source.write(faulthandler)}.dump_traceback_later({self._timeout}, exit=True)"
            ]
        last = ENDINGS[ending].format(
            fn=fn, arguments=given, verdict=result.verdict, explore=explore
        )
        text = attach(result, [*lines, last], source).artifacts["reproducer"]
        self._room -= len(text)
        return text


def of_contestant(result: Result, fn: Any, setup: Any, calls: int) -> Result:
    """`result`, with the script for a contestant that raised within `calls` calls."""
    source = Source()
    lines = [f"{source.write(step)}()" for step in (setup, fn) if step is not None]
    if calls > 1:
        lines = [f"for _ in range({calls}):", *(f"    {line}" for line in lines)]
    return attach(result, lines, source)


def attach(
    result: Result,
    lines: Iterable[str],
    source: Source | None = None,
    packages: Iterable[str] = (),
    before_imports: str = "",
) -> Result:
    """`result` with a reproducer, if it is a finding.

    The script is a comment on what was found, `before_imports`, the imports and definitions in
    `source`, and then `lines`. The comment has the versions of `packages` and of those imports.
    """
    if result.verdict not in FINDINGS:
        return result
    source = source.copy() if source else Source()
    lines, torch = list(lines), sys.modules.get("torch")
    if torch and torch.get_default_dtype() != torch.float32:
        dtype = source.write(torch.get_default_dtype())
        lines.insert(0, f"{source.write(torch)}.set_default_dtype({dtype})")
    case = f" ({case_text(result.case)})" if result.case else ""
    backend = "" if result.backend == "python" else f" on {result.backend}"
    finding = f"{result.verdict}: {result.check}{case}{backend}\n{result.detail}".strip()
    seen_with = _versions(*dict.fromkeys([*packages, *source.packages()]))
    heading = comment(f"{secrets.masked(finding)}\nSeen with {seen_with}.")
    parts = [heading, before_imports, str(source), "\n".join(lines).rstrip("\n")]
    text = "\n\n".join(filter(None, parts)) + "\n"
    return replace(result, artifacts={**result.artifacts, "reproducer": text})


def _seeding(source: Source, seeds: Seeds) -> list[str]:
    """The calls that seed the generators which the script imports.

    Any other third-party package might draw from any generator, so then all are seeded.
    """
    imported = set(source.packages())
    unknown = imported - {*SEEDING_CALLS, "explore", *sys.stdlib_module_names}
    return [
        f"{source.write(importlib.import_module(package))}.{SEEDING_CALLS[package]}({seed})"
        for package, seed in seeds.items()
        if package in imported or (unknown and package in sys.modules)
    ]


@functools.cache
def _versions(*packages: str) -> str:
    """Of Python and of those packages that are installed, named as for import or as for pip."""
    found = [f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"]
    for package in packages:
        if package in sys.stdlib_module_names:
            continue
        name = "accel-explore" if package == "explore" else package
        version = getattr(sys.modules.get(package), "__version__", None)
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {version or importlib.metadata.version(name)}")
    return ", ".join(found)
