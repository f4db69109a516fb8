"""The cases of a check, one for each mode and setting of functionalization, and their processes."""

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from explore import host, packages, validate
from explore.errors import InputError
from explore.results import Case, Result, Verdict
from explore.running.calls import run_calls
from explore.running.outcomes import Call, Outcome
from explore.running.processes import Isolation
from explore.topics.split.program import Program

MODES = ("lazy", "eager", "compile", "trace", "export")
TIMEOUT = 600.0
NO_REFERENCE = "it raises in CPU eager too, so there is no reference"
ONLY_XLA_ACCEPTS = "the CPU refuses this program, and XLA accepts it and returns values"
PASSED_ON_CPU = "The reproducer has run on the CPU."  # in the log, in case it then crashes
_WORKER = "explore.topics.split.worker"
# These take seconds to import, which every case would otherwise pay.
_SLOW_IMPORTS = {"transformers": "transformers.modeling_layers"}
_NOT_ON_NEURON = {
    "eager": "torch-xla's eager mode",
    "compile": "torch.compile",
    "export": "running an exported StableHLO program",
}


@dataclass(frozen=True)
class Settings:
    """What all the cases of one call have in common."""

    device_type: str  # as PJRT names it
    timeout: float | None = TIMEOUT
    rtol: float | None = None
    atol: float | None = None
    fullgraph: bool = False
    prepare: Callable[[], object] | None = None
    also_needs: tuple[str, ...] = ()  # packages, besides those of the extra
    excuses_large_errors: bool = True  # which takes a dozen more runs. If not, they are `wrong`.

    def __post_init__(self) -> None:
        if not (self.prepare is None or callable(self.prepare)):
            raise TypeError(f"prepare is a function of no arguments, not {self.prepare!r}")

    def cases(
        self, name: str, modes: str | Iterable[str] | None, functionalization: bool | Iterable[bool]
    ) -> list[Case]:
        chosen = validate.names("mode", MODES if modes is None else modes, MODES)
        given = functionalization
        flags = list(dict.fromkeys(given)) if isinstance(given, Iterable) else [given]
        if not flags or any(flag not in (True, False) for flag in flags):
            raise InputError(f"functionalization is True, False or both, not {given!r}.")
        check = f"split/{name.removeprefix('split/')}"
        return [
            Case(check, {"functionalization": bool(flag), "mode": mode}, self._backend(mode))
            for flag in flags
            for mode in chosen
        ]

    def _backend(self, mode: str) -> str:
        if (mode, self.device_type) == ("trace", "NEURON"):
            return "torch-neuronx:NEURON"
        return f"torch-xla:{self.device_type}{' (StableHLO replay)' if mode == 'trace' else ''}"

    def refusal(self, case: Case) -> Result | None:
        """If the case cannot run here, the Result that says why."""
        if self.device_type == "NEURON" and (lacking := _NOT_ON_NEURON.get(case.values["mode"])):
            why = f"torch-neuronx does not support {lacking}. Use lazy or trace."
            return case.result("unsupported", why)
        return case.skipped(self._missing) if self._missing else None

    @functools.cached_property
    def _missing(self) -> str | None:
        extra = packages.missing(["torch-xla", "cloudpickle"], "xla")
        return extra or packages.missing(self.also_needs)

    def require_runnable(self, case: Case) -> None:
        if refusal := self.refusal(case):
            raise RuntimeError(refusal.detail)

    def isolation(self, *programs: Program) -> Isolation:
        """`programs` are those that will be rebuilt in these processes."""
        used = {package for program in programs for package in program.packages}
        slow = [module for package, module in _SLOW_IMPORTS.items() if package in used]
        return Isolation(
            host.cores() if self.device_type == "CPU" else 1,  # one process owns an accelerator
            self.timeout,
            [f"{_WORKER}.trials", *(module for module in slow if module in sys.modules)],
            # Left to choose a device, torch-xla falls back to the CPU with only a warning.
            {"PJRT_DEVICE": self.device_type},
        )


def device_type(device: str) -> str:
    """The device to use, as PJRT names it."""
    return host.pick_device(device, among=("tpu", "neuron", "cpu")).upper()


def in_worker(name: str, *args: Any) -> Call:
    """A call of a function in `worker`, such as "trials.judge". The caller never imports it."""
    return functools.partial(_call_by_name, name, *args)


def _call_by_name(name: str, *args: Any) -> Any:
    return pkgutil.resolve_name(f"{_WORKER}.{name}")(*args)


def try_scripts(scripts: Sequence[tuple[str, Any]], where: Isolation) -> list[Verdict | None]:
    """How each script, with its data, fails on XLA in a process of its own. None if it does not."""

    def verdict(outcome: Outcome) -> Verdict | None:
        if outcome.ending == "returned":
            return outcome.value[0]  # type: ignore[no-any-return]
        if outcome.ending == "interrupted":
            return "skipped"
        return outcome.ending if PASSED_ON_CPU in outcome.log else None

    calls = [in_worker("judging.run_script", *script) for script in scripts]
    return list(map(verdict, run_calls("trying reproducers", calls, where)))
