"""Seeding the global generators of NumPy and torch, without importing either."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_SEEDING_CALLS = {"numpy.random": "seed", "torch": "manual_seed"}


def seed_libraries(seed: int) -> None:
    """Now, for those that are loaded; for the others, when they are."""
    for name, call in _SEEDING_CALLS.items():
        if name in sys.modules:
            getattr(sys.modules[name], call)(seed)
    sys.meta_path.insert(0, _SeedOnImport(seed))


class _SeedOnImport(importlib.abc.MetaPathFinder):
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _SEEDING_CALLS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_seed(module: ModuleType) -> None:
            execute(module)
            getattr(module, _SEEDING_CALLS[name])(self._seed)

        loader.exec_module = execute_and_seed
        return spec
