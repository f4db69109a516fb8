"""One case, inside its own process: run the reference, run the mode, and judge the difference."""

import contextlib
import functools
import gc
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from explore.errors import one_line
from explore.measure.comparison import error_metrics
from explore.measure.sweeps import failed
from explore.results import Metric, Result
from explore.results.result import FINDINGS
from explore.topics.split.fault import Walk
from explore.topics.split.program import Program
from explore.topics.split.reproducers.case_script import with_standalone
from explore.topics.split.settings import NO_REFERENCE, Observation, Settings
from explore.topics.split.worker import modes, xla
from explore.topics.split.worker.fault_search import walk
from explore.topics.split.worker.modes import Outcome
from explore.topics.split.worker.verdict import rule


def judge(program: Program, blank: Result, settings: Settings, script: str | None) -> list[Result]:
    """`script` becomes a finding's reproducer if it fails in the same way."""
    with _runtime(blank, settings) as saved_hlo:
        result = _judged(program, blank, settings, saved_hlo)
        shown = script and result.verdict in FINDINGS and _shows(script, result)
    return [with_standalone(result, script) if script and shown else result]


def _judged(
    program: Program, blank: Result, settings: Settings, saved_hlo: Callable[[], str]
) -> Result:
    try:
        expected = modes.reference(program)
    except Exception as error:
        return replace(failed(blank, error), detail=f"{NO_REFERENCE}: {one_line(error)}")
    blank = replace(blank, evidence=xla.evidence())
    try:
        actual = _run_mode(program, expected, blank, settings)
    except modes.Unsupported as error:
        return replace(blank, verdict="unsupported", evidence="none", detail=str(error))
    except Exception as error:
        return failed(blank, error)
    graph = {"stablehlo": actual.stablehlo} if actual.stablehlo else {"hlo": saved_hlo()}

    ruling = rule(program, actual, expected, settings)
    fallbacks = xla.fallbacks()
    if ruling.verdict == "pass" and not (actual.on_xla or xla.compiles()):
        why = "nothing ran on XLA. Pass the data as tensors, and keep it on their device"
        ruling = replace(ruling, verdict="measured", summary=why)
    notes = [ruling.summary, *actual.notes]
    if fallbacks:
        notes.append(f"fell back to the CPU, so XLA was not tested on: {', '.join(fallbacks)}")
    counts = {
        "compiles": Metric(xla.compiles(), better="lower"),
        "cpu_fallbacks": Metric(len(fallbacks), better="lower"),
    }
    evidence = graph | {"what differs": ruling.differences} if ruling.verdict == "wrong" else {}
    return replace(
        blank,
        verdict=ruling.verdict,
        metrics=error_metrics(ruling.overall) | counts,
        detail="; ".join(notes),
        artifacts={name: text for name, text in evidence.items() if text},
    )


def _shows(script: str, finding: Result) -> bool:
    """Tried in the case's own process, where XLA has the graph compiled already."""
    gc.collect()  # the case's tensors, which the script's sync would compute again
    variables: dict[str, object] = {}
    try:
        exec(script, variables)
    except Exception as error:
        if finding.verdict == "wrong":
            return "actual" in variables
        return finding.detail.endswith(one_line(error))
    return False


def observe(program: Program, blank: Result, settings: Settings) -> Observation:
    with _runtime(blank, settings) as saved_hlo:
        actual = _run_mode(program, modes.reference(program), blank, settings)
        tensors = tuple(v for v in actual.outputs.values() if isinstance(v, torch.Tensor))
        return Observation(tensors, actual.stablehlo or saved_hlo())


def step(program: Program, whole: Result, settings: Settings) -> Walk:
    with _runtime(whole, settings, save_hlo=False):
        if settings.prepare:
            settings.prepare()
        return walk(program, bool(whole.case["functionalization"]), whole.verdict == "error")


def fails(script: str) -> bool:
    """Whether a reproducer gets through its run on the CPU, and then fails."""
    variables: dict[str, object] = {}
    try:
        exec(script, variables)
    except Exception:
        return "expected" in variables
    return False


@contextlib.contextmanager
def _runtime(
    blank: Result, settings: Settings, save_hlo: bool = True
) -> Iterator[Callable[[], str]]:
    """Start XLA as the case asks. Yields the call that reads the HLO executed so far.

    This comes before the reference, because autograd counts the devices at its first backward
    pass, and crashes on one that starts later.
    """
    with tempfile.TemporaryDirectory(prefix="explore-") as folder:
        graph_file = Path(folder, "graphs")
        xla.configure(bool(blank.case["functionalization"]), graph_file if save_hlo else None)
        if (found := xla.device_type()) != settings.device_type:
            raise RuntimeError(f"torch-xla started on {found}, not on {settings.device_type}")
        yield functools.partial(xla.saved_hlo, graph_file)


def _run_mode(program: Program, expected: Outcome, blank: Result, settings: Settings) -> Outcome:
    if settings.prepare:
        settings.prepare()
    return modes.RUNNERS[str(blank.case["mode"])](program, expected, settings.fullgraph)
