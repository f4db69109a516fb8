"""Running batches of kernels on a runtime, so that one bad kernel costs only its own result."""

import contextlib
import functools
import importlib.util
import math
import re
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass

from explore import host
from explore.errors import one_line
from explore.results.result import Evidence, Verdict
from explore.topics.allreduce.kernels import Kernel
from explore.topics.allreduce.reference import Floats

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


def run_batches(
    run: Callable[[list[Launch]], list[Outcome]],
    batches: Sequence[Mapping[int, Launch]],
    *,
    jobs: int | None,
    timeout: float,
) -> Generator[tuple[int, Outcome], None, None]:
    """Each launch's outcome, by its key. A failed batch is halved until the culprit is alone."""
    while batches:
        calls = [functools.partial(run, list(batch.values())) for batch in batches]
        again = []
        for index, outcomes in _call_apart(calls, jobs or host.cores(), timeout):
            batch = list(batches[index].items())
            if not isinstance(outcomes, DidNotRun):
                yield from zip(batches[index], outcomes, strict=True)
            elif len(batch) == 1:
                yield batch[0][0], outcomes
            else:
                again += [dict(batch[: len(batch) // 2]), dict(batch[len(batch) // 2 :])]
        batches = again


def _call_apart(
    calls: Sequence[Callable[[], list[Outcome]]], jobs: int, timeout: float
) -> Iterator[tuple[int, list[Outcome] | DidNotRun]]:
    if importlib.util.find_spec("cloudpickle") is None:  # a bare GPU host: run in this process
        for index, call in enumerate(calls):
            try:
                yield index, call()
            except Exception as error:
                yield index, DidNotRun("error", one_line(error), traceback.format_exc())
        return
    from explore.measure.isolation import run_isolated

    replies = run_isolated(calls, jobs=jobs, timeout=timeout, preload=[__name__])
    with contextlib.closing(replies):
        for index, reply, outcomes in replies:
            if reply.ending != "returned":
                outcomes = DidNotRun(reply.ending, reply.detail, reply.log)
            yield index, outcomes
