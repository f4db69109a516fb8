"""Sending work to torch-xla's processes: one call to a process, or many calls to one."""

import contextlib
import functools
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from explore import host, packages, secrets
from explore.errors import one_line
from explore.measure.progress import progress
from explore.measure.sweeps import is_inside_a_sweep
from explore.results import Result
from explore.results.result import Verdict
from explore.topics.split.program import Program
from explore.topics.split.settings import PASSED_ON_CPU, NeedsNewProcess, Settings

Work = Callable[[], Any]

_WORKER = "explore.topics.split.worker"
# These take seconds to import, which every case would otherwise pay.
_SLOW_IMPORTS = {"transformers": "transformers.modeling_layers"}


@dataclass(frozen=True)
class Answer:
    """What a call returned, or else how it ended."""

    value: Any = None
    failure: Verdict | None = None
    detail: str = ""
    log: str = ""

    def returned(self) -> Any:
        """The value. Any other ending is an error."""
        if self.failure:
            raise RuntimeError(f"{self.failure} on XLA: {self.detail}\n{self.log}")
        return self.value

    def script_verdict(self) -> Verdict | None:
        """For a call of `case.run_script`: how the script failed on XLA, if it got that far."""
        if self.failure:
            return self.failure if PASSED_ON_CPU in self.log else None
        verdict: Verdict | None = self.value[0]
        return verdict

    def as_failure(self, template: Result) -> Result:
        """The result of a case whose call did not return."""
        log = {"log": self.log} if self.log else {}
        return replace(template, verdict=self.failure or "error", detail=self.detail, artifacts=log)


INTERRUPTED = Answer(None, "skipped", "interrupted before this case finished; run it again")


def in_worker(name: str, *args: Any) -> Work:
    """A call of a function in `worker`, such as "case.judge". The caller never imports it."""
    return functools.partial(_call_by_name, name, *args)


def _call_by_name(name: str, *args: Any) -> Any:
    module, _, function = name.partition(".")
    return getattr(__import__(f"{_WORKER}.{module}", fromlist=[function]), function)(*args)


def missing_packages() -> str | None:
    """What has to be installed before any case can run."""
    return packages.missing(["torch-xla", "cloudpickle"], "xla")


def launch_options(settings: Settings, programs: Iterable[Program] = ()) -> dict[str, Any]:
    """How many processes run at once, what they import first, and their environment."""
    used = {package for program in programs for package in program.packages}
    slow = [module for package, module in _SLOW_IMPORTS.items() if package in used]
    return {
        "jobs": host.cores() if settings.device_type == "CPU" else 1,  # one owns an accelerator
        "preload": [f"{_WORKER}.trials", *(module for module in slow if module in sys.modules)],
        # Left to choose a device, torch-xla falls back to the CPU with only a warning.
        "variables": {"PJRT_DEVICE": settings.device_type},
    }


def run_alone(
    label: str, work: Work, settings: Settings, timeout: float | None, *programs: Program
) -> Answer:
    """Run one call in a new process. `programs` are those that it will rebuild there."""
    from explore.measure.isolation import run_isolated

    with progress(label, 1):
        options = launch_options(settings, programs)
        ((_, reply, value),) = run_isolated([work], timeout=timeout, **options)
    return Answer(
        value, None if reply.ending == "returned" else reply.ending, reply.detail, reply.log
    )


def run_shared(
    label: str, batches: Sequence[Sequence[Work]], settings: Settings, timeout: float | None
) -> list[Answer]:
    """Run each batch of calls in one process, and return all the answers in order.

    A call that kills its process, or passes `timeout` seconds, has that as its answer, and the
    rest of its batch goes on in a new process. An interrupt keeps the answers so far.
    """
    from explore.measure.isolation import run_isolated

    answers: list[list[Answer]] = [[] for _ in batches]
    with (
        tempfile.TemporaryDirectory(prefix="explore-") as folder,
        progress(label, sum(map(len, batches))) as step,
    ):
        journals = [Path(folder, str(number)) for number in range(len(batches))]
        try:
            while unfinished := [n for n, got in enumerate(answers) if len(got) < len(batches[n])]:
                servings = [
                    functools.partial(_serve, batches[n][len(answers[n]) :], journals[n], timeout)
                    for n in unfinished
                ]
                with contextlib.closing(run_isolated(servings, **launch_options(settings))) as ends:
                    for index, reply, _ in ends:
                        number = unfinished[index]
                        new = _take(journals[number])
                        left = len(batches[number]) - len(answers[number]) - len(new)
                        if reply.ending == "error":  # the toolchain cannot even be imported
                            new += [Answer(None, "error", reply.detail, reply.log)] * left
                        elif reply.ending != "returned" and left:
                            new.append(_death(reply.detail, reply.log, timeout))
                        answers[number] += new
                        for _ in new:
                            step()
        except KeyboardInterrupt:
            if is_inside_a_sweep():
                raise
            print("Interrupted: the cases that had finished are kept.", file=sys.stderr)
            for got, journal, batch in zip(answers, journals, batches, strict=True):
                got += _take(journal)
                got += [INTERRUPTED] * (len(batch) - len(got))
    return [answer for got in answers for answer in got]


def _death(detail: str, log: str, timeout: float | None) -> Answer:
    log = log.rpartition(_NEXT_CALL)[2]
    if "SIGALRM" in detail:
        return Answer(None, "timeout", f"stopped after {timeout:g} s", log)
    return Answer(None, "crash", detail, log)


_NEXT_CALL = "\f\n"  # in a shared process's log, so that a crash keeps only its own part


def _serve(batch: Sequence[Work], journal: Path, timeout: float | None) -> None:
    """In the shared process. Each answer is on disk before the next call can crash."""
    with journal.open("ab", buffering=0) as file:
        for work in batch:
            print(end=_NEXT_CALL, flush=True)
            signal.setitimer(signal.ITIMER_REAL, timeout or 0)  # unhandled, it ends the process
            try:
                answer = Answer(work())
            except NeedsNewProcess:
                break
            except Exception as error:
                answer = Answer(
                    None, "error", one_line(error), secrets.masked(traceback.format_exc())
                )
            file.write(pickle.dumps(answer))
    signal.setitimer(signal.ITIMER_REAL, 0)


def _take(journal: Path) -> list[Answer]:
    """Read the answers in a journal, and empty it."""
    answers = []
    ends = (FileNotFoundError, EOFError, pickle.UnpicklingError)
    with contextlib.suppress(*ends), journal.open("rb") as file:
        while True:
            answers.append(pickle.load(file))
    journal.unlink(missing_ok=True)
    return answers
