"""One `locate`, inside its own process: step through the program, and describe what was found."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from explore.errors import one_line
from explore.results import Case, Result
from explore.topics.split.locating.fault import Fault, Suspect, Walk
from explore.topics.split.locating.op_history import Ref, Step, leading_to
from explore.topics.split.program import Program
from explore.topics.split.reproducers import op_script
from explore.topics.split.settings import ONLY_XLA_ACCEPTS, Search, Settings
from explore.topics.split.worker import judging, modes, training, xla
from explore.topics.split.worker.stepping import graphs, writes
from explore.topics.split.worker.stepping.source_lines import Places
from explore.topics.split.worker.stepping.stepper import Finding, Found, Stepper
from explore.topics.split.worker.stepping.wholes import Wholes

_MOST_BYTES = 64 << 20  # of an op's own inputs, for a reproducer to be tried on them


def walk(program: Program, whole: Result, settings: Settings, search: Search) -> Walk:
    """Search a program whose verdict as a whole is `whole`."""
    with judging.runtime(whole.case["functionalization"], settings, save_hlo=False):
        if settings.prepare:
            settings.prepare()
        if whole.detail.startswith(ONLY_XLA_ACCEPTS):
            refused = _refused_line(program)
            return Walk(0, (), (Suspect(refused),) if refused else ())
        stepper = _step_through(
            program, str(whole.case["mode"]), search, whole.verdict in ("error", "crash")
        )
        functionalization = bool(whole.case["functionalization"])
        findings = stepper.findings or list(filter(None, [stepper.least_precise]))
        suspects = [
            Suspect(_fault(f), tuple(dict(_scripts(f, stepper.history, functionalization)).items()))
            for f in findings
        ]
        only_imprecise = bool(findings) and not stepper.findings
        extra = None
        if stepper.raising_line and whole.detail.endswith(stepper.cut_short):
            extra = stepper.raising_line
        if (
            whole.verdict == "wrong"
            and stepper.mode == "lazy"
            and (search.go_on or not stepper.findings)
        ):
            extra = writes.misdirected_write(program)
        known = {(f.step.place.filename, f.step.place.lineno) for f in stepper.findings}
        if extra and (extra.filename, extra.lineno) not in known:
            suspects, only_imprecise = [*suspects[: len(stepper.findings)], Suspect(extra)], False
        uncompared = tuple(stepper.uncompared)
        return Walk(stepper.ops, uncompared, tuple(suspects), only_imprecise, stepper.cut_short)


def first_op(program: Program, case: Case) -> str:
    """The name of the first op that is plainly wrong, and wrong by itself too; or else nothing."""
    with contextlib.suppress(Exception):
        stepper = _step_through(program, case.values["mode"], Search(), may_raise=False)
        finding = stepper.findings[0]
        scripts = _scripts(finding, stepper.history, bool(case.values["functionalization"]))
        if not finding.is_repeatable or any(judging.run_script(*s)[0] == "wrong" for s in scripts):
            return str(finding.step.op.name())
    return ""


def _step_through(program: Program, mode: str, search: Search, may_raise: bool) -> Stepper:
    stepper = Stepper(mode if mode in ("compile", "export") else "lazy", search)
    try:
        if mode == "compile":
            graphs.step_compiled(program, stepper)
        elif mode == "export":
            graphs.step_exported(program, stepper)
        else:
            _step_lazily(program, stepper)
    except Exception as error:  # `Found`, what the program has made of it, or an op's own
        if stepper.raised and stepper.raised[0] in (error, error.__cause__, error.__context__):
            stepper.note(stepper.raised[1])
        if not stepper.findings and not may_raise:
            raise
        stepper.cut_short = "" if isinstance(error, Found) else one_line(error)
    return stepper


def _step_lazily(program: Program, stepper: Stepper) -> None:
    roots, tensors = program.tensors("xla")
    call = program.bind(tensors)
    places = Places(call)
    stepper.here = places.here
    try:
        with stepper, Wholes(stepper):
            left = modes.with_gradients(program, roots, call, fed={})
    except Exception as error:
        if stepper.is_searching and not (stepper.raised and stepper.raised[0] is error):
            stepper.raising_line = places.of_error(error, "only XLA raises")
        raise
    if stepper.is_searching:
        results = [*left.outputs.values(), *tensors, *left.kept.values(), *left.gradients.values()]
        with contextlib.suppress(Found):
            stepper.finish(filter(torch.is_tensor, results))


def _refused_line(program: Program) -> Fault | None:
    roots, tensors = program.tensors("cpu")
    places = Places(call := program.bind(tensors))
    try:
        with training.cpu_as_xla(set()):
            modes.with_gradients(program, roots, call, fed={})
    except Exception as error:
        return places.of_error(error, "the CPU refuses this call, and XLA accepts it:")
    return None


def _fault(finding: Finding) -> Fault:
    step = finding.step
    return Fault(
        **vars(step.place),
        op=step.op.name(),
        position=step.position,
        detail=finding.difference.detail,
        inputs=tuple(ref.layout for ref in step.inputs),
        outputs=tuple(ref.layout for ref in [*step.written, *step.made] if ref),
    )


def _scripts(
    finding: Finding, history: list[Step], functionalization: bool
) -> Iterator[tuple[str, Any]]:
    """The op alone, then with the views and writes before it; on random data, then on its own."""
    if not finding.is_repeatable:
        return
    step, error = finding.step, finding.difference.max_abs
    shown = finding.shown or [*step.written, *filter(None, step.made)]
    # Half of the error that was seen, so that the script cannot fail by rounding alone.
    own = error / 2 if 0 < error < math.inf else 1.0
    dtypes = [t for ref in shown for t in [ref.layout.dtype] if t.is_floating_point or t.is_complex]
    loose = max((4 * torch.finfo(dtype).eps ** 0.5 for dtype in dtypes), default=0.0)
    exact = step.kind == "view" or not dtypes
    attempts = [leading_to(history, step, shown, all_writes) for all_writes in (False, True)]
    if finding.values or not step.inputs:
        attempts.insert(0, [step])
    else:  # printing a view parts it from its base as a sync does, and no dispatch mode sees that
        at = attempts[0].index(step)
        attempts.append([*attempts[0][:at], Step("sync"), *attempts[0][at:]])
    trials: list[tuple[list[Step], dict[Ref, torch.Tensor]]]
    trials = [(steps, {}) for steps in attempts] if finding.difference.plain else []
    if 0 < sum(t.nbytes for t in finding.values.values()) <= _MOST_BYTES:
        trials.append(([step], finding.values))
    for steps, values in trials:
        yield op_script.script(
            steps,
            shown,
            functionalization=functionalization,
            device_type=xla.device_type(),
            tolerances=(0, 0) if exact else (0, own) if values else (loose, loose),
            values=values,
        )
