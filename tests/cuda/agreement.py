"""Does the simulator agree with a real GPU, and with compute-sanitizer, on the very same PTX?"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from explore import host
from explore.cuda import device, launcher, sanitizer
from explore.cuda.arguments import Arguments
from explore.cuda.checks import SURVIVABLE, unfinished
from explore.cuda.findings import Hazard
from explore.cuda.launcher import MAX_STEPS, Call
from explore.measure.comparison import compare_at, error_metrics, merge, verdict_of
from explore.measure.sweeps import failed
from explore.results import Result
from explore.words import listed

# The kinds of hazard that each of the sanitizer's tools looks for.
TOOLS = {
    "racecheck": ("race",),
    "synccheck": ("barrier", "mask"),
    "memcheck": ("bounds", "alignment"),
}
_NO_SANITIZER = "compute-sanitizer is not on the PATH. It comes with NVIDIA's CUDA toolkit."


@dataclass(frozen=True)
class Subject:
    """A launch to compare. `tolerance` holds rtol and atol, for approximate instructions."""

    case: dict[str, Any]
    call: Call
    tolerance: Mapping[str, float] = field(default_factory=dict)
    tools: Sequence[str] = ()


def compare_all(prefix: str, subjects: Sequence[Subject]) -> Iterator[Result]:
    """`<prefix>/same_values` for each subject, then `<prefix>/<tool>` for each of its tools."""
    sanitized: list[tuple[Result, Call, list[Hazard]]] = []
    for subject in subjects:
        template = Result(f"{prefix}/same_values", subject.case, "cupy:cuda", "none", "skipped")
        try:
            simulated = subject.call.bind()
            launch, _ = launcher.simulate(subject.call, simulated, MAX_STEPS)
            hazards = list(launch.log.hazards.values())
            result = _same_values(template, subject, simulated, hazards)
        except Exception as error:
            yield unfinished(template, error)
            continue
        yield result
        for tool in subject.tools:
            named = replace(template, check=f"{prefix}/{tool}", backend="compute-sanitizer")
            sanitized.append((named, subject.call, hazards))
    with ThreadPoolExecutor(host.cores()) as pool:
        yield from pool.map(lambda job: _same_hazards(*job), sanitized)


def _same_values(
    template: Result, subject: Subject, simulated: Arguments, hazards: list[Hazard]
) -> Result:
    """Launch on the GPU, and compare with the arguments as the simulator left them."""
    call, real = subject.call, subject.call.bind()
    if why := host.obstacle("cuda", "cupy"):
        return replace(template, detail=why)
    if unsafe := [hazard for hazard in hazards if hazard.kind not in SURVIVABLE]:
        return replace(template, detail=f"Its values are undefined: {unsafe[0]}")
    try:
        device.run(call.kernel, real, call.grid, call.shared)
    except Exception as error:
        return failed(template, error)

    pairs = [
        (a.name, a.result(), b.result()) for a, b in zip(simulated.views, real.views, strict=True)
    ]
    ran = replace(template, evidence="accelerator", verdict="pass")
    if all(
        a.data.tobytes() == b.data.tobytes()
        for a, b in zip(simulated.allocations, real.allocations, strict=True)
    ):
        return replace(ran, detail="bit for bit")
    rtol, atol = (subject.tolerance.get(name) for name in ("rtol", "atol"))
    comparison = merge([compare_at(*pair, rtol, atol) for pair in pairs])
    result = replace(ran, metrics=error_metrics(comparison), detail=repr(comparison))
    if hazards:
        return replace(result, verdict="measured", detail=f"Its race may decide: {result.detail}")
    return replace(result, verdict=verdict_of(comparison))


def _same_hazards(template: Result, call: Call, hazards: list[Hazard]) -> Result:
    if why := host.obstacle("cuda", "cupy") or (None if sanitizer.program() else _NO_SANITIZER):
        return replace(template, detail=why)
    tool = template.check.rpartition("/")[2]
    return judge(template, tool, hazards, sanitizer.run(call, tool))


def judge(template: Result, tool: str, hazards: list[Hazard], outcome: sanitizer.Outcome) -> Result:
    """`pass` if both find a hazard of the tool's kinds, or neither does."""
    log = {"log": outcome.log[-4000:]}
    if outcome.trouble:
        return replace(template, verdict="error", detail=outcome.trouble, artifacts=log)
    ours = [hazard for hazard in hazards if hazard.kind in TOOLS[tool]]
    ran = replace(template, evidence="accelerator", verdict="pass")
    if ours and outcome.reports:
        lines = {line for hazard in ours for line in (hazard.line, hazard.other_line)}
        common = sorted(line for _, line in outcome.places if line in lines)
        same = f"both name line {listed(map(str, common))}" if common else "no line is common"
        return replace(ran, detail=f"Both find it, and {same}: {ours[0]}", artifacts=log)
    if outcome.reports:
        missed = f"The simulator misses this: {outcome.reports[0]}"
        return replace(ran, verdict="wrong", detail=missed, artifacts=log)
    if not ours:
        return replace(ran, detail="Neither finds a hazard.")
    if all(hazard.space == "global" for hazard in ours):
        unseen = f"racecheck does not watch global memory, where the simulator finds: {ours[0]}"
        return replace(ran, verdict="measured", detail=unseen)
    return replace(
        ran, verdict="wrong", detail=f"Only the simulator finds: {ours[0]}", artifacts=log
    )
