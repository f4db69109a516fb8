"""`python -m explore.hardware FILE`: check every accelerator path of this host, and save Results.

It is apart from the `explore` command so that it needs neither Jupyter nor an installation. A topic
takes part by having a module `hardware`, whose `checks()` yields Results.
"""

import argparse
import functools
import importlib
import inspect
import json
import math
import os
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from explore import host, packages
from explore.files import write_atomically
from explore.measure.reproducers.scripts import attach
from explore.results import Case, Result, display
from explore.results.collection import to_payload
from explore.running import interrupts
from explore.running.calls import run_calls
from explore.running.processes import Isolation

_TOPICS = Path(__file__).with_name("topics")
_KEY_PACKAGES = ("torch", "triton", "cupy", "jaxlib", "torch-xla", "apache-tvm")
_SHARE_OF_THE_REST = 0.6


@interrupts.scope()
def main(arguments: Sequence[str]) -> int:
    """0 if every topic got to its end, whatever it found."""
    topics = sorted(path.parent.name for path in _TOPICS.glob("*/hardware.py"))
    parser = argparse.ArgumentParser(
        "python -m explore.hardware",
        description="Check every accelerator path of this host. Add the file to a report with: "
        "explore run --include FILE",
    )
    parser.add_argument("file", type=Path, help="where the results are saved, such as h100.json")
    parser.add_argument("--topic", action="append", choices=topics, help="only this one")
    parser.add_argument(
        "--kernels", type=Path, help="a folder of allreduce.save, for a host without TVM"
    )
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each topic")
    parser.add_argument(
        "--budget", type=float, default=math.inf, help="seconds for all of them together"
    )
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module of your own, whose checks() yields Results",
    )
    given = parser.parse_args(arguments)
    if given.kernels and not given.kernels.exists():
        parser.error(f"there is no folder {given.kernels}")
    if not (0 < given.timeout < 1e6 and given.budget > 0):
        parser.error("--timeout and --budget are positive numbers of seconds")
    if given.file.is_dir() or not os.access(given.file.parent, os.W_OK):
        parser.error(f"{given.file} cannot be written")

    results: list[Result] = []
    command, started, broken = shlex.join([*parser.prog.split(), *arguments]), time.monotonic(), 0
    chosen = {topic: f"explore.topics.{topic}.hardware" for topic in given.topic or topics}
    chosen |= {module: module for module in given.also}
    for done, (topic, module) in enumerate(chosen.items(), 1):
        # A topic that hangs must leave time for those after it.
        left = given.budget - (time.monotonic() - started)
        limit = min(given.timeout, left * (_SHARE_OF_THE_REST if done < len(chosen) else 1))
        began = time.monotonic()
        found, trouble = _run_topic(topic, module, given.kernels, limit)
        results += [*found, *filter(None, [trouble])]
        broken += bool(trouble)
        is_complete = done == len(chosen) and not interrupts.requested()
        _save(given.file, results, command, time.monotonic() - started, is_complete)
        took = f"{time.monotonic() - began:.0f} s"
        ending = f"; {trouble.detail}" if trouble else ""
        print(f"{topic} ({took}): {display.counts_text(found)}{ending}")
        for why in dict.fromkeys(r.detail for r in found if r.verdict == "skipped"):
            print(f"  skipped: {why}")
        sys.stdout.flush()
    ran = sum(result.evidence == "accelerator" for result in results)
    print(f"{ran:,} of {len(results):,} cases ran on an accelerator. Saved in {given.file}.")
    return 1 if broken else 0


def _run_topic(
    topic: str, module: str, kernels: Path | None, timeout: float
) -> tuple[list[Result], Result | None]:
    """What it yielded, and a Result for its end if it did not get there."""
    checks = functools.partial(_checks, module, kernels)
    (outcome,) = run_calls(None, [checks], Isolation(timeout=max(timeout, 0.001)))
    if outcome.ending == "returned":
        return outcome.value, None
    trouble = Case(f"{topic}/hardware", {}, "python").unfinished(outcome)
    again = [f"import {module} as hardware", "", "print(*hardware.checks())"]
    return outcome.value or [], attach(trouble, again)


def _checks(module: str, kernels: Path | None) -> Iterator[Result]:
    checks = importlib.import_module(module).checks
    takes_kernels = kernels and "kernels" in inspect.signature(checks).parameters
    yield from checks(kernels=kernels) if takes_kernels else checks()


def _save(path: Path, results: list[Result], command: str, seconds: float, complete: bool) -> None:
    """Saved Results, with the fields that `batch.included` reads."""
    here, versions = host.description(), packages.versions()
    origin = {
        "title": f"Do the accelerator paths work on {next(iter(here['devices'].values()))}?",
        "command": command,
        "saved": datetime.now(UTC).isoformat(),
        "complete": complete,
        "seconds": round(seconds, 2),
        "git_commit": host.git_commit(Path(__file__).parent),
        "host": here,
        "requires": [
            n for key in _KEY_PACKAGES for n in versions if key in (n, n.partition("-cuda")[0])
        ],
        "versions": versions,
    }
    write_atomically(path, json.dumps(origin | to_payload(results), indent=1, allow_nan=False))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
