"""Seeding the global generators of Python, NumPy and torch, without importing torch."""

import contextlib
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

_SEEDING_CALLS = {"numpy.random": "seed", "torch": "manual_seed"}
Seeds = dict[str, int]  # by package: random, numpy, torch


@contextlib.contextmanager
def seeding_cases() -> Iterator[Callable[[str], Seeds]]:
    """Yields the call that seeds the generators for the case with that key.

    The seeds follow from one draw of each generator, so the caller's own seeding decides them.
    Afterwards the generators go on from that draw.
    """
    import numpy as np

    torch = sys.modules.get("torch")
    drawn = {"random": random.getrandbits(32), "numpy": int(np.random.randint(2**31))}
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if torch:
            drawn["torch"] = int(torch.randint(2**31, (), device="cpu"))
            restore.callback(torch.set_rng_state, torch.get_rng_state())
        if torch and torch.cuda.is_initialized():
            restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())

        def seed(key: str) -> Seeds:
            seeds = {package: zlib.crc32(key.encode(), base) for package, base in drawn.items()}
            random.seed(seeds["random"])
            np.random.seed(seeds["numpy"])
            if torch and torch.cuda.is_initialized():
                torch.manual_seed(seeds["torch"])
            elif torch:  # a hundred times quicker, since it queues nothing for CUDA's start
                torch.default_generator.manual_seed(seeds["torch"])
            return seeds

        yield seed


def seed_libraries(seed: int) -> None:
    """NumPy and torch: now if they are loaded, and otherwise when they are."""
    for name, call in _SEEDING_CALLS.items():
        if name in sys.modules:
            getattr(sys.modules[name], call)(seed)

    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _SEEDING_CALLS else None
        if spec is None or spec.origin is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_seed(module: ModuleType) -> None:
            execute(module)
            getattr(module, _SEEDING_CALLS[name])(seed)

        loader.exec_module = execute_and_seed
        return spec

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))
