"""Where a value comes from: a module, a closure, a decorated function or the environment."""

import ast
import contextlib
import functools
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

from explore.measure.reproducers import syntax

_EXPORTERS = ("torch", "torch.nn.functional", "numpy")  # of names that are defined elsewhere
_ENVIRONMENT_READERS = {"environ", "environb", "getenv", "getenvb", "expandvars"}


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


def environment_assignment(
    name: str, variables: Mapping[str, Any], seen: set[str] | None = None
) -> ast.expr | None:
    """A global's assignment if it reads the environment, itself or through the user's globals."""
    seen = set() if seen is None else seen
    seen.add(name)

    def is_tainted(other: str) -> bool:
        fn = unwrapped(variables.get(other))
        if isinstance(fn, FunctionType) and not is_installed(fn.__module__ or ""):
            return bool(_ENVIRONMENT_READERS & set(fn.__code__.co_names))
        return other not in seen and bool(environment_assignment(other, variables, seen))

    with contextlib.suppress(SyntaxError):  # a cell's `await` is not valid at the top of a file
        for assigned in syntax.possibly_assigned(name, variables):
            if reads_environment(assigned) or any(map(is_tainted, syntax.outer_names(assigned))):
                return assigned
    return None


def reads_environment(node: ast.AST) -> bool:
    words = {getattr(part, "attr", None) or getattr(part, "id", None) for part in ast.walk(node)}
    return bool(words & _ENVIRONMENT_READERS)


@functools.cache
def _is_in_environment(file: str) -> bool:
    is_in_a_site = bool({"site-packages", "dist-packages"} & set(Path(file).parts))
    return is_in_a_site or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
