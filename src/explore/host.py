"""This machine: its devices and its cores."""

import contextlib
import functools
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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
    if name.strip().lower() == "auto":
        name = os.environ.get(DEVICE_VARIABLE, "auto")
    return choose_device(name, among, list(devices()), "on this machine")


def choose_device(name: str, among: Sequence[str], present: Sequence[str], where: str) -> str:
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


def description() -> dict[str, Any]:
    """As a run stores it."""
    system = f"{platform.system()} {platform.machine()}"
    return {"name": platform.node(), "system": system, "cores": cores(), "devices": devices()}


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
