"""An environment for a choice of toolchains: a uv venv whose `.pth` falls back on this one.

Only what this environment lacks is installed, so the toolchain is all that differs. uv's resolver
would not see through the `.pth`, and would bring a second NumPy and a second torch.
"""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import re
import site
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from explore import packages
from explore.batch.toolchains import cache, dependencies, installers, spec
from explore.batch.toolchains.installers import InstallError
from explore.batch.toolchains.spec import TOOLCHAINS, Choice, Wish

_MOST_ROUNDS = 30  # the depth of the dependencies that are new


@dataclass(frozen=True)
class Environment:
    python: Path
    path: list[str]  # where its packages are imported from
    promised: dict[str, str] = field(default_factory=dict)  # the versions that it was built for

    def variables(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """PYTHONPATH, which often leads to a build from source, must not hide its packages."""
        if not (self.promised and inherited.get("PYTHONPATH")):
            return dict(inherited)
        return {**inherited, "PYTHONPATH": os.pathsep.join([self.path[0], inherited["PYTHONPATH"]])}

    def broken_promise(self, imported: Mapping[str, str]) -> str | None:
        for name, version in self.promised.items():
            if imported.get(name) != version:
                return (
                    f"The toolchain has {name} {version}, but the kernel had "
                    f"{imported.get(name, 'none')}. Take that one off the notebook's import path."
                )
        return None


@contextlib.contextmanager
def environment(choice: Choice, say: Callable[[str], None]) -> Iterator[Environment]:
    """From the cache, or built now. Raises `InstallError`, and then leaves nothing behind."""
    if not choice:
        yield Environment(Path(sys.executable), list(sys.path))
        return
    with contextlib.ExitStack() as stack:
        try:
            with tempfile.TemporaryDirectory(prefix="explore-") as scratch:
                recipe = _recipe(choice, Path(scratch))
                folder = stack.enter_context(cache.in_use(recipe.name))
                with cache.building(folder, recipe.label):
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
        """A wheel counts by its contents, so a fix that is rebuilt under one name is installed."""
        contents = [_checksums(wheel) for _, wheel in sorted(self.wheels.items())]
        facts = (sys.prefix, sys.version, sorted(map(str, self.wanted.values())), contents)
        slug = re.sub(r"[^\w.]+", "-", self.label, flags=re.ASCII)[:60]
        return f"{slug}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:10]}"


def _recipe(choice: Choice, scratch: Path) -> _Recipe:
    labels: list[str] = []
    wanted: dict[str, Requirement] = {}
    wheels: dict[str, Path] = {}
    # A wheel comes later, and so replaces the release of it that a toolchain would bring.
    for index, wish in enumerate(sorted(choice, key=lambda wish: bool(wish.source))):
        if wish.source:
            wheel = _wheel(wish.source, scratch / str(index))
            name, release, *_ = parse_wheel_filename(wheel.name)
            if name in wheels:
                raise InstallError(f"Both are builds of {name}. Run each by itself.")
            wheels[str(name)], label = wheel, wheel.name
            led = [toolchain for toolchain in TOOLCHAINS.values() if toolchain.lead == name]
            first, others = f"{name}=={release}", led[0].series(release) if led else []
        else:
            release = wish.release or _newest(wish)
            first, *others = wish.toolchain.requirements(release)
            label = f"{wish.name}=={release}"
        labels.append(label)
        named = Requirement(first.replace("==", f"{wish.extras_text}==", 1))
        wanted[packages.key(named.name)] = named
        for other in map(Requirement, others):
            wanted.setdefault(packages.key(other.name), other)
    return _Recipe(" + ".join(labels), wanted, wheels)


def _wheel(source: Path | str, folder: Path) -> Path:
    if isinstance(source, Path) and source.suffix == ".whl":
        return source
    return installers.make_wheel(str(source), folder)


def _checksums(wheel: Path) -> list[tuple[str, int, int]]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            return sorted((each.filename, each.file_size, each.CRC) for each in archive.infolist())
    except (OSError, zipfile.BadZipFile) as error:
        raise InstallError(f"{wheel} is damaged or incomplete ({error}).") from None


def _newest(wish: Wish) -> Version:
    allowed, lead = SpecifierSet(wish.specifier), wish.toolchain.lead
    listed = installers.releases(lead, pre=bool(allowed.prereleases))
    if not (fitting := list(allowed.filter(listed))):
        raise InstallError(f"The newest release of {lead} for this Python is {listed[-1]}.")
    return max(fitting)


def _build(folder: Path, recipe: _Recipe, say: Callable[[str], None]) -> Environment:
    """A cached one is checked too, since the environment under it may have changed."""
    own = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    built = Environment(folder / "bin" / "python", [own, *sys.path])

    def install(requirements: Sequence[str]) -> None:
        leads = [toolchain.lead for toolchain in TOOLCHAINS.values()]  # hours to compile
        installers.install(built.python, requirements, cache.downloads(), leads)
        importlib.metadata.MetadataPathFinder().invalidate_caches()

    if not folder.exists():
        say(f"Building an environment for {recipe.label}")
        installers.create(folder, cache.downloads())
        # addsitedir follows their own .pth files, and so finds editable installs.
        under = [
            *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE),
            *site.getsitepackages(),
        ]
        calls = "; ".join(f"site.addsitedir({place!a})" for place in under)
        Path(own, "main-environment.pth").write_text(f"import site; {calls}\n")
        # Otherwise a notebook's `!pip install` would change the main environment.
        for name in ("pip", "pip3"):
            (folder / "bin" / name).write_text('#!/bin/sh\nexec "${0%/*}/python" -m pip "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        if recipe.wheels:
            install([f"{name} @ {wheel.as_uri()}" for name, wheel in recipe.wheels.items()])
    for _ in range(_MOST_ROUNDS):
        if not (unmet := dependencies.unmet(recipe.wanted, built.path)):
            present = packages.versions(built.path)
            return replace(built, promised={name: present[name] for name in recipe.wanted})
        install(unmet)
    raise InstallError(f"Its dependencies disagree about {', '.join(unmet)}.")


def _explained(choice: Choice, complaint: str) -> str:
    said = f"Cannot install {spec.label(choice)}."
    if re.search(r"requires Python|Python version|Python (ABI|implementation) tag", complaint):
        said += f" It needs another Python than this environment's {platform.python_version()}."
    return f"{said} {complaint}{''.join(map(spec.misspelling, choice))}"
