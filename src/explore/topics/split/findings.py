"""Judging many snippets in a few processes, and confirming each failure in a process of its own."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from explore import host
from explore.results import Result
from explore.topics.split import processes
from explore.topics.split.processes import Answer, in_worker
from explore.topics.split.reproducers import snippet_script
from explore.topics.split.settings import Settings
from explore.topics.split.snippets import Snippet, Trial, shrink

_MOST_IN_A_PROCESS = 400  # on the CPU, where a start is cheap; this keeps the progress bar moving


@dataclass(frozen=True)
class Case:
    snippet: Snippet
    template: Result


def judge(label: str, cases: Sequence[Case], settings: Settings, timeout: float) -> list[Trial]:
    """How each case ends in a process that it shares with others."""
    answers = _run_shared(label, "trials.judge", cases, settings, timeout)
    return [
        Trial(answer.as_failure(case.template), answer.failure) if answer.failure else answer.value
        for case, answer in zip(cases, answers, strict=True)
    ]


def confirm(
    failures: Sequence[tuple[Case, Trial]],
    cause_of: Callable[[Snippet, Trial], str],
    settings: Settings,
    timeout: float,
) -> list[Result]:
    """Shrink each failure, write it as a script, and run that script alone in a new process.

    A failure that does not come back is no finding, and is `measured`.
    """
    survivors = [case for case, trial in failures if not _died(trial)]
    answers = iter(_run_shared("shrinking", "trials.simplest", survivors, settings, timeout))
    simplest: list[tuple[Snippet, Trial]] = []
    for case, trial in failures:
        if trial.result.verdict == "crash":
            crashes = functools.partial(_crashes, case.template, settings, timeout)
            simplest.append((shrink(case.snippet, crashes), trial))
        else:  # it stays as it is if it did not fail again, or a simpler form killed the process
            shrunk = None if _died(trial) else next(answers).value
            simplest.append(shrunk if shrunk and shrunk[1].symptom else (case.snippet, trial))
    results = _run_alone(simplest, cause_of, settings, timeout)
    # torch-xla's cache can confuse two graphs, which misleads shrinking. So try the original too.
    misled = [
        index
        for index, (case, _) in enumerate(failures)
        if results[index].verdict == "measured" and simplest[index][0] is not case.snippet
    ]
    originals = [(failures[index][0].snippet, failures[index][1]) for index in misled]
    for index, result in zip(
        misled, _run_alone(originals, cause_of, settings, timeout), strict=True
    ):
        results[index] = result
    return results


def _run_alone(
    failures: Sequence[tuple[Snippet, Trial]],
    cause_of: Callable[[Snippet, Trial], str],
    settings: Settings,
    timeout: float,
) -> list[Result]:
    """Each failure with its cause and its script, if the script fails in the same way."""
    scripts = [snippet_script.script(*pair, settings.device_type) for pair in failures]
    distinct = list(dict.fromkeys(scripts))
    runs = [[in_worker("case.run_script", script)] for script in distinct]
    endings = processes.run_shared("confirming", runs, settings, timeout)
    ending_of = dict(zip(distinct, endings, strict=True))

    results = []
    for (snippet, trial), script in zip(failures, scripts, strict=True):
        result, ending = trial.result, ending_of[script]
        if ending is processes.INTERRUPTED:
            result = replace(result, verdict="skipped", detail=f"{ending.detail}: {result.detail}")
        elif ending.script_verdict() != result.verdict:
            why = f"it ends in {result.verdict} among other cases, but not alone: {result.detail}"
            result = replace(result, verdict="measured", detail=why, artifacts={})
        else:
            shown = {"program": snippet_script.readable(snippet), "reproducer": script}
            artifacts = shown | result.artifacts
            result = replace(result, cause=cause_of(snippet, trial), artifacts=artifacts)
        results.append(result)
    return results


def _died(trial: Trial) -> bool:
    return trial.result.verdict in ("crash", "timeout")


def _crashes(template: Result, settings: Settings, timeout: float, snippet: Snippet) -> bool:
    work = in_worker("trials.judge", snippet, template, settings)
    return processes.run_alone("shrinking a crash", work, settings, timeout).failure == "crash"


def _run_shared(
    label: str, function: str, cases: Sequence[Case], settings: Settings, timeout: float
) -> list[Answer]:
    """Call a worker's function on each case, and return the answers in the order of `cases`.

    In lazy mode both settings of functionalization share a process, and so its compiled graphs.
    The other modes keep tensors alive in their caches, and the setting cannot change beside those.
    """
    groups: dict[tuple[object, ...], list[int]] = {}
    for index, case in enumerate(cases):
        mode, flag = case.template.case["mode"], case.template.case["functionalization"]
        groups.setdefault((mode, mode == "lazy" or flag), []).append(index)
    size = len(cases) or 1
    if settings.device_type == "CPU":
        size = min(_MOST_IN_A_PROCESS, 2 * math.ceil(size / host.cores() / 2))
    batches = [g[start : start + size] for g in groups.values() for start in range(0, len(g), size)]
    work = [in_worker(function, case.snippet, case.template, settings) for case in cases]
    answers = processes.run_shared(
        label, [[work[i] for i in b] for b in batches], settings, timeout
    )
    by_index = dict(zip((index for batch in batches for index in batch), answers, strict=True))
    return [by_index[index] for index in range(len(cases))]
