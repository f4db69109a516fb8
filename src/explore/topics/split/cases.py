"""The cases of a check: one for each mode and each setting of functionalization."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from explore import host, validate
from explore.errors import InputError, one_of
from explore.results import Result
from explore.results.result import Plain
from explore.topics.split import processes

MODES = ("lazy", "eager", "compile", "trace", "export")
TIMEOUT = 600.0
_DEVICES = ("tpu", "neuron", "cpu")
_NOT_ON_NEURON = {
    "eager": "torch-xla's eager mode",
    "compile": "torch.compile",
    "export": "running an exported StableHLO program",
}


def device_type(device: str) -> str:
    """The device to use, as PJRT names it."""
    return host.pick_device(device, among=_DEVICES).upper()


def templates(
    name: str,
    modes: str | Iterable[str] | None,
    functionalization: bool | Iterable[bool],
    device_type: str,
) -> list[Result]:
    """A Result for each case, which names it and does not have its verdict yet.

    A case that cannot run here has its final verdict already, and the reason as its detail.
    """
    chosen = validate.names("mode", MODES if modes is None else modes, MODES)
    flags: Sequence[Any] = (
        list(dict.fromkeys(functionalization))
        if isinstance(functionalization, Iterable)
        else [functionalization]
    )
    if not flags or any(flag not in (True, False) for flag in flags):
        raise InputError(f"functionalization is True, False or both, not {functionalization!r}.")
    check = name if name.startswith("split/") else f"split/{name}"
    missing = processes.missing_packages() or ""
    cases = []
    for flag in flags:
        for mode in chosen:
            case: dict[str, Plain] = {"functionalization": bool(flag), "mode": mode}
            template = Result(check, case, _backend(mode, device_type), "none", "skipped")
            if device_type == "NEURON" and mode in _NOT_ON_NEURON:
                why = f"torch-neuronx does not support {_NOT_ON_NEURON[mode]}. Use lazy or trace."
                cases.append(replace(template, verdict="unsupported", detail=why))
            else:
                cases.append(replace(template, detail=missing))
    return cases


def can_run(template: Result) -> bool:
    return not template.detail


def one_template(name: str, mode: str, functionalization: bool, device_type: str) -> Result:
    """The template of a single case. If it cannot run here, that is an error."""
    if functionalization not in (True, False):
        raise InputError(f"functionalization is True or False here, not {functionalization!r}.")
    one_of("mode", mode, MODES)
    (template,) = templates(name, mode, functionalization, device_type)
    if not can_run(template):
        raise RuntimeError(template.detail)
    return template


def _backend(mode: str, device_type: str) -> str:
    if mode != "trace":
        return f"torch-xla:{device_type}"
    if device_type == "NEURON":
        return "torch-neuronx:NEURON"
    return f"torch-xla:{device_type} (StableHLO replay)"
