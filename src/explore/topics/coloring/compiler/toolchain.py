"""Where the compiler is installed, and how its flags are spelled."""

import importlib.metadata
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from explore import packages
from explore.errors import InputError
from explore.results.result import FINDINGS, Result, Verdict
from explore.topics.coloring.dump.flags import NVSHMEM
from explore.topics.coloring.reproducers import with_reproducer

Flags = Mapping[str, bool | int | float | str]

# For a child that is to stay on the CPU, and never look for another device.
ON_CPU = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "", "TF_CPP_MIN_LOG_LEVEL": "1"}

_PLUGINS = {"jax-cuda12-pjrt": "xla_cuda12", "jax-cuda13-pjrt": "xla_cuda13"}
_CUDA_WHEELS = {"nvidia-cuda-nvcc-cu12": "nvidia/cuda_nvcc", "nvidia-cuda-nvcc": "nvidia/cu13"}
_DUMP_FLAGS = ("xla_dump_to", "xla_dump_hlo_as_text", "xla_dump_hlo_as_proto")


class XlaError(InputError):
    """XLA refused, aborted or hung. `verdict` says which, and `log` is what it printed."""

    def __init__(self, message: str, verdict: Verdict = "error", log: str = "") -> None:
        super().__init__(message)
        self.verdict, self.log = verdict, log
        self.recipe = ""  # Python that fails in the same way

    def as_result(self, check: str, case: Mapping[str, Any], backend: str) -> Result:
        first, _, rest = str(self).partition("\n")
        kept = {"message": str(self) if rest else "", "log": self.log}
        artifacts = {name: text for name, text in kept.items() if text and self.verdict in FINDINGS}
        result = Result(
            check, dict(case), backend, "none", self.verdict, {}, first, None, artifacts
        )
        return with_reproducer(result, self.recipe)


def release() -> str:
    return importlib.metadata.version("jaxlib")


def plugin_library() -> Path:
    """The GPU plugin that matches jaxlib."""
    installed = [name for name in _PLUGINS if not packages.missing([name])]
    needed = ["jaxlib", "protobuf", "cloudpickle", (installed or list(_PLUGINS))[0]]
    if absent := packages.missing(needed, "coloring"):
        raise XlaError(absent, "skipped")
    for name in installed:
        if (plugin := importlib.metadata.distribution(name)).version == release():
            return Path(str(plugin.locate_file(f"jax_plugins/{_PLUGINS[name]}/xla_cuda_plugin.so")))
    raise XlaError(
        f"jaxlib is {release()} and {name} is {plugin.version}; they must be of one release. "
        f"Run: pip install {name}=={release()}",
        "skipped",
    )


def cuda_folder() -> Path | None:
    """The wheel's `ptxas` and libdevice, which XLA alone finds only in some layouts."""
    for name, folder in _CUDA_WHEELS.items():
        if not packages.missing([name]):
            return Path(str(importlib.metadata.distribution(name).locate_file(folder)))
    return None


def checked_flags(flags: Flags | None) -> dict[str, str]:
    if flags is not None and not isinstance(flags, Mapping):
        raise InputError(f"flags is a dict, such as {{{NVSHMEM!r}: True}}, not {flags!r}.")
    as_text = {}
    for given, setting in (flags or {}).items():
        name = str(given).removeprefix("--")
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise InputError(f"{given!r} is not a flag's name. Give its value as the dict's value.")
        if name in _DUMP_FLAGS:
            raise InputError(f"{name} is set for you. To keep the dump, pass dump_to=FOLDER.")
        if not isinstance(setting, bool | int | float | str | os.PathLike):
            raise InputError(f"{name} takes a bool, a number or text, not {setting!r}.")
        as_text[name] = str(setting).lower() if isinstance(setting, bool) else str(setting)
    return as_text


def set_flags(flags: Mapping[str, str], dump_to: Path) -> None:
    """In a child, before XLA's first call: it reads the variable once."""
    settings = {"xla_gpu_cuda_data_dir": str(folder)} if (folder := cuda_folder()) else {}
    settings |= {**flags, **dict(zip(_DUMP_FLAGS, (str(dump_to), "true", "true"), strict=True))}
    quoted = {name: re.sub(r'(["\\])', r"\\\1", text) for name, text in settings.items()}
    os.environ["XLA_FLAGS"] = " ".join(f'--{name}="{text}"' for name, text in quoted.items())
