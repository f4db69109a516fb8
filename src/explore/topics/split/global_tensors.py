"""Tensors that the user's imported code keeps in its globals, or on its classes.

Pickling sends such code by name, and so never meets them.
"""

import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from explore.topics.split import named_tensors

Variable = tuple[Any, str, Any]  # a module or a class, the name in it, and the value


def variables(met: Iterable[Any]) -> list[Variable]:
    """Those that the functions and classes `met` can come to read, and that hold tensors.

    Empty ones count too: a cache that one run fills has to be empty again for the next.
    """
    holding: dict[tuple[int, str], Variable] = {}
    waiting, seen = list(met), {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        for owner, name, held in _read_by(value):
            waiting += [held, type(held)]
            is_empty = held is None or (type(held) in (dict, list) and not held)
            if _is_imported(owner) and (is_empty or named_tensors.tensors_in([(name, held)])):
                holding[id(owner), name] = owner, name, held
    return list(holding.values())


def _read_by(value: Any) -> Iterator[Variable]:
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        yield None, "", value.__func__
    elif isinstance(value, property):
        yield None, "", value.fget
    elif isinstance(value, type):
        for kind in value.__mro__:
            members = vars(kind).items() if _is_users(kind.__module__) else ()
            for name, held in members:
                yield (None if name.startswith("__") else kind), name, held
    elif isinstance(value, types.FunctionType):
        yield None, "", vars(value).get("__wrapped__")
        if not _is_users(home := value.__globals__.get("__name__", "")):
            return
        module = sys.modules.get(home)
        own = module if getattr(module, "__dict__", None) is value.__globals__ else None
        names, scopes = set(_names(value.__code__)), [(own, value.__globals__)]
        for owner, scope in scopes:  # `tables.MASK` puts both names in the code
            for name in sorted(names & scope.keys()):
                if not isinstance(held := scope[name], types.ModuleType):
                    yield owner, name, held
                elif _is_users(held.__name__) and all(held is not other for other, _ in scopes):
                    scopes.append((held, vars(held)))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_users(module: str) -> bool:
    package = str(module).partition(".")[0]
    if package != "__main__" and (package in sys.stdlib_module_names or package == "explore"):
        return False
    file = Path(getattr(sys.modules.get(package), "__file__", None) or "")
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return not installed and not file.is_relative_to(sysconfig.get_path("stdlib"))


def _is_imported(owner: Any) -> bool:
    """What a cell or a script defines is pickled whole, with what it reads."""
    if isinstance(owner, type):
        module = sys.modules.get(owner.__module__)
        return getattr(module, owner.__qualname__, None) is owner and _is_imported(module)
    return owner is not None and owner.__name__ != "__main__"
