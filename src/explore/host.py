"""This machine: its devices, its cores and its packages."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from explore.errors import InputError, nearest

__all__ = ["pick_device"]

DEVICES = ("cuda", "tpu", "neuron", "mps", "cpu")  # best first
SEED_VARIABLE = "EXPLORE_SEED"
CORES_VARIABLE = "EXPLORE_CORES"
DEVICE_VARIABLE = "EXPLORE_DEVICE"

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


def pick_device(name: str = "auto", *, among: Sequence[str] = DEVICES) -> str:
    """The device to use: `name` if it is present, or for "auto" the best one that is.

    `among` lists the kinds that the caller can run on, best first. An absent device is an error.
    """
    chosen = name.strip().lower()
    if chosen == "auto":
        chosen = os.environ.get(DEVICE_VARIABLE, "auto")
    present = devices()
    listed = f"Present: {', '.join(present)}."
    if chosen == "auto":
        for kind in among:
            if kind in present:
                return kind
        raise InputError(f"This needs one of {', '.join(among)}, and none is here. {listed}")
    if chosen not in DEVICES:
        hint = nearest(chosen, ["auto", *DEVICES])
        raise InputError(f"Unknown device {name!r}.{hint} Known: {', '.join(DEVICES)}. {listed}")
    if chosen not in present:
        raise InputError(f"There is no {chosen} device on this machine. {listed}")
    if chosen not in among:
        raise InputError(f"This runs on {', '.join(among)}, not on {chosen}. {listed}")
    return chosen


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
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return None
    names = _output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    return ", ".join(dict.fromkeys(names.splitlines())) if names else None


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


def package_key(name: str) -> str:
    """A distribution's name as pip compares it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def versions() -> dict[str, str]:
    """Python's version and each installed package's; of two copies, the one that is imported."""
    found: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        metadata = package.metadata
        if metadata and "Name" in metadata:
            found.setdefault(package_key(metadata["Name"]), metadata["Version"])
    return {"python": platform.python_version(), **dict(sorted(found.items()))}


def missing(packages: Sequence[str], extra: str | None = None) -> str | None:
    """If any of these distributions is not installed, a sentence on how to get it."""
    absent = [name for name in packages if not any(importlib.metadata.distributions(name=name))]
    if not absent:
        return None
    fix = (
        f"In a clone of explore, run: pip install '.[{extra}]'"
        if extra
        else f"Run: pip install {' '.join(absent)}"
    )
    return f"Not installed: {', '.join(absent)}. {fix}"


def git_commit(folder: Path) -> str | None:
    """The commit checked out at `folder`, with "-dirty" if tracked files differ from it."""
    git = ("git", "--no-optional-locks", "-C", str(folder))
    commit = _output(*git, "rev-parse", "--verify", "HEAD")
    if commit and _output(*git, "status", "--porcelain", "--untracked-files=no"):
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
