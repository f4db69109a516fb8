"""The calls to uv, which installs, and to pip, which resolves, lists releases and makes wheels.

Each is told of the other's index settings, so a mirror that is set up for one serves both.
Reads the output of `pip index versions` and `pip config list`, as seen in pip 23 to 26, and pip's
installation report, version 1.
"""

import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.version import Version

from explore import secrets
from explore.batch.toolchains.spec import TOOLCHAINS, without_passwords
from explore.errors import InputError, how_it_ended

# pip's option, and uv's variables for it. uv splits the last one at commas, and pip at spaces.
_INDEX_SETTINGS = {
    "index-url": ("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "extra-index-url": ("UV_INDEX", "UV_EXTRA_INDEX_URL"),
    "find-links": ("UV_FIND_LINKS",),
}
_LONGEST_COMPLAINT = 900
# A toolchain would take hours to compile.
_ONLY_WHEELS = [f"--only-binary={toolchain.lead}" for toolchain in TOOLCHAINS.values()]


class InstallError(InputError):
    """A release cannot be had here."""


def releases(package: str, *, any_python: bool = False, pre: bool = False) -> list[Version]:
    """Oldest first, without the yanked ones."""
    switches = {"--ignore-requires-python": any_python, "--pre": pre}
    flags = [flag for flag, is_on in switches.items() if is_on]
    try:
        listing = _pip("index", "versions", *flags, package)
    except InstallError as error:
        raise InstallError(f"No release of {package} was found. pip says: {error}") from None
    found = re.search(r"Available versions: (.+)", listing)
    return sorted(map(Version, found[1].split(", "))) if found else []


def make_wheel(source: str, folder: Path) -> Path:
    """Download or build the wheel of a URL, a source archive or a source folder."""
    _pip("wheel", "--no-deps", "--wheel-dir", str(folder), "--", source)
    return next(folder.glob("*.whl"))


def create(environment: Path, downloads: Path) -> None:
    _uv(downloads, {}, "venv", "--no-project", "--python", sys.executable, str(environment))


def resolve(python: Path, own_packages: str, requirements: Sequence[str]) -> list[str]:
    """The exact releases that pip would add to the environment of `python` to satisfy these."""
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [own_packages, os.environ.get("PYTHONPATH")])),
        "PIP_CONSTRAINT": os.devnull,  # a vendor's container pins the very releases to be replaced
        "PIP_UPGRADE": "0",
        "PIP_USER": "0",
    }
    with tempfile.TemporaryDirectory(prefix="explore-") as scratch:
        report = Path(scratch, "report.json")
        flags = ["--dry-run", "--report", str(report), *_ONLY_WHEELS]
        _pip("install", *flags, "--", *requirements, python=python, settings=variables)
        return list(map(_pinned, json.loads(report.read_bytes())["install"]))


def _pinned(item: Mapping[str, Any]) -> str:
    """The requirement for exactly this item of pip's installation report."""
    name, origin = item["metadata"]["name"], item["download_info"]
    if not item["is_direct"]:
        return f"{name}=={item['metadata']['version']}"
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"{name} @ {url}"


def install(python: Path, requirements: Sequence[str], downloads: Path) -> None:
    """Install just these, and nothing that they depend on."""
    ours = _pip_settings()
    variables = {}
    for option, names in _INDEX_SETTINGS.items():
        if ours.get(option) and not any(name in os.environ for name in names):
            places = [p for p in ours[option].split() if "://" in p or Path(p).exists()]
            variables[names[-1]] = ("," if option == "find-links" else " ").join(places)
    if "UV_EXTRA_INDEX_URL" in variables:  # as pip does: the best release of all the indexes
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    arguments = ["pip", "install", "--no-deps", "--python", str(python), *_ONLY_WHEELS]
    if ours.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        arguments.append("--no-index")
    _uv(downloads, {k: v for k, v in variables.items() if v}, *arguments, "--", *requirements)


def _pip_settings() -> dict[str, str]:
    lines = re.findall(r"(?m)^(global|install|:env:)\.([\w-]+)=(.*)$", _pip("config", "list"))
    lines.sort(key=lambda line: ("global", "install", ":env:").index(line[0]))
    return {option: ast.literal_eval(quoted) for _, option, quoted in lines}


def _pip(
    *arguments: str, python: Path | None = None, settings: Mapping[str, str] | None = None
) -> str:
    variables = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1", "PIP_QUIET": "0"}
    for option, names in _INDEX_SETTINGS.items():
        if given := next(filter(None, map(os.environ.get, names)), None):
            places = given.split("," if option == "find-links" else None)
            places = [re.sub(r"^[\w-]+=", "", place) for place in places]  # uv's can have names
            urls = (p if "://" in p else Path(p).absolute().as_uri() for p in places)
            variables[f"PIP_{option.upper().replace('-', '_')}"] = " ".join(urls)
    if os.environ.get("UV_OFFLINE", "").lower() in ("1", "true"):
        variables["PIP_NO_INDEX"] = "1"
    return _call("pip", arguments, {**os.environ, **variables, **(settings or {})}, python)


def _uv(downloads: Path, variables: dict[str, str], *arguments: str) -> None:
    defaults = {"UV_CACHE_DIR": str(downloads), "UV_PYTHON_DOWNLOADS": "never", **variables}
    _call("uv", ["--color=never", "--no-progress", *arguments], defaults | dict(os.environ))


def _call(
    tool: str, arguments: Sequence[str], environment: dict[str, str], python: Path | None = None
) -> str:
    done = subprocess.run(
        [python or sys.executable, "-P", "-m", tool, *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise InstallError(_complaint(done) or f"{tool} {how_it_ended(done.returncode)}.")
    return done.stdout


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    """What pip or uv said of its failure, as one line."""
    # pip explains a conflict on its standard output, and only announces it on the other.
    if conflict := re.search(r"The conflict is caused by:\n((?: +.+\n)+)", done.stdout):
        text = f"These conflict: {'; '.join(map(str.strip, conflict[1].splitlines()))}."
    else:
        lines = done.stderr.splitlines()
        text = " ".join(line for line in lines if not line.startswith(("Using ", "WARNING: ")))
    plain = re.sub(r"[×│├╰─▶]|\b(ERROR|error): ", " ", secrets.masked(without_passwords(text)))
    return " ".join(plain.split())[-_LONGEST_COMPLAINT:]
