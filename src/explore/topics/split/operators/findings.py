"""Judging many snippets in a few processes, and confirming each failure in a process of its own."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from explore import host
from explore.results import Case, Result
from explore.running.calls import run_calls
from explore.running.outcomes import Outcome
from explore.topics.split.cases import in_worker, isolation, try_scripts
from explore.topics.split.operators import snippet_script
from explore.topics.split.operators.known_bugs import known_at
from explore.topics.split.operators.snippets import Snippet, Trial, shrink
from explore.topics.split.settings import Settings

_MOST_IN_A_PROCESS = 400  # on the CPU, where a start is cheap; this keeps both cores busy


@dataclass(frozen=True)
class Task:
    snippet: Snippet
    case: Case


def judge(label: str, tasks: Sequence[Task], settings: Settings, timeout: float) -> list[Trial]:
    """How each task ends in a process that it shares with others."""
    outcomes = _run_shared(label, "trials.judge", tasks, settings, timeout)
    return [
        end.value if end.ending == "returned" else Trial(task.case.unfinished(end), end.ending)
        for task, end in zip(tasks, outcomes, strict=True)
    ]


def confirm(
    failures: Sequence[tuple[Task, Trial]],
    cause_of: Callable[[Snippet, Trial], str],
    settings: Settings,
    timeout: float,
) -> list[Result]:
    """Shrink each failure, write it as a script, and run that script alone in a new process.

    A failure that does not come back is no finding, and is `measured`.
    """
    failures = [(_needed(*failure), failure[1]) for failure in failures]
    survivors = [task for task, trial in failures if not _died(trial)]
    answers = iter(_run_shared("shrinking", "trials.simplest", survivors, settings, timeout))
    simplest: list[tuple[Snippet, Trial]] = []
    for task, trial in failures:
        if trial.result.verdict == "crash":
            crashes = functools.partial(_crashes, task.case, settings, timeout)
            forward = replace(task.snippet, tracked=frozenset())
            is_backward = bool(task.snippet.tracked) and not crashes(forward)
            smallest = shrink(task.snippet if is_backward else forward, crashes)
            simplest.append((smallest, trial.in_backward() if is_backward else trial))
        else:  # it stays as it is if it did not fail again, or a simpler form killed the process
            shrunk = None if _died(trial) else next(answers).value
            simplest.append(shrunk if shrunk and shrunk[1].symptom else (task.snippet, trial))
    results = _run_alone(simplest, cause_of, settings, timeout)
    # torch-xla's cache can confuse two graphs, which misleads shrinking. So try the original too.
    misled = [
        index
        for index, (task, _) in enumerate(failures)
        if results[index].verdict == "measured" and simplest[index][0] is not task.snippet
    ]
    originals = [(failures[index][0].snippet, failures[index][1]) for index in misled]
    for index, result in zip(
        misled, _run_alone(originals, cause_of, settings, timeout), strict=True
    ):
        results[index] = result
    return _with_workarounds(results, [task.case for task, _ in failures], settings, timeout)


def _with_workarounds(
    results: list[Result], named: list[Case], settings: Settings, timeout: float
) -> list[Result]:
    """Give each finding those of its known workarounds that are right in its own case."""
    tried = [
        (index, bug)
        for index, result in enumerate(results)
        for bug in known_at(result.case.get("op", result.cause))
        if bug.instead and result.cause
    ]
    tasks = [Task(bug.workaround(), named[index]) for index, bug in tried]
    trials = judge("trying workarounds", tasks, settings, timeout)
    for (index, bug), trial in zip(tried, trials, strict=True):
        if trial.result.verdict == "pass":
            artifacts = results[index].artifacts
            text = artifacts.get("workaround", "") + f"{bug.instead}  # in place of {bug.call}\n"
            results[index] = replace(results[index], artifacts={**artifacts, "workaround": text})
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
    verdicts = try_scripts([(script, {}) for script in distinct], isolation(settings, timeout))
    alone = dict(zip(distinct, verdicts, strict=True))

    results = []
    for (snippet, trial), script in zip(failures, scripts, strict=True):
        result = trial.result
        if alone[script] == "skipped":
            result = replace(result, detail=f"{result.detail}; interrupted before it was confirmed")
        if alone[script] not in (result.verdict, "skipped"):
            why = f"it ends in {result.verdict} among other cases, but not alone: {result.detail}"
            result = replace(result, verdict="measured", detail=why, artifacts={})
        else:
            shown = {"program": snippet_script.readable(snippet), "reproducer": script}
            artifacts = shown | result.artifacts
            result = replace(result, cause=cause_of(snippet, trial), artifacts=artifacts)
        results.append(result)
    return results


def _needed(task: Task, trial: Trial) -> Task:
    """Without gradients, if the forward pass fails by itself."""
    if trial.is_backward or _died(trial):
        return task
    return replace(task, snippet=replace(task.snippet, tracked=frozenset()))


def _died(trial: Trial) -> bool:
    return trial.result.verdict in ("crash", "timeout")


def _crashes(case: Case, settings: Settings, timeout: float, snippet: Snippet) -> bool:
    work = in_worker("trials.judge", snippet, case, settings)
    return run_calls("shrinking a crash", [work], isolation(settings, timeout))[0].ending == "crash"


def _run_shared(
    label: str, function: str, tasks: Sequence[Task], settings: Settings, timeout: float
) -> list[Outcome]:
    """Call a worker's function on each task.

    In lazy mode both settings of functionalization share a process, and so its compiled graphs.
    The other modes keep tensors alive in their caches, and the setting cannot change beside those.
    """
    groups: dict[tuple[object, ...], list[int]] = {}
    for index, task in enumerate(tasks):
        mode, flag = task.case.values["mode"], task.case.values["functionalization"]
        groups.setdefault((mode, mode == "lazy" or flag), []).append(index)
    size = len(tasks) or 1
    if settings.device_type == "CPU":
        size = min(_MOST_IN_A_PROCESS, 2 * math.ceil(size / host.cores() / 2))
    batches = [g[start : start + size] for g in groups.values() for start in range(0, len(g), size)]
    calls = [in_worker(function, task.snippet, task.case, settings) for task in tasks]
    return run_calls(label, calls, isolation(settings, timeout), batches=batches)
