"""The calls to uv, which installs, and to pip, which lists releases and makes wheels.

Each is told of the other's index settings, so a mirror that is set up for one serves both.
Reads the output of `pip index versions` and `pip config list`, as seen in pip 23 to 26.
"""

import ast
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from explore.batch.toolchains.spec import without_passwords
from explore.errors import InputError, how_it_ended

# pip's option, and uv's variables for it. uv splits the last one at commas, and pip at spaces.
_INDEX_SETTINGS = {
    "index-url": ("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "extra-index-url": ("UV_INDEX", "UV_EXTRA_INDEX_URL"),
    "find-links": ("UV_FIND_LINKS",),
}
_LONGEST_COMPLAINT = 900


class InstallError(InputError):
    """A release cannot be had here."""


def releases(package: str, *, any_python: bool = False, pre: bool = False) -> list[Version]:
    """Oldest first, without the yanked ones."""
    flags = ["--ignore-requires-python"] * any_python + ["--pre"] * pre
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


def install(
    python: Path, requirements: Sequence[str], downloads: Path, only_wheels: Sequence[str] = ()
) -> None:
    """Just these, and nothing that they depend on."""
    ours = _pip_settings()
    variables = {}
    for option, names in _INDEX_SETTINGS.items():
        if ours.get(option) and not any(name in os.environ for name in names):
            places = [p for p in ours[option].split() if "://" in p or Path(p).exists()]
            variables[names[-1]] = ("," if option == "find-links" else " ").join(places)
    if "UV_EXTRA_INDEX_URL" in variables:  # as pip does: the best release of all the indexes
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    flags = ["--no-index"] * (ours.get("no-index", "").lower() in ("1", "true", "yes", "on"))
    flags += [f"--only-binary={name}" for name in only_wheels]
    arguments = ["pip", "install", "--no-deps", "--python", str(python), *flags]
    _uv(downloads, {k: v for k, v in variables.items() if v}, *arguments, "--", *requirements)


def _pip_settings() -> dict[str, str]:
    lines = re.findall(r"(?m)^(global|install|:env:)\.([\w-]+)=(.*)$", _pip("config", "list"))
    lines.sort(key=lambda line: ("global", "install", ":env:").index(line[0]))
    return {option: ast.literal_eval(quoted) for _, option, quoted in lines}


def _pip(*arguments: str) -> str:
    variables = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_NO_INPUT": "1", "PIP_QUIET": "0"}
    for option, names in _INDEX_SETTINGS.items():
        if given := next(filter(None, map(os.environ.get, names)), None):
            places = given.split("," if option == "find-links" else None)
            places = [re.sub(r"^[\w-]+=", "", place) for place in places]  # uv's can have names
            urls = (p if "://" in p else Path(p).absolute().as_uri() for p in places)
            variables[f"PIP_{option.upper().replace('-', '_')}"] = " ".join(urls)
    if os.environ.get("UV_OFFLINE", "").lower() in ("1", "true"):
        variables["PIP_NO_INDEX"] = "1"
    return _call("pip", arguments, os.environ | variables)


def _uv(downloads: Path, variables: dict[str, str], *arguments: str) -> None:
    defaults = {"UV_CACHE_DIR": str(downloads), "UV_PYTHON_DOWNLOADS": "never", **variables}
    _call("uv", ["--color=never", "--no-progress", *arguments], defaults | dict(os.environ))


def _call(tool: str, arguments: Sequence[str], environment: dict[str, str]) -> str:
    done = subprocess.run(
        [sys.executable, "-P", "-m", tool, *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        lines = done.stderr.splitlines()
        said = " ".join(line for line in lines if not line.startswith(("Using ", "WARNING: ")))
        said = " ".join(re.sub(r"[×│├╰─▶]|\b(ERROR|error): ", " ", without_passwords(said)).split())
        raise InstallError(said[-_LONGEST_COMPLAINT:] or f"{tool} {how_it_ended(done.returncode)}.")
    return done.stdout
