"""`explore doctor`: what this machine has, what each notebook can do on it, and what is missing."""

import pkgutil
import platform
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from explore import host, packages
from explore.batch.plans.notebooks import Notebook, Part
from explore.batch.toolchains.spec import TOOLCHAINS
from explore.report.wording import printable
from explore.running.calls import run_one
from explore.running.processes import Isolation
from explore.words import aligned, plural

_PROBE_SECONDS = 60
_OUR_OWN = (
    Part(does="compile CUDA kernels with NVRTC", probe="explore.cuda.nvrtc:absent"),
    Part(does="compile whole CUDA files with nvcc", probe="explore.cuda.nvcc:absent"),
    Part(does="open the notebooks in JupyterLab", requires=["jupyterlab"], extra="lab"),
    Part(does="run them on a Dask cluster", requires=["distributed"], extra="cluster"),
)


def examine(notebooks: Sequence[Notebook]) -> str:
    here, version = host.description(), _version(packages.DISTRIBUTION)
    lines = [
        f"{here['name']}: {here['system']}, {plural(here['cores'], 'core')} to use",
        f"explore {version} on Python {platform.python_version()}, {sys.executable}",
        "\nDevices",
        aligned([(f"  {kind}", host.devices().get(kind, "absent")) for kind in host.DEVICES]),
        *(f"  The {kind} device is idle. {why}" for kind, why in here.get("idle", {}).items()),
        "\nToolchains",
        _toolchains(),
    ]
    with ThreadPoolExecutor(host.cores()) as pool:
        lines += pool.map(lambda notebook: "\n".join(_notebook(notebook)), notebooks)
    return printable("\n".join([*lines, "\nBesides", *map(_part, _OUR_OWN)]))


def _toolchains() -> str:
    members = {name: [*each.in_step, *each.same_series] for name, each in TOOLCHAINS.items()}
    members["kernels"] = ["torch", "triton", "numba", "llvmlite"]
    rows = [
        (f"  {name}", ", ".join(f"{package} {_version(package)}" for package in listed))
        for name, listed in members.items()
    ]
    return aligned(rows)


def _version(package: str) -> str:
    return found.version if (found := packages.find(package)) else "absent"


def _notebook(notebook: Notebook) -> Iterator[str]:
    yield f"\n{notebook.name}: {notebook.title}"
    suited, library = notebook.needs.devices, notebook.needs.library
    device = next((kind for kind in suited if not host.obstacle(kind, library)), None)
    if absent := notebook.missing:
        yield f"  cannot  run. {absent}"
    elif suited and not device:
        yield f"  cannot  run. {' '.join(str(host.obstacle(kind, library)) for kind in suited)}"
    else:
        yield f"  can     run{f' on {device}' if device else ''}"
    for part in notebook.needs.parts:
        # Once the extra is installed, so are the parts that come with it.
        needs_more = part.extra != notebook.needs.extra and packages.missing(part.requires)
        if not absent or part.device or needs_more:
            yield _part(part, library)


def _part(part: Part, library: str = "torch") -> str:
    obstacles = []
    if part.device and part.device not in host.devices():
        obstacles.append(f"It needs a {part.device} device.")
    elif part.device and (unusable := host.obstacle(part.device, library)):
        obstacles.append(unusable)
    if absent := packages.missing(part.requires, part.extra):
        obstacles.append(absent)
    if part.probe and not obstacles:
        # In a process of its own, since a broken driver takes that with it.
        name, apart = part.probe, Isolation(timeout=_PROBE_SECONDS)
        outcome = run_one(None, lambda: pkgutil.resolve_name(name)(), apart)
        if outcome.ending == "error":
            return f"  may     {part.does}. Its probe, {part.probe}, raised {outcome.detail}"
        if outcome.ending != "returned":
            obstacles.append(f"Trying it ended in a {outcome.ending}: {outcome.detail}.")
        elif outcome.value:
            obstacles.append(" ".join(outcome.value.split()))
    if obstacles:
        return f"  cannot  {part.does}. {' '.join(obstacles)}"
    return f"  can     {part.does}"
