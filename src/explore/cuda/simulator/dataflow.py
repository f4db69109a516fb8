"""Which inputs an output was computed from, by walking a recorded run backwards.

The answer errs on the side of too many: a thread's values count as coming from every branch that
it took before, so an input that is left out truly has no way to the output.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.memory import Buffer

# A register with a thread for each value, or a buffer with a row of byte offsets for each.
Location = tuple[Any, Array]


class Flow(NamedTuple):
    threads: Array
    targets: list[Location]  # none for a branch
    sources: list[Location]


def reaching(
    flows: list[Flow], threads: int, wanted: dict[Buffer, Array]
) -> defaultdict[Any, Array]:
    """For each buffer, which of its first bytes went into the `wanted` final bytes."""
    live: defaultdict[Any, Array] = defaultdict(lambda: np.zeros(0, bool))
    live.update({buffer: marks.copy() for buffer, marks in wanted.items()})
    involved = np.zeros(threads, bool)

    def marks(holder: Any) -> Array:
        if not live[holder].size:
            live[holder] = np.zeros(
                len(holder.data) if isinstance(holder, Buffer) else threads, bool
            )
        return live[holder]

    for flow in reversed(flows):
        matters = np.zeros(len(flow.threads), bool) if flow.targets else involved[flow.threads]
        for holder, index in flow.targets:
            if live[holder].size:
                matters |= live[holder][index].reshape(len(matters), -1).any(axis=1)
                live[holder][index] = False
        if matters.any():
            involved[flow.threads[matters]] = True
            for holder, index in flow.sources:
                marks(holder)[index[matters]] = True
    return live
