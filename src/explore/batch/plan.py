"""From a command line to a list of entries, with everything checked before any kernel starts."""

import re
import shlex
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explore import host
from explore.batch import notebooks, values
from explore.batch.notebooks import Notebook
from explore.batch.parameters import COMPUTED
from explore.errors import InputError, nearest

MAX_TIMEOUT = 1_000_000


@dataclass(frozen=True)
class Entry:
    """One notebook at one setting."""

    name: str  # unique in the run, and safe as a file name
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


def make_plan(
    references: Sequence[str], settings: Sequence[str], device: str | None, timeout: float
) -> list[Entry]:
    """`settings` are NAME=VALUE texts. Each goes to every notebook that has that parameter."""
    if not 0 < timeout <= MAX_TIMEOUT:
        raise InputError(f"--timeout must be above 0 and at most {MAX_TIMEOUT:,} seconds.")
    loaded = map(notebooks.load, references or notebooks.shipped())
    chosen = list({notebook.path.resolve(): notebook for notebook in loaded}.values())
    texts = _split_settings(settings)
    known = {name for notebook in chosen for name in notebook.parameters}
    for name in texts:
        if name not in known:
            listed = ", ".join(sorted(known)) or "none, as no cell is tagged 'parameters'"
            raise InputError(f"Unknown parameter {name!r}.{nearest(name, known)} Known: {listed}.")
    if device is not None:
        host.pick_device(device)
        device = device.strip().lower()
        if texts.get("device", device).strip().lower() != device:
            raise InputError(f"--device {device} and -p device={texts['device']} disagree.")
    taken = {"index"}
    return [_entry(notebook, texts, device, timeout, taken) for notebook in chosen]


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


def _entry(
    notebook: Notebook, texts: dict[str, str], flag: str | None, timeout: float, taken: set[str]
) -> Entry:
    texts = {name: text for name, text in texts.items() if name in notebook.parameters}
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
    name = _unique_name(notebook.name, taken)
    skip = notebook.missing or unsuited
    return Entry(name, notebook, injected, device, timeout, shlex.join(words), skip)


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


def _unique_name(stem: str, taken: set[str]) -> str:
    base = re.sub(r"[^\w.-]+", "_", unicodedata.normalize("NFC", stem)).strip("._")
    base = base.encode()[:120].decode(errors="ignore") or "notebook"
    name, copy = base, 1
    while name.casefold() in taken:
        copy += 1
        name = f"{base}-{copy}"
    taken.add(name.casefold())
    return name
