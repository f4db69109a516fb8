"""`check`, `survey` and `observe`: run a function on torch-xla, and compare it with the CPU."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from explore import validate
from explore.errors import InputError
from explore.measure.comparison import require_tolerances
from explore.measure.jobs import Job, run_jobs
from explore.measure.sweeps import function_name
from explore.results import FINDINGS, Case, Results
from explore.running import interrupts
from explore.running.calls import run_one
from explore.topics.split import cases
from explore.topics.split.cases import MODES, TIMEOUT, Settings, in_worker
from explore.topics.split.probes import PROBES
from explore.topics.split.program import Call, as_call, capture
from explore.topics.split.scripts import CaseScripts


def check(
    fn: Callable[..., Any],
    *inputs: Any,
    name: str | None = None,
    device: str = "auto",
    modes: str | Iterable[str] | None = None,
    functionalization: bool | Iterable[bool] = (True, False),
    kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    fullgraph: bool = False,
    prepare: Callable[[], object] | None = None,
    timeout: float | None = TIMEOUT,
) -> Results:
    """Run `fn(*inputs, **kwargs)` on torch-xla, and compare it with CPU eager.

    This compares the outputs, every tensor that is written to, and the gradient of every tensor
    that requires one. `fn` may be a whole training step: then the gradients are compared where
    the optimizer reads them. Both sides get the same random numbers and the same autocast.
    Each case runs in a separate process, on copies of your tensors.

    Args:
        fn: A function or an `nn.Module`.
        inputs: Its arguments, with their tensors on the CPU.
        name: The check is called `split/<name>`. By default this is the function's name.
        device: "auto", "cpu", "tpu" or "neuron".
        modes: One or several of "lazy", "eager", "compile", "trace" and "export"; by default all.
        functionalization: True, False or both.
        kwargs: Keyword arguments for `fn`.
        rtol: The relative tolerance. By default it comes from the dtype, and a larger difference
            still passes if rounding explains it. Giving `rtol` or `atol` turns that rule off.
        atol: The absolute tolerance, likewise.
        fullgraph: Passed to `torch.compile`.
        prepare: Set-up code to run in each case's process, such as `split.use_slices`.
        timeout: Seconds for each case, or None for no limit.

    Returns:
        A Result for each case, with the keys `functionalization` and `mode`. Each finding has a
        script as its artifact `reproducer`.
    """
    require_tolerances(rtol, atol)
    settings = Settings(cases.device_type(device), timeout, rtol, atol, fullgraph, prepare)
    call = as_call(fn, inputs, kwargs)
    name = str(name or function_name(call[0]))
    return check_calls([(call, settings.cases(name, modes, functionalization))], settings)


def survey(
    names: str | Iterable[str] | None = None,
    *,
    device: str = "auto",
    modes: str | Iterable[str] | None = None,
    functionalization: bool | Iterable[bool] = (True, False),
    seed: int = 0,
) -> Results:
    """Check the view programs in `PROBES`, as `check` would.

    The cases share one process for each setting of functionalization, so that an accelerator's
    runtime starts twice, and once more after each crash.

    Args:
        names: One or several keys of `PROBES`; by default all.
        device: As for `check`.
        modes: As for `check`.
        functionalization: As for `check`.
        seed: For the normal random data.
    """
    settings = Settings(cases.device_type(device))
    generator, seed = torch.Generator(), validate.seed(seed)
    named, calls = settings.cases("probe", modes, functionalization), []
    for name in validate.names("probe", PROBES if names is None else names, PROBES):
        x = torch.randn(PROBES[name].shape, generator=generator.manual_seed(seed))
        own = [replace(case, check=f"split/{name}") for case in named]
        calls.append((as_call(PROBES[name].fn, (x,), None), own))
    return check_calls(calls, settings, shared=True)


@dataclass(frozen=True)
class Observation:
    """What XLA made of a function: its tensor outputs in order, and the graphs that it ran."""

    outputs: tuple[torch.Tensor, ...]
    hlo: str = field(repr=False)


def observe(
    fn: Callable[..., Any],
    *inputs: Any,
    functionalization: bool,
    mode: str = "lazy",
    device: str = "auto",
) -> Observation:
    """Run one case, and return its `.outputs` and its `.hlo` instead of a verdict.

    Args:
        fn: A function or an `nn.Module`.
        inputs: Its arguments.
        functionalization: True or False.
        mode: One of the modes of `check`.
        device: As for `check`.
    """
    settings = Settings(cases.device_type(device))
    if functionalization not in (True, False):
        raise InputError(f"functionalization is True or False here, not {functionalization!r}.")
    (case,) = settings.cases("observe", [mode], functionalization)
    settings.require_runnable(case)
    program = capture(*as_call(fn, inputs, None))
    work = in_worker("trials.observe", program, case, settings)
    return Observation(*run_one("running", work, settings.isolation(program)).returned())


@interrupts.scope()
def check_calls(
    calls: Sequence[tuple[Call, Sequence[Case]]], settings: Settings, shared: bool = False
) -> Results:
    """Judge each call in its cases. With `shared`, cases with one setting share a process."""
    jobs: list[Job] = []
    scripts: list[CaseScripts] = []  # of each job
    for call, named in calls:
        if runnable := [case for case in named if not settings.refusal(case)]:
            writer = CaseScripts(call, settings)
            for case in runnable:
                given = writer.program, case, settings, writer.standalone(case.values), shared
                jobs.append(Job(case, in_worker("trials.judge_case", *given)))
                scripts.append(writer)
    # Export comes last, since a failed one can leave torch-xla's settings changed.
    order = sorted(range(len(jobs)), key=lambda i: MODES.index(jobs[i].case.values["mode"]))
    batches = [
        [i for i in order if jobs[i].case.values["functionalization"] is flag]
        for flag in (True, False)
    ]
    where = settings.isolation(*(writer.program for writer in scripts))
    label = "split" if shared else calls[0][1][0].check
    judged = run_jobs(label, jobs, where, batches if shared else None)
    finished = map(CaseScripts.attached, scripts, judged)
    results = Results(settings.refusal(c) or next(finished) for _, named in calls for c in named)
    # The flag is to blame if the same case passes with functionalization on.
    cured = {
        (r.check, r.case["mode"]) for r in results.where(functionalization=True, verdict="pass")
    }
    return Results(
        replace(result, cause="functionalization is off")
        if result.verdict in FINDINGS and (result.check, result.case["mode"]) in cured
        else result
        for result in results
    )
