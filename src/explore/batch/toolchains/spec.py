"""What `--toolchain` asks for, read without asking any index."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from explore import packages
from explore.errors import InputError, nearest

_MAX_CHARACTERS = 2000
_URL = re.compile(r"[a-z][a-z0-9+]*://\S+", re.IGNORECASE)
_ARCHIVES = (".whl", ".tar.gz", ".zip")


@dataclass(frozen=True)
class Toolchain:
    """Packages that move together. Its releases are those of `lead`."""

    lead: str
    alongside: tuple[str, ...] = ()  # at the same version
    if_installed: tuple[str, ...] = ()  # the same, where the main environment has them
    same_series: tuple[str, ...] = ()  # at the same major and minor version
    built_against: tuple[str, ...] = ()  # at the oldest that `lead` accepts: later ones break it

    def requirements(self, release: Version) -> list[str]:
        exact = [self.lead, *self.alongside, *filter(packages.find, self.if_installed)]
        return [*(f"{name}=={release}" for name in exact), *self.series(release)]

    def series(self, release: Version) -> list[str]:
        return [f"{name}=={release.major}.{release.minor}.*" for name in self.same_series]


TOOLCHAINS = {
    "xla-gpu": Toolchain(
        "jaxlib",
        alongside=("jax", "jax-cuda12-pjrt"),
        if_installed=("jax-cuda12-plugin", "jax-cuda13-pjrt", "jax-cuda13-plugin"),
    ),
    "tvm": Toolchain("apache-tvm", built_against=("apache-tvm-ffi",)),
    "torch-xla": Toolchain("torch-xla", same_series=("torch",)),
}


@dataclass(frozen=True)
class Wish:
    """A toolchain or package at some release, or else a wheel, source folder or URL."""

    name: str  # of the toolchain or package; for a source that does not say, the source itself
    specifier: str = ""  # empty for the latest
    extras: tuple[str, ...] = ()
    source: Path | str | None = None

    @property
    def toolchain(self) -> Toolchain:
        return (
            Toolchain(self.name) if self.source else TOOLCHAINS.get(self.name, Toolchain(self.name))
        )

    @property
    def release(self) -> Version | None:
        """The one release that it names, if it does."""
        match list(SpecifierSet(self.specifier)):
            case [only] if only.operator == "==" and not only.version.endswith("*"):
                return Version(only.version)
        return None

    @property
    def extras_text(self) -> str:
        return f"[{','.join(self.extras)}]" if self.extras else ""

    @property
    def label(self) -> str:
        """Short, and without a folder or the password that a URL may hold."""
        if self.source:
            if isinstance(self.source, Path):
                return self.source.name
            return unquote(re.split(r"[?#]", self.source)[0].rstrip("/").rpartition("/")[2])
        return str(self)

    def __str__(self) -> str:
        """As it would be typed. Runs are passed around, so a URL loses its password."""
        if self.source:
            return without_passwords(str(self.source))
        return f"{self.name}{self.extras_text}{self.specifier or '==latest'}"


Choice = tuple[Wish, ...]  # what one environment has
INSTALLED = Wish("installed")  # stands for the main environment, as it is


def without_passwords(text: str) -> str:
    """A URL may hold one before its host, or a token in its query."""
    return re.sub(r"(https?://)(?:[^/@\s]+@)?([^?\s]*)(?:\?[^#\s]*)?", r"\1\2", text)


def parse(typed: str, folder: Path = Path()) -> Wish:
    """A relative path is taken from `folder`."""
    text = typed.strip()
    if len(text) > _MAX_CHARACTERS or not text.isprintable():
        raise InputError(f"A toolchain is one line of at most {_MAX_CHARACTERS:,} characters.")
    if re.fullmatch(r"(?i)([\w.-]+ *==? *)?installed|null|none", text):
        return INSTALLED
    if re.fullmatch(r"(?i)latest|v?\d[\d.]*(\.?(post|rc|dev)\d+)?", text):
        raise InputError(f"{text} of what? Write the toolchain's name too: xla-gpu=={text}.")
    if re.fullmatch(r"\w[\w.-]*", text) and _is_source_folder(folder / text):
        raise InputError(f"Write ./{text} for the folder, or {text}==latest for the release.")
    if _URL.fullmatch(text):
        return _from_source(text)
    if requirement := _requirement(text):
        name, extras = packages.key(requirement.name), tuple(sorted(requirement.extras))
        if requirement.marker:
            raise InputError(f"The toolchain {text!r} has a marker. Leave out the ; and the rest.")
        return Wish(
            name, "" if requirement.url else str(requirement.specifier), extras, requirement.url
        )
    if "/" in text or text.startswith((".", "~")) or text.lower().endswith(_ARCHIVES):
        try:
            return _from_source((folder / Path(text).expanduser()).resolve(strict=True))
        except (OSError, RuntimeError):
            raise InputError(f"There is no wheel or source folder {text!r}.") from None
    raise InputError(
        f"{text!r} is no toolchain. Write NAME==VERSION or NAME==latest, where NAME is "
        f"{', '.join(TOOLCHAINS)} or a package; or give any pip requirement, or a wheel's path."
    )


def _is_source_folder(path: Path) -> bool:
    return any(os.access(path / name, os.F_OK) for name in ("pyproject.toml", "setup.py"))


def _requirement(text: str) -> Requirement | None:
    if text.lower().endswith(_ARCHIVES) and "://" not in text:
        return None
    # conda's and npm's spellings too: name=1.2 and name@1.2.
    text = re.sub(r"(?i)^([\w.,\[\]-]+) *(?:==?|@| ) *(?=latest$|v?\d[\w.+!*]*$)", r"\1==", text)
    try:
        return Requirement(re.sub(r"(?i)==latest$", "", text))
    except InvalidRequirement:
        return None


def _from_source(source: Path | str) -> Wish:
    name = str(source)
    if (file := Wish(name, source=source).label).endswith(".whl"):
        try:
            name = parse_wheel_filename(file)[0]
        except InvalidWheelFilename:
            raise InputError(
                f"{file} is not named as a wheel must be, such as "
                "jaxlib-0.10.2-cp312-cp312-linux_x86_64.whl. Give it back its first name."
            ) from None
    return Wish(name, source=source)


def choices(wishes: Iterable[Wish]) -> list[Choice]:
    """Wishes with one name are alternatives; those with different names go in one environment."""
    asked = list(dict.fromkeys(wishes))
    by_name: dict[str, list[Wish]] = {}
    for wish in asked:
        if wish != INSTALLED:
            by_name.setdefault(wish.name, []).append(wish)
    combined = itertools.islice(itertools.product(*by_name.values()), 10_000)
    return list(dict.fromkeys([*[()] * (INSTALLED in asked), *combined]))


def over(common: Choice, particular: Choice) -> Choice:
    """Both, with `particular` deciding where they name the same thing."""
    return tuple({wish.name: wish for wish in (*common, *particular)}.values())


def label(choice: Sequence[Wish]) -> str:
    return " + ".join(wish.label for wish in choice)


def misspelling(wish: Wish) -> str:
    return "" if wish.name in TOOLCHAINS else nearest(wish.name, TOOLCHAINS)
