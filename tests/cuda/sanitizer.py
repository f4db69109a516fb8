"""One launch under NVIDIA's compute-sanitizer, and what it reported. This needs a GPU."""

import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from explore.cuda import device
from explore.cuda.launcher import Call

_PREFIX = "========="
_REPORT = re.compile(
    r"(?i)(?:(?:error|warning|warn): )?(race reported|barrier error detected|invalid __\w+__ )"
)
_SUMMARY = re.compile(r"(?:RACECHECK|ERROR) SUMMARY: (\d+)")
_PLACE = re.compile(r"\bat .* in ([^\s:]+):(\d+)")
_LAUNCHED = "The kernel is about to be launched."


@dataclass(frozen=True)
class Outcome:
    reports: tuple[str, ...]  # the first line of each
    places: frozenset[tuple[str, int]]  # the file names and lines that they blame
    trouble: str | None  # why the absence of a report would prove nothing
    log: str


def program() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def run(call: Call, tool: str, timeout: float = 60) -> Outcome:
    """In a process of its own, since a faulty kernel may hang or end its CUDA context."""
    start = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as s; s._launch()"
    options = ["--tool", tool, "--show-backtrace", "no", "--report-api-errors", "no"]
    with tempfile.NamedTemporaryFile() as parcel:
        Path(parcel.name).write_bytes(
            pickle.dumps((call.kernel, call.bind(), call.grid, call.shared))
        )
        command = [str(program()), *options, sys.executable, "-c", start, parcel.name]
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as child:
            try:
                return read(child.communicate(timeout=timeout)[0], child.returncode)
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)
                return read(f"{child.communicate()[0]}\nIt was stopped after {timeout:g} s.", 1)


def read(log: str, status: int = 0) -> Outcome:
    """The reports in the sanitizer's output. Silence counts only if the launch got to its end."""
    lines = [x.removeprefix(_PREFIX).strip() for x in log.splitlines() if x.startswith(_PREFIX)]
    reports = tuple(dict.fromkeys(filter(_REPORT.match, lines)))
    blamed = (_PLACE.search(line) for line in lines if not line.startswith("Host Frame"))
    places = frozenset((Path(found[1]).name, int(found[2])) for found in blamed if found)
    counts = [int(found[1]) for line in lines if (found := _SUMMARY.match(line))]
    trouble = None
    if not reports and (status or counts != [0] or _LAUNCHED not in log):
        complaints = [line for line in lines if re.match(r"(?i)error:|fatal", line)]
        trouble = next(iter(complaints), log.strip().rpartition("\n")[2] or "It printed nothing.")
    return Outcome(reports, places, trouble, log)


def _launch() -> None:
    import cupy

    cupy.cuda.set_allocator(None)  # in CuPy's pool, an overrun would land in valid memory
    launch = pickle.loads(Path(sys.argv[1]).read_bytes())
    print(_LAUNCHED, flush=True)
    device.run(*launch)
