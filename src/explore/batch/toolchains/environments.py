"""Building, listing and clearing the cached environments. The cache holds nvcc's output too.

Each is a venv whose `.pth` falls back on this environment. pip sees through the `.pth`, and
installs only what this one lacks. So the toolchain is all that differs.
"""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import json
import platform
import re
import shutil
import site
import sys
import sysconfig
import tempfile
import venv
import zipfile
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from explore import packages
from explore.batch.toolchains import installers, spec
from explore.batch.toolchains.installers import InstallError
from explore.batch.toolchains.spec import TOOLCHAINS, Choice, Requested
from explore.errors import InputError, nearest
from explore.files import try_lock, write_atomically

_RECORD = "toolchain.json"  # an environment counts only once this is written, which comes last


@dataclass(frozen=True)
class Environment:
    python: Path
    path: list[str]  # where its packages are imported from
    promised: dict[str, str] = field(default_factory=dict)  # the versions that it was built for

    def install(self, requirements: Sequence[str], *flags: str) -> None:
        installers.install(self.python, self.path[0], requirements, *flags)

    def wrong_version(self, imported: Mapping[str, str]) -> str | None:
        """A message if the kernel imported another version than the toolchain's."""
        for name, version in self.promised.items():
            if imported.get(name) != version:
                return (
                    f"The toolchain has {name} {version}, but the kernel had "
                    f"{imported.get(name, 'none')}. Take that one off the notebook's import path."
                )
        return None


@contextlib.contextmanager
def environment(choice: Choice, say: Callable[[str], None]) -> Iterator[Environment]:
    """The environment for `choice`, from the cache or built now. `say` announces a build.

    It cannot be removed meanwhile. If it cannot be built, this raises `InstallError`.
    """
    if not choice:
        yield Environment(Path(sys.executable), list(sys.path))
        return
    with contextlib.ExitStack() as stack:
        try:
            with tempfile.TemporaryDirectory(prefix="explore-") as scratch:
                recipe = _recipe(choice, Path(scratch))
                folder = packages.cache_folder() / "toolchains" / recipe.name
                fcntl.flock(stack.enter_context(_lock(folder, "use")), fcntl.LOCK_SH)
                with _lock(folder, "build") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    built = _build(folder, recipe, say)
        except InstallError as error:
            raise InstallError(_explained(choice, str(error))) from None
        yield built


@dataclass(frozen=True)
class _Recipe:
    label: str
    wanted: dict[str, Requirement]  # by package
    wheels: dict[str, Path]  # those of them that come from a file

    @property
    def name(self) -> str:
        """Its cache folder. This hashes a wheel's contents, so a rebuilt one is installed."""
        contents = [_checksums(wheel) for _, wheel in sorted(self.wheels.items())]
        facts = (sys.prefix, sys.version, sorted(map(str, self.wanted.values())), contents)
        slug = re.sub(r"[^\w.]+", "-", self.label, flags=re.ASCII)[:60]
        return f"{slug}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:10]}"


def _recipe(choice: Choice, scratch: Path) -> _Recipe:
    labels: list[str] = []
    wanted: dict[str, Requirement] = {}
    wheels: dict[str, Path] = {}
    # A wheel comes later, and so replaces the release of it that a toolchain would bring.
    for index, requested in enumerate(sorted(choice, key=lambda requested: bool(requested.source))):
        if requested.source:
            wheel = installers.wheel_of(requested.source, scratch / str(index))
            name, release, *_ = parse_wheel_filename(wheel.name)
            if name in wheels:
                raise InstallError(f"Both are builds of {name}. Run each by itself.")
            wheels[str(name)], label = wheel, wheel.name
            led = [toolchain for toolchain in TOOLCHAINS.values() if toolchain.lead == name]
            first, others = f"{name}=={release}", led[0].series(release) if led else []
        else:
            release = _release(requested)
            first, *others = requested.toolchain.requirements(release)
            label = f"{requested.name}=={release}"
        labels.append(label)
        named = Requirement(first.replace("==", f"{requested.extras}==", 1))
        wanted[packages.key(named.name)] = named
        for other in map(Requirement, others):
            wanted.setdefault(packages.key(other.name), other)
    return _Recipe(" + ".join(labels), wanted, wheels)


def _checksums(wheel: Path) -> list[tuple[str, int, int]]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            return sorted((each.filename, each.file_size, each.CRC) for each in archive.infolist())
    except (OSError, zipfile.BadZipFile) as error:
        raise InstallError(f"{wheel} is damaged or incomplete ({error}).") from None


def _release(requested: Requested) -> Version:
    """The newest that fits. The index is not asked about an exact one, so that works offline."""
    allowed, lead = SpecifierSet(requested.specifier), requested.toolchain.lead
    if exact := re.fullmatch(r"==([^=,*]+)", requested.specifier):
        return Version(exact[1])
    listed = installers.releases(lead, pre=bool(allowed.prereleases))
    if not (fitting := list(allowed.filter(listed))):
        raise InstallError(f"The newest release of {lead} for this Python is {listed[-1]}.")
    return max(fitting)


def _build(folder: Path, recipe: _Recipe, say: Callable[[str], None]) -> Environment:
    """A cached one is resolved again only if the main environment's packages have changed."""
    own = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    built = Environment(folder / "bin" / "python", [own, *sys.path])
    main_sites = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        main_sites = [site.getusersitepackages(), *main_sites]
    record = {"label": recipe.label, "resolved_over": packages.versions(main_sites)}
    try:
        if not (folder / _RECORD).exists():
            say(f"Building an environment for {recipe.label}")
            _create(folder, own, main_sites)
            built.install(list(map(str, recipe.wheels.values())), "--no-deps", "--ignore-installed")
        if _absent(recipe, built) or _record_of(folder) != record:
            _complete(built, recipe)
        write_atomically(folder / _RECORD, json.dumps(record))
    finally:
        if not (folder / _RECORD).exists():
            shutil.rmtree(folder, ignore_errors=True)
    present = packages.versions(built.path)
    return replace(built, promised={name: present[name] for name in recipe.wanted})


def _create(folder: Path, own: str, main_sites: Sequence[str]) -> None:
    venv.create(folder, symlinks=True, clear=True)  # an earlier builder may have been killed
    (folder / "pip.conf").symlink_to(Path(sys.prefix, "pip.conf"))
    # addsitedir follows their own .pth files, and so finds editable installs.
    calls = "; ".join(f"site.addsitedir({place!a})" for place in main_sites)
    Path(own, "main-environment.pth").write_text(f"import site; {calls}\n")
    # Otherwise a notebook's `!pip install` would change the main environment.
    for name in ("pip", "pip3"):
        (folder / "bin" / name).write_text('#!/bin/sh\nexec "${0%/*}/python" -m pip "$@"\n')
        (folder / "bin" / name).chmod(0o755)


def _complete(built: Environment, recipe: _Recipe) -> None:
    """Install the packages that were asked for, and then what pip finds that they need."""
    # These first, since their metadata names the releases that they were built against.
    built.install(_absent(recipe, built), "--no-deps")
    requirements = list(map(str, recipe.wanted.values()))
    for name in recipe.wanted:
        if package := packages.find(name, built.path[:1]):
            requirements += _built_against(package, unless=recipe.wanted)
    asked_for = filter(None, (packages.find(name, built.path) for name in recipe.wanted))
    if any(package.requires for package in asked_for):
        built.install(requirements)


def _absent(recipe: _Recipe, built: Environment) -> list[str]:
    """What was asked for, and is not there at a version that fits."""
    present = packages.versions(built.path)
    return [
        f"{name}{wanted.specifier}"
        for name, wanted in recipe.wanted.items()
        if name not in present or not wanted.specifier.contains(present[name], prereleases=True)
    ]


def _built_against(package: importlib.metadata.Distribution, unless: Container[str]) -> list[str]:
    """Pins at their lower bounds, for the dependencies whose later releases break `package`."""
    led = (each for each in TOOLCHAINS.values() if each.lead == packages.key(package.name))
    tied = {name for toolchain in led for name in toolchain.built_against if name not in unless}
    return [
        f"{need.name}=={bound.version}"
        for need in map(Requirement, package.requires or [])
        if packages.key(need.name) in tied and (not need.marker or need.marker.evaluate())
        for bound in need.specifier
        if bound.operator == ">="
    ]


def _explained(choice: Choice, complaint: str) -> str:
    message = f"Cannot install {spec.label(choice)}."
    if re.search(r"(?i)requires?[ -](a different )?Python", complaint):
        message += f" It needs another Python than this environment's {platform.python_version()}."
    return f"{message} {complaint}{''.join(map(spec.misspelling, choice))}"


class Cached:
    """One folder of the cache."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.used = folder, datetime.fromtimestamp(folder.stat().st_mtime, UTC)
        unrecorded = "nvcc" if folder.name == "ptx" else "(unfinished)"
        self.label: str = _record_of(folder).get("label", unrecorded)
        self.names = {folder.name, self.label, self.label.partition("==")[0]}

    @property
    def bytes(self) -> int:
        return sum(file.lstat().st_size for file in self.folder.rglob("*"))

    def remove_if_idle(self) -> bool:
        with _lock(self.folder, "use") as lock:
            if is_idle := try_lock(lock):
                (self.folder / _RECORD).unlink(missing_ok=True)  # first: the rest may be cut short
                shutil.rmtree(self.folder)
        return is_idle


def cached(names: Sequence[str] = ()) -> list[Cached]:
    """The folders that have these names, or else all of them."""
    root = packages.cache_folder()
    every = list(map(Cached, [*sorted(root.glob("toolchains/*/")), *root.glob("ptx/")]))
    for name in set(names).difference(*(each.names for each in every)):
        hint = nearest(name, [each.label for each in every])
        raise InputError(f"Nothing in the cache is called {name!r}.{hint}")
    return [each for each in every if not names or each.names & set(names)]


def _record_of(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads((folder / _RECORD).read_bytes()))
    return {}


def _lock(folder: Path, purpose: str) -> IO[str]:
    root = packages.cache_folder()
    try:
        (root / "locks").mkdir(parents=True, exist_ok=True)
        return (root / "locks" / f"{folder.name}.{purpose}").open("a+")
    except OSError as error:
        advice = "Set EXPLORE_CACHE to another."
        raise InputError(f"Cannot write to {root}: {error.strerror}. {advice}") from None
