"""The packages of a Python environment: their versions, and the command that adds a missing one.

`path` is an import path, by default this process's. Of two copies, the first on it counts.
"""

import functools
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shlex
import sys
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

DISTRIBUTION = "accel-explore"
_CHECKOUT = Path(__file__).resolve().parents[2]
# What a notebook may require, where each release of CUDA has a wheel of another name.
_BUILDS = {
    "nvrtc": ["nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc"],
    "ptxas": ["nvidia-cuda-nvcc-cu12", "nvidia-cuda-nvcc"],
    "jax-cuda-pjrt": ["jax-cuda12-pjrt", "jax-cuda13-pjrt"],
}


def cache_folder() -> Path:
    """Where toolchains and compiled kernels are kept."""
    shared = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("EXPLORE_CACHE") or Path(shared, "explore")).expanduser().absolute()


def key(name: str) -> str:
    """A distribution's name as pip compares it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def builds(
    name: str, path: Sequence[str] | None = None
) -> Iterator[importlib.metadata.Distribution]:
    """Each installed build of a package, such as those for CUDA 12 and for CUDA 13."""
    for build in _BUILDS.get(name, [name]):
        yield from importlib.metadata.distributions(name=build, path=list(path or sys.path))


def find(name: str, path: Sequence[str] | None = None) -> importlib.metadata.Distribution | None:
    return next(builds(name, path), None)


def is_among(name: str, installed: Container[str]) -> bool:
    """Whether the `versions` of another environment hold this package."""
    return any(key(build) in installed for build in _BUILDS.get(name, [name]))


def versions(path: Sequence[str] | None = None) -> dict[str, str]:
    """Python's version and each package's."""
    found: dict[str, str] = {}
    for folder in reversed(path or sys.path):
        found |= in_folder(folder)
    return {"python": platform.python_version(), **dict(sorted(found.items()))}


def in_folder(folder: str) -> dict[str, str]:
    try:
        return _listing(str(Path(folder).absolute()), Path(folder).stat().st_mtime_ns)
    except OSError:
        return {}


@functools.lru_cache(maxsize=64)
def _listing(folder: str, changed: int) -> dict[str, str]:
    records = (package.metadata for package in importlib.metadata.distributions(path=[folder]))
    return {key(each["Name"]): each["Version"] for each in records if each and "Name" in each}


def missing(
    names: Sequence[str], extra: str | None = None, path: Sequence[str] | None = None
) -> str | None:
    """If any of these distributions is not installed, a sentence on how to get it."""
    if not (absent := [name for name in names if not find(name, path)]):
        return None
    return f"Not installed: {', '.join(absent)}. Run: {install_command(absent, extra)}"


def install_command(names: Sequence[str], extra: str | None = None) -> str:
    """The command that installs these, or an extra of explore, into this very environment."""
    if importlib.util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    else:
        installer = ["uv", "pip", "install", "--python", sys.executable]
    # A copy of the source alone, as in the hardware bundle, has no extras to install.
    has_extras = find(DISTRIBUTION) or (_CHECKOUT / "pyproject.toml").exists() or not names
    wheels = [_BUILDS.get(name, [name])[0] for name in names]
    return shlex.join([*installer, *(_ourselves_with(extra) if extra and has_extras else wheels)])


def _ourselves_with(extra: str) -> list[str]:
    """By the path or URL that it came from, since an index may know the name as someone else's."""
    ours = find(DISTRIBUTION)
    origin = json.loads((ours and ours.read_text("direct_url.json")) or "{}")
    url = origin.get("url", _CHECKOUT.as_uri())
    if vcs := origin.get("vcs_info"):
        url = url.replace("file:///", "file://localhost/")  # pip before 24 insists on a host
        return [f"{DISTRIBUTION}[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    if not url.startswith("file:"):
        return [f"{DISTRIBUTION}[{extra}] @ {url}"]
    source = Path(unquote(urlsplit(url).path))
    if ours and not (source.is_file() or (source / "pyproject.toml").exists()):
        return [f"{DISTRIBUTION}[{extra}]=={ours.version}"]  # the installed copy satisfies this
    return [*["--editable"] * origin.get("dir_info", {}).get("editable", 0), f"{source}[{extra}]"]
