"""Running batches of kernels on a runtime, so that one bad kernel costs only its own result."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from explore.results import Evidence, Verdict
from explore.running.calls import run_calls
from explore.running.processes import Isolation
from explore.topics.allreduce.kernels import Floats, Kernel

Launch = tuple[Kernel, Sequence[Floats]]  # a kernel, and the inputs to run it on
_ENTRY = re.compile(
    r"\b(?:void\s+__global__|(?:__global__|__kernel|kernel)\b[^;{]*?\bvoid)\b"
    r"[^;{]*?\b(?!__)(\w+)\s*\("
)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DEFINED = re.compile(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)")


@dataclass(frozen=True)
class Ran:
    outputs: list[Floats]
    evidence: Evidence
    device: str


@dataclass(frozen=True)
class DidNotRun:
    verdict: Verdict
    detail: str
    log: str = ""


Outcome = Ran | DidNotRun


def refusal(kernel: Kernel, device: str, threads: int, axes: Sequence[int]) -> DidNotRun | None:
    """A skip, if the block is past the device's limit in all or along (x, y, z)."""
    if (needed := math.prod(kernel.shape)) > threads:
        return DidNotRun("skipped", f"{device} allows {threads} threads a block; this has {needed}")
    for axis, length, limit in zip("xyz", kernel.shape[::-1], axes, strict=False):
        if length > limit:
            detail = f"{device} allows {limit} threads along {axis}; this has {length}"
            return DidNotRun("skipped", detail)
    return None


def entry_point(source: str) -> str:
    found = _ENTRY.search(_COMMENT.sub(" ", source))
    return found[1] if found else "main_kernel"


def one_program(sources: Sequence[str]) -> tuple[str, list[str]]:
    """Several sources as one, and their kernels' names. A compiler's start-up is its main cost."""
    if len(sources) == 1:
        return sources[0], [entry_point(sources[0])]
    names, parts = [f"allreduce_{i}" for i in range(len(sources))], []
    for source, name in zip(sources, names, strict=True):
        entry = entry_point(source)
        forget = "".join(f"#undef {macro}\n" for macro in {entry, *_DEFINED.findall(source)})
        parts.append(f"#define {entry} {name}\n{source}\n{forget}")
    return "".join(parts), names


def launch_all(
    run: Callable[[list[Launch]], list[Outcome]],
    batches: Sequence[Mapping[int, Launch]],
    *,
    jobs: int,
    timeout: float,
) -> dict[int, Outcome]:
    """Each launch's outcome, by its key. A failed batch is halved until the culprit is alone."""
    outcomes: dict[int, Outcome] = {}
    while batches:
        calls = [functools.partial(run, list(batch.values())) for batch in batches]
        ends, halves = (
            run_calls("allreduce: launch", calls, Isolation(jobs, timeout, [__name__])),
            [],
        )
        for batch, end in zip(batches, ends, strict=True):
            if end.ending == "returned":
                outcomes |= zip(batch, end.value, strict=True)
            elif end.ending == "interrupted":
                outcomes |= dict.fromkeys(batch, DidNotRun("skipped", end.detail))
            elif len(batch) == 1:
                outcomes |= dict.fromkeys(batch, DidNotRun(end.ending, end.detail, end.log))
            else:
                items, middle = list(batch.items()), len(batch) // 2
                halves += [dict(items[:middle]), dict(items[middle:])]
        batches = halves
    return outcomes
