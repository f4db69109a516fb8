"""Seeding the global random generators, so that every case of a sweep starts from known seeds."""

import contextlib
import random
import sys
import zlib
from collections.abc import Callable, Iterator

import numpy as np

Seeds = dict[str, int]  # by package: random, numpy, torch
SEEDING_CALLS = {"random": "seed", "numpy": "random.seed", "torch": "manual_seed"}


@contextlib.contextmanager
def seeding_cases() -> Iterator[Callable[[str], Seeds]]:
    """Yields the call that seeds the generators for the case with that key.

    The seeds follow from one draw of each generator, so the caller's own seeding decides them.
    Afterwards the generators go on from that draw.
    """
    torch = sys.modules.get("torch")
    drawn = {"random": random.getrandbits(32), "numpy": int(np.random.randint(2**31))}
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if torch:
            drawn["torch"] = int(torch.randint(2**31, (), device="cpu"))
            restore.callback(torch.set_rng_state, torch.get_rng_state())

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
