"""`check`, `survey` and `observe`: run a function on torch-xla, and compare it with the CPU."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from explore import validate
from explore.measure.comparison import require_tolerances
from explore.measure.reproducers.scripts import attach
from explore.measure.sweeps import Job, function_name, run_apart
from explore.results import Result, Results
from explore.results.result import FINDINGS
from explore.topics.split import cases, processes
from explore.topics.split.cases import MODES, TIMEOUT
from explore.topics.split.probes import PROBES
from explore.topics.split.processes import in_worker
from explore.topics.split.program import Call, Program, as_call, capture
from explore.topics.split.reproducers.case_script import CaseScripts
from explore.topics.split.settings import Observation, Settings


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
    that requires one. Each case runs in a separate process, on copies of your tensors.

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
    settings = Settings(cases.device_type(device), rtol, atol, fullgraph, prepare)
    call = as_call(fn, inputs, kwargs)
    name = str(name or function_name(call[0]))
    templates = cases.templates(name, modes, functionalization, settings.device_type)
    return check_call(call, templates, settings, timeout)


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
    unnamed = cases.templates("", modes, functionalization, settings.device_type)
    templates, prepared = [], []
    for name in validate.names("probe", PROBES if names is None else names, PROBES):
        x = torch.randn(PROBES[name].shape, generator=generator.manual_seed(seed))
        own = [replace(template, check=f"split/{name}") for template in unnamed]
        templates += own
        prepared += _prepare((PROBES[name].fn, (x,), {}), own, settings)
    # Export comes last, since a failed one can leave torch-xla's settings changed.
    prepared.sort(key=lambda case: MODES.index(str(case.template.case["mode"])))
    groups = [
        [case for case in prepared if case.template.case["functionalization"] is flag]
        for flag in (True, False)
    ]
    batches = [[case.work(settings, shared=True) for case in group] for group in groups]
    answers = processes.run_shared("split", batches, settings, TIMEOUT)
    prepared = [case for group in groups for case in group]
    judged = [
        answer.as_failure(case.template) if answer.failure else answer.value[0]
        for case, answer in zip(prepared, answers, strict=True)
    ]
    return _finish(templates, prepared, judged, settings, TIMEOUT)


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
    template = cases.one_template("observe", mode, functionalization, settings.device_type)
    program = capture(*as_call(fn, inputs, None))
    work = in_worker("case.observe", program, template, settings)
    observation: Observation = processes.run_alone(
        "running", work, settings, TIMEOUT, program
    ).returned()
    return observation


def check_call(
    call: Call, templates: Sequence[Result], settings: Settings, timeout: float | None
) -> Results:
    """Judge one call in the cases that `templates` name, each in a process of its own."""
    prepared = _prepare(call, templates, settings)
    judged = run_apart(
        templates[0].check,
        [Job(case.template, case.work(settings, shared=False)) for case in prepared],
        timeout=timeout,
        **processes.launch_options(settings, (case.program for case in prepared)),
    )
    return _finish(templates, prepared, judged, settings, timeout)


@dataclass(frozen=True)
class _PreparedCase:
    template: Result
    program: Program
    scripts: CaseScripts

    def work(self, settings: Settings, shared: bool) -> processes.Work:
        script = self.scripts.standalone(self.template)
        return in_worker("case.judge", self.program, self.template, settings, script, shared)


def _prepare(call: Call, templates: Sequence[Result], settings: Settings) -> list[_PreparedCase]:
    """The cases that can run here."""
    if not (runnable := list(filter(cases.can_run, templates))):
        return []
    program = capture(*call)
    scripts = CaseScripts(call, program, settings)
    return [_PreparedCase(template, program, scripts) for template in runnable]


def _finish(
    templates: Sequence[Result],
    prepared: Sequence[_PreparedCase],
    judged: Sequence[Result],
    settings: Settings,
    timeout: float | None,
) -> Results:
    """The results in the order of `templates`, each finding with its reproducer and its cause."""
    finished = {
        id(case.template): _with_reproducer(result, case, settings, timeout)
        for case, result in zip(prepared, judged, strict=True)
    }
    results = Results(finished.get(id(template), template) for template in templates)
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


def _with_reproducer(
    result: Result, case: _PreparedCase, settings: Settings, timeout: float | None
) -> Result:
    if result.verdict not in FINDINGS or "reproducer" in result.artifacts:
        return result
    # A case that died could not try its own script.
    if result.verdict == "crash" and (script := case.scripts.standalone(case.template)):
        work = in_worker("case.run_script", script)
        ending = processes.run_alone("trying a reproducer", work, settings, timeout, case.program)
        if ending.script_verdict() == "crash":
            return attach(result, [script])
    return case.scripts.through_check(result, timeout)
