"""The simulator as its users meet it: one run, or a kernel's verdicts on values and on hazards."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from explore import packages
from explore.errors import InputError, one_of
from explore.measure.sweeps import failed
from explore.results import Metric, Result
from explore.topics.allreduce.findings import MAX_STEPS, Hazard, NotModelled, Simulation, StepLimit
from explore.topics.allreduce.kernels import Kernel, as_kernels
from explore.topics.allreduce.reference import inputs, judge

LANES = (16, 32, 64)
_CAUSES = {
    "race": "a data race",
    "undefined": "a use of an undefined value",
    "mask": "a bad lane mask",
    "lane": "a shuffle out of range",
    "barrier": "a divergent barrier",
    "bounds": "an access out of bounds",
}


def simulate(
    kernel: Kernel, data: ArrayLike | None = None, *, lanes: int = 32, max_steps: int = MAX_STEPS
) -> Simulation:
    """Run the source once on `data`, which is [1, d1, d2, d3] (default: TVM's test data).

    Raises NotModelled for source that is beyond the model, and StepLimit after `max_steps`
    statements.
    """
    as_kernels([kernel])
    require_model(lanes, max_steps)
    if why := packages.missing(["pycparser"]):
        raise InputError(why)
    if hasattr(data, "detach"):  # a torch tensor, of any dtype and on any device
        data = data.detach().float().cpu()  # type: ignore[union-attr]
    given = inputs(kernel, 0)[0] if data is None else np.asarray(data, np.float32)
    if given.shape not in (kernel.shape, (1, *kernel.shape)):
        raise InputError(f"This kernel takes {[1, *kernel.shape]}, not {list(given.shape)}.")
    return _launch(kernel, given, lanes, max_steps)


def _launch(kernel: Kernel, data: ArrayLike, lanes: int, max_steps: int) -> Simulation:
    from explore.topics.allreduce.simulator.launch import launch

    shaped = np.asarray(data, np.float32).reshape(1, *kernel.shape)
    return launch(kernel.source, kernel.target, shaped, lanes, max_steps)


def require_model(lanes: int, max_steps: int) -> None:
    one_of("number of lanes", lanes, LANES)
    if not max_steps >= 1:
        raise InputError(f"max_steps must be 1 or more, not {max_steps!r}.")


def verdicts(
    values: Result, hazards: Result, kernel: Kernel, seed: int, lanes: int, max_steps: int
) -> tuple[list[Result], bool]:
    """The two blank results filled in, from a run on each input.

    With them, whether a real device could hang on this kernel or write outside its memory.
    """
    source = {"source": kernel.source}
    try:
        runs = [_launch(kernel, data, lanes, max_steps) for data in inputs(kernel, seed)]
    except Exception as error:
        return [_unfinished(replace(b, artifacts=source), error) for b in (values, hazards)], True

    values = judge(replace(values, evidence="simulated"), kernel, seed, [r.output for r in runs])
    once: dict[tuple[str, int], Hazard] = {}
    for hazard in (hazard for run in runs for hazard in run.hazards):
        once.setdefault((hazard.kind, hazard.line), hazard)
    found = list(once.values())
    metrics = {
        "hazards": Metric(len(found), better="lower"),
        "barriers": Metric(runs[0].barriers),
        "warp_barriers": Metric(runs[0].warp_barriers),
        "shuffles": Metric(runs[0].shuffles),
    }
    hazards = replace(hazards, evidence="simulated", metrics=metrics)
    if not found:
        return [values, replace(hazards, verdict="pass", detail="no hazard found")], False
    lines = kernel.source.split("\n")
    listing = "\n".join(f"{h}\n    {''.join(lines[h.line - 1 : h.line]).strip()}" for h in found)
    hazards = replace(
        hazards,
        verdict="hazard",
        detail=f"{found[0]}" + (f" (and {len(found) - 1} more)" if found[1:] else ""),
        cause=f"{kernel.target}: {_CAUSES[found[0].kind]}",
        artifacts={"hazards": listing, **source},
    )
    return [values, hazards], any(hazard.kind not in ("race", "lane") for hazard in found)


def _unfinished(blank: Result, error: Exception) -> Result:
    if isinstance(error, NotModelled):
        return replace(blank, verdict="unsupported", detail=str(error))
    if isinstance(error, StepLimit):
        return replace(blank, evidence="simulated", verdict="timeout", detail=str(error))
    return failed(blank, error)
