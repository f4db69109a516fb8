"""One `locate`, inside its own process: step through the program, and word what was found."""

import contextlib
import math
from collections.abc import Iterator

import torch

from explore.topics.split.fault import Fault, Walk
from explore.topics.split.op_history import Ref, Step, leading_to
from explore.topics.split.program import Program
from explore.topics.split.reproducers import op_script, script_parts
from explore.topics.split.worker import modes, xla
from explore.topics.split.worker.source_lines import Places
from explore.topics.split.worker.stepper import Finding, Found, Stepper


def walk(program: Program, functionalization: bool, raises: bool) -> Walk:
    """`raises` tells that the program is known to raise on XLA, in an op or outside any."""
    roots, tensors = program.tensors("xla")
    call = program.bind(tensors)
    stepper = Stepper(Places(call))
    try:
        with stepper:
            outputs, kept, _ = modes.invoke(call)
            gradients = modes.backward(outputs, roots)
        if not stepper.finding:
            results = [*outputs.values(), *tensors, *kept.values(), *gradients.values()]
            with contextlib.suppress(Found):
                stepper.finish(filter(torch.is_tensor, results))
    except Exception as error:  # `Found`, what the program has made of it, or an op's own
        if stepper.raised and stepper.raised[0] in (error, error.__cause__, error.__context__):
            stepper.finding = stepper.finding or stepper.raised[1]
        if not stepper.finding and not raises:
            raise
    if not (finding := stepper.finding or stepper.least_precise):
        return Walk(stepper.ops, tuple(stepper.uncompared))
    step = finding.step
    fault = Fault(
        **vars(step.place),
        op=step.op.name(),
        position=step.position,
        detail=finding.departure.detail,
        inputs=tuple(ref.layout for ref in step.inputs),
        outputs=tuple(ref.layout for ref in [*step.written, *step.made] if ref),
    )
    scripts = tuple(dict.fromkeys(_scripts(finding, stepper.history, functionalization)))
    return Walk(stepper.ops, tuple(stepper.uncompared), fault, not stepper.finding, scripts)


def _scripts(finding: Finding, history: list[Step], functionalization: bool) -> Iterator[str]:
    """The op alone, then with the views and writes before it; on random data, then on its own."""
    step, error = finding.step, finding.departure.max_abs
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
    trials = [(steps, {}) for steps in attempts] if finding.departure.plain else []
    if 0 < sum(t.nbytes for t in finding.values.values()) <= script_parts.MAX_EMBEDDED_BYTES:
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
