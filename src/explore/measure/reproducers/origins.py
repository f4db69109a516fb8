"""Where a function or a class comes from: its module, its closure, and what it wraps."""

import contextlib
import functools
import sys
import sysconfig
from pathlib import Path
from types import FunctionType
from typing import Any

_EXPORTERS = ("torch", "torch.nn.functional", "numpy")  # of names that are defined elsewhere


def unwrapped(value: Any) -> Any:
    """The function under its decorators, whether they are functools', numba's or Triton's."""
    for _ in range(16):
        held = getattr(value, "__dict__", {})
        names = ("__wrapped__", "py_func", *(["fn"] if "triton" in type(value).__module__ else []))
        if not (found := [held[name] for name in names if name in held]):
            break
        value = found[0]
    return value


def closure_of(fn: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    found.pop("__class__", None)
    return found


def home_of(value: Any) -> str | None:
    """The module to import a function or a class from: the most public that has it."""
    name, module = getattr(value, "__name__", ""), getattr(value, "__module__", None) or ""
    parts = module.split(".")
    outward = [".".join(parts[: end + 1]) for end in range(len(parts))]
    for candidate in sorted([*outward, *_EXPORTERS], key=lambda found: "._" in found):
        if candidate != "__main__" and getattr(sys.modules.get(candidate), name, None) is value:
            return candidate
    return None


def is_installed(module: str) -> bool:
    """Whether a script can import this module anywhere. If not, it is the user's own code."""
    package = module.partition(".")[0]
    if package == "explore" or package in sys.stdlib_module_names:
        return package != "__main__"
    loaded = sys.modules.get(package)
    file = getattr(loaded, "__file__", None) or next(iter(getattr(loaded, "__path__", [])), "")
    return _is_in_environment(file)


@functools.cache
def _is_in_environment(file: str) -> bool:
    is_in_a_site = bool({"site-packages", "dist-packages"} & set(Path(file).parts))
    return is_in_a_site or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
