"""This machine: its devices, what keeps a library from using one, and its cores."""

import contextlib
import functools
import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from explore import packages
from explore.errors import InputError, nearest, one_of
from explore.running.calls import run_one
from explore.running.processes import Isolation

DEVICES = ("cuda", "tpu", "neuron", "mps", "cpu")  # best first
SEED_VARIABLE = "EXPLORE_SEED"
CORES_VARIABLE = "EXPLORE_CORES"
DEVICE_VARIABLE = "EXPLORE_DEVICE"
# How many launches this process has simulated, and whether torch only seems to have a GPU.
simulation = SimpleNamespace(launches=0, is_pretending=False)

_ROOT = Path("/")
_GOOGLE_PCI_VENDOR = "0x1ae0"
# Google's network cards share the vendor, so the device id has to be one of these.
_TPU_PCI_DEVICES = {
    "0x0027": "v2 or v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}
_HOSTS = {
    "cuda": ("NVIDIA GPU", "a host that has one"),
    "tpu": ("TPU", "a Cloud TPU VM"),
    "neuron": ("Neuron device", "a Trainium or Inferentia instance"),
    "mps": ("Apple GPU", "a Mac with Apple silicon"),
}
# The smallest program that shows a library really computing on a device.
_TRIALS = {
    "torch": "import torch; torch.ones(1, device={kind!r}).neg().item()",
    "cupy": "import cupy; (-cupy.ones(1)).item()",
    "jax": "import jax; (-jax.numpy.ones(1, device=jax.devices('cuda')[0])).item()",
}
_TRIAL_SECONDS = 120
# For each CUDA release, newest first: the oldest driver that runs it, and torch's index for it.
_CUDA_RELEASES = {13: (580, "cu130"), 12: (525, "cu128")}


def pick_device(
    name: str = "auto", *, among: Sequence[str] = DEVICES, library: str = "torch"
) -> str:
    """The kind of device to run on.

    Args:
        name: "cuda", "tpu", "neuron", "mps" or "cpu"; or "auto" for the best one that works.
            Naming a device that is absent, or that cannot be used, is an error that says why.
        among: The kinds that the caller can run on, best first.
        library: What will drive an NVIDIA GPU: "torch", "cupy" or "jax".
    """
    one_of("library", library, _TRIALS)
    if simulation.is_pretending and library == "torch" and "cuda" in among:
        return choose_device(name, among, ["cuda", "cpu"], "within cuda.capture")
    present, where = list(devices()), "on this machine"
    if name.strip().lower() == "auto":
        if (of_the_run := os.environ.get(DEVICE_VARIABLE, "auto")) != "auto":
            # The run's device may suit another library, or another topic, than this caller's.
            chosen = choose_device(of_the_run, DEVICES, present, where)
            among = [kind for kind in among if kind in (chosen, "cpu")] or among
        for kind in among:
            if kind in present and not obstacle(kind, library):
                return kind
    chosen = choose_device(name, among, present, where)
    if why := obstacle(chosen, library):
        raise InputError(f"{why}\nOr choose the device cpu." if "cpu" in among else why)
    return chosen


def choose_device(name: str, among: Sequence[str], present: Sequence[str], where: str) -> str:
    """`pick_device` among those `present` somewhere else, such as on a cluster's workers."""
    chosen = name.strip().lower()
    listed = f"Present: {', '.join(present)}."
    if chosen == "auto":
        for kind in among:
            if kind in present:
                return kind
        raise InputError(f"This needs one of {', '.join(among)}, and none is {where}. {listed}")
    if chosen not in DEVICES:
        hint = nearest(chosen, ["auto", *DEVICES])
        raise InputError(f"Unknown device {name!r}.{hint} Known: {', '.join(DEVICES)}. {listed}")
    if chosen not in present:
        raise InputError(f"There is no {chosen} device {where}. {listed}")
    if chosen not in among:
        raise InputError(f"This runs on {', '.join(among)}, not on {chosen}. {listed}")
    return chosen


def obstacle(kind: str, library: str = "torch") -> str | None:
    """Why `library` cannot run on this kind of device here, and what to do; None if it can."""
    if kind == "cpu":
        return None
    if kind not in devices():
        device, other_host = _HOSTS[kind]
        return f"There is no {device} here. Run this on {other_host}."
    if kind in ("tpu", "neuron"):
        return _xla_obstacle(kind)
    if not (failure := _trial("torch" if kind == "mps" else library, kind)):
        return None
    if kind == "mps":
        return f"torch cannot use the Apple GPU ({failure}). It needs macOS 14 or later."
    return f"{library} cannot use the {devices()['cuda']} ({failure}). {_cuda_remedy(library)}"


def _xla_obstacle(kind: str) -> str | None:
    """Judged by what is installed. A trial would take the device from whoever is using it."""
    needed = ("torch-xla", "libtpu" if kind == "tpu" else "torch-neuronx")
    if not (absent := [name for name in needed if not packages.find(name)]):
        return None
    return (
        f"Not installed: {', '.join(absent)}, so the {_HOSTS[kind][0]} cannot be used. Activate "
        "the host's own torch-xla environment, and run: make reports HOST_PYTHON=python3"
    )


def _cuda_remedy(library: str) -> str:
    """The command that installs a build of `library` which this driver can run."""
    driver = _nvidia_smi("driver_version")[:1]
    series = int(driver[0].partition(".")[0]) if driver and driver[0][:1].isdigit() else math.inf
    fitting = [release for release, (oldest, _) in _CUDA_RELEASES.items() if series >= oldest]
    if not fitting:
        return f"The driver is {driver[0]}. Install NVIDIA's driver 525 or later."
    # Stay with the CUDA release that this environment already has, so that nothing is loaded twice.
    release = 12 if packages.find("nvidia-cuda-nvrtc-cu12") else fitting[0]
    found = packages.find("jaxlib" if library == "jax" else library)
    pin = f"=={found.version.partition('+')[0]}" if found else ""
    index = f"https://download.pytorch.org/whl/{_CUDA_RELEASES[release][1]}"
    arguments = {
        "torch": ["--force-reinstall", f"torch{pin}", "--index-url", index],
        "cupy": [f"cupy-cuda{release}x[ctk]"],
        "jax": [f"jax[cuda{release}]{pin}"],
    }[library]
    return f"Run: {packages.install_command(arguments)}"


@functools.cache
def _trial(library: str, kind: str) -> str | None:
    """What went wrong when `library` tried the device, or None.

    It runs in a process of its own: a broken driver can abort, and a process that has started
    CUDA cannot fork.
    """
    torch = sys.modules.get("torch")
    if (library, kind) == ("torch", "cuda") and torch and torch.cuda.is_initialized():
        return None
    variables = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    trial = functools.partial(exec, _TRIALS[library].format(kind=kind), {})
    outcome = run_one(None, trial, Isolation(timeout=_TRIAL_SECONDS, variables=variables))
    return outcome.detail or None


@functools.cache
def devices() -> dict[str, str]:
    """Kind to model for each device present, found without starting any runtime."""
    apple = sys.platform == "darwin" and platform.machine() == "arm64"
    found = {
        "cuda": _cuda_model(),
        "tpu": _tpu_model(),
        "neuron": "AWS Neuron" if any((_ROOT / "dev").glob("neuron[0-9]*")) else None,
        "mps": "Apple GPU (Metal)" if apple else None,
        "cpu": _cpu_model(),
    }
    return {kind: model for kind, model in found.items() if model}


def _cuda_model() -> str | None:
    names = _nvidia_smi("name")
    # CUDA sees no GPU unless the list starts with a valid one. Slurm sets it to NoDevFiles.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if not (first.startswith(("GPU-", "MIG-")) or (first.isdecimal() and int(first) < len(names))):
        return None
    return ", ".join(dict.fromkeys(names))


def _nvidia_smi(field: str) -> list[str]:
    """One line for each GPU."""
    listing = _output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
    return listing.splitlines() if listing else []


def _tpu_model() -> str | None:
    for slot in (_ROOT / "sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError, KeyError):
            if (slot / "vendor").read_text().strip() == _GOOGLE_PCI_VENDOR:
                return f"TPU {_TPU_PCI_DEVICES[(slot / 'device').read_text().strip()]}"
    return None


def _cpu_model() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", (_ROOT / "proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def cores() -> int:
    """How many cores this process may use: in a batch run, its notebook's share."""
    if (share := os.environ.get(CORES_VARIABLE, "")).isdigit():
        return max(1, int(share))
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def description(among: Sequence[str] = DEVICES, library: str = "torch") -> dict[str, Any]:
    """This machine as a run stores it.

    `idle` is there if a device `among` those kinds is present, but `library` cannot use it.
    """
    system = f"{platform.system()} {platform.machine()}"
    here = {"name": platform.node(), "system": system, "cores": cores(), "devices": devices()}
    idle = {kind: why for kind in among if kind in devices() and (why := obstacle(kind, library))}
    return here | {"idle": idle} if idle else here


def git_commit(folder: Path) -> str | None:
    """The commit checked out at `folder`, with "-dirty" if tracked files differ from it."""
    git = ("git", "--no-optional-locks", "-C", str(folder))
    commit = _output(*git, "rev-parse", "--verify", "HEAD")
    # Not `git status`, which also lists a notebook that has only been run and saved.
    if commit and _output(*git, "diff", "--shortstat", "HEAD", "--"):
        return f"{commit}-dirty"
    return commit


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
