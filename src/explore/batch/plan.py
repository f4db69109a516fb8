"""From what was asked for to a plan, with everything checked before any kernel starts."""

import contextlib
import re
import shlex
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from explore import host
from explore.batch import notebooks, values
from explore.batch.notebooks import Notebook
from explore.batch.parameters import COMPUTED
from explore.batch.store import Known, Series
from explore.errors import InputError, nearest

DEFAULT_TIMEOUT = 1800.0
_LONGEST = 10 * 365 * 86400
_UNITS = {
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
    **dict.fromkeys(["w", "week", "weeks"], 7 * 86400),
}
_SHIPPED_SERIES = "shipped notebooks"


@dataclass(frozen=True)
class Request:
    """One notebook at one setting, as it was asked for."""

    name: str  # unique in the run, and safe as a file name
    notebook: Notebook
    texts: dict[str, str]  # parameter values as they were typed
    device: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    axes: dict[str, str] = field(default_factory=dict)  # its point in a matrix
    aliases: frozenset[str] = frozenset()  # what else the plan calls it


@dataclass(frozen=True)
class Entry:
    """A request that has been checked, and can be executed."""

    name: str
    variant: str
    notebook: Notebook
    injected: dict[str, Any]  # what replaces the notebook's defaults
    device: str | None  # None where the notebook's own code chooses
    timeout: float
    command: str
    skip: str | None  # why it cannot run here

    @property
    def parameters(self) -> dict[str, Any]:
        """Every parameter's value as JSON; a computed default is given as its source."""
        defaults = {
            name: parameter.default_text if parameter.default is COMPUTED else parameter.default
            for name, parameter in self.notebook.parameters.items()
        }
        return {name: values.to_json(v) for name, v in (defaults | self.injected).items()}

    @property
    def seed(self) -> int:
        seed = self.parameters.get("seed")
        return seed if type(seed) is int else 0


@dataclass(frozen=True)
class Plan:
    entries: list[Entry]
    series: Series
    known: list[Known]


@dataclass(frozen=True)
class Options:
    """What the command line says of every notebook."""

    settings: Sequence[str] = ()  # NAME=VALUE; each goes to the notebooks with that parameter
    device: str | None = None
    timeout: str | None = None

    def check(self, chosen: Sequence[Notebook]) -> None:
        texts = _split_settings(self.settings)
        known = {name for notebook in chosen for name in notebook.parameters}
        for name in texts:
            if name not in known:
                listed = ", ".join(sorted(known)) or "none, as no cell is tagged 'parameters'"
                hint = nearest(name, known)
                raise InputError(f"Unknown parameter {name!r}.{hint} Known: {listed}.")
        if self.timeout is not None:
            parse_duration(self.timeout, "--timeout")
        if self.device is not None:
            host.pick_device(self.device)
            if texts.get("device", self.device).strip().lower() != self.device.strip().lower():
                raise InputError(
                    f"--device {self.device} and -p device={texts['device']} disagree."
                )

    def override(self, request: Request) -> Request:
        given = _split_settings(self.settings)
        given = {name: text for name, text in given.items() if name in request.notebook.parameters}
        if fixed := request.axes.keys() & {*given, *(["device"] if self.device else [])}:
            raise InputError(
                f"{min(fixed)} is an axis of the matrix, so the command line cannot set it. "
                f"To run one setting, name its entry, such as {request.name}."
            )
        kept = {k: v for k, v in request.texts.items() if k != "device" or not self.device}
        device = None if "device" in given else request.device
        return replace(
            request,
            texts=kept | given,
            device=self.device.strip().lower() if self.device else device,
            timeout=parse_duration(self.timeout) if self.timeout else request.timeout,
        )


def make_plan(references: Sequence[str], options: Options) -> Plan:
    """The plan of a command line that names notebooks, or none for all the shipped ones."""
    loaded = map(notebooks.load, references or notebooks.shipped())
    chosen = list({notebook.path.resolve(): notebook for notebook in loaded}.values())
    options.check(chosen)
    taken: set[str] = set()
    requests = [Request(_unique_name(notebook.name, taken), notebook, {}) for notebook in chosen]
    entries = [resolve(options.override(request)) for request in requests]
    one_off = bool(references or options.settings)
    return Plan(entries, Series(None if one_off else _SHIPPED_SERIES, one_off=one_off), [])


def parse_duration(text: str, what: str = "A duration") -> float:
    """Seconds, from a text such as 90, 10m or 7d."""
    found = re.fullmatch(r"([\d_.]+(?:e\+?\d+)?) *([a-z]*)", text.strip().lower())
    with contextlib.suppress(ValueError, KeyError):
        if found and 0 < (seconds := float(found[1]) * _UNITS[found[2]]) <= _LONGEST:
            return seconds
    raise InputError(
        f"{what} is above zero and written like 90 (seconds), 10m, 2h or 7d, not {text!r}."
    )


def _split_settings(settings: Sequence[str]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        name = name.strip()
        if not equals or not name:
            raise InputError(f"-p takes NAME=VALUE, as in -p batch=4, not {setting!r}.")
        if texts.setdefault(name, text) != text:
            raise InputError(f"Parameter {name!r} is given twice, with different values.")
    return texts


def resolve(request: Request) -> Entry:
    notebook, texts, flag = request.notebook, request.texts, request.device
    try:
        injected = {n: values.parse(notebook.parameters[n], text) for n, text in texts.items()}
        device, unsuited = _device(notebook, flag, injected.get("device"))
        if device and "device" in notebook.parameters and (flag or notebook.needs.devices):
            injected["device"] = values.parse(notebook.parameters["device"], device)
    except InputError as error:
        raise InputError(f"{notebook.name}: {error}") from None

    words = ["explore", "run", notebook.name if notebook.shipped else _typed_path(notebook.path)]
    for name, text in texts.items():
        words += ["-p", f"{name}={text}"]
    if "device" not in texts and (named := device or flag):
        words += ["--device", named]
    skip = notebook.missing or unsuited
    command = shlex.join(words)
    variant = ", ".join(f"{name}={label}" for name, label in request.axes.items())
    return Entry(request.name, variant, notebook, injected, device, request.timeout, command, skip)


def _device(notebook: Notebook, flag: str | None, given: Any) -> tuple[str | None, str | None]:
    """The kind of device for this notebook, or why it cannot use the one that was named."""
    parameter = notebook.parameters.get("device")
    named = flag or given or (parameter and parameter.default)
    suited = notebook.needs.devices
    if not suited:
        if flag:
            return host.pick_device(flag), None
        # The user's own parameter may hold anything, such as "xla" or "cuda:1".
        kind = str(named).strip().lower().partition(":")[0]
        return (host.pick_device(kind) if kind in host.DEVICES else None), None
    named = named.strip().lower() if isinstance(named, str) else "auto"
    if named != "auto":
        host.pick_device(named)
    try:
        return host.pick_device(named, among=suited), None
    except InputError as error:
        return None, f"{error} Name one that it runs on with --device."


def _typed_path(path: Path) -> str:
    if not path.is_relative_to(Path.cwd()):
        return str(path)
    relative = str(path.relative_to(Path.cwd()))
    return f"./{relative}" if relative.startswith(("-", "~")) else relative


def file_name(stem: str) -> str:
    name = re.sub(r"[^\w.+-]+", "_", unicodedata.normalize("NFC", stem)).strip("._") or "notebook"
    if len(name.encode()) > 120:
        name = f"{name.encode()[:110].decode(errors='ignore')}-{zlib.crc32(name.encode()):08x}"
    return f"{name}_" if name.casefold() == "index" else name  # the run's summary has that name


def _unique_name(stem: str, taken: set[str]) -> str:
    name, copy = file_name(stem), 1
    while name.casefold() in taken:
        copy += 1
        name = f"{file_name(stem)}-{copy}"
    taken.add(name.casefold())
    return name
