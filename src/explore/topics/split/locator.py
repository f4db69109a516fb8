"""From a wrong model to its first wrong op: the caller's side."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from explore.errors import InputError
from explore.measure.sweeps import function_name
from explore.topics.split import checks
from explore.topics.split.fault import Fault, Walk
from explore.topics.split.program import as_call, capture
from explore.topics.split.settings import NO_REFERENCE, Settings


def locate(
    fn: Callable[..., Any],
    *inputs: Any,
    functionalization: bool = False,
    device: str = "auto",
    kwargs: Mapping[str, Any] | None = None,
    prepare: Callable[[], object] | None = None,
    timeout: float | None = checks.TIMEOUT,
) -> Fault | None:
    """The first op of `fn(*inputs, **kwargs)`, forward or backward, that XLA gets wrong.

    The arguments are those of `check`, and the mode is lazy. If no single op is wrong, this prints
    a line that says so, and returns None.
    """
    settings = Settings(checks.device_type(device), prepare=prepare)
    blank = checks.one_blank(function_name(fn), "lazy", functionalization, settings)
    checks.require_torch_xla()
    program = capture(*as_call(fn, inputs, kwargs))
    (whole,) = checks.run([(program, blank, None)], settings, timeout)
    if whole.verdict == "skipped":  # a sweep keeps an interrupt to itself
        raise KeyboardInterrupt
    if whole.detail.startswith(NO_REFERENCE):
        raise InputError(f"Nothing to locate: {whole.detail}")
    walk: Walk = checks.ask(program, settings, timeout, "step", program, whole, settings)

    # A loss of precision is a fault only if the result as a whole suffers from it.
    matters = whole.verdict == "wrong" if walk.slight else whole.verdict != "pass"
    if walk.fault and matters:
        unprepared = replace(settings, prepare=None)
        for script in walk.scripts:
            if checks.ask(program, unprepared, timeout, "fails", script):
                return replace(walk.fault, reproducer=script)
        return walk.fault
    print(_why_none(walk, whole.verdict, whole.detail))
    return None


def _why_none(walk: Walk, verdict: str, detail: str) -> str:
    if (fault := walk.fault) and not walk.slight:
        return (
            f"The result is right on these inputs. {fault.op} ({fault._where()}) departs from "
            "the CPU, but that does not show in any output or gradient."
        )
    said = f"No single op is wrong: of {walk.ops:,} run on XLA, each matches the CPU to rounding"
    if walk.uncompared:
        said += f", except that {', '.join(walk.uncompared)} could not be compared"
    if verdict in ("pass", "measured"):
        return f"{said}."
    if verdict != "wrong":
        return f"{said}. Yet the run as a whole ends in {verdict}: {detail}"
    return (
        f"{said}. Yet the result as a whole is wrong ({detail}). Look at how the ops are "
        "fused, and for code that depends on the device."
    )
