"""For a wrong reduction, the inputs that never reach the output."""

from typing import Any

import numpy as np

from explore.cuda import launcher
from explore.cuda.arguments import View
from explore.cuda.launcher import Call
from explore.cuda.simulator import dataflow
from explore.cuda.simulator.floats import Array
from explore.measure.comparison import compare
from explore.words import some


def explain(
    call: Call,
    outputs: dict[int, Any],
    rtol: float | None,
    atol: float | None,
    thread_steps: int,
    max_steps: int,
) -> str:
    """Simulate again with a record of the data flow, and follow it back from a wrong value."""
    if thread_steps > dataflow.MAX_THREAD_STEPS:
        return "the launch is too large to trace which inputs reach the output"
    bound = call.bind()
    state, buffers = launcher.simulate(call, bound, max_steps, flows=[])
    views, threads = bound.views, call.grid.block_count * call.grid.block_size
    wrong = (
        (views[number], mismatch.index)
        for number, right in outputs.items()
        for mismatch in compare(views[number].result(), right, rtol=rtol, atol=atol).first
    )
    output, index = next(wrong, (None, ()))
    if output is None or state.flows is None:
        return ""

    def inputs_of(selection: Any) -> dict[View, Array]:
        marks = np.zeros(len(buffers[output.allocation].data), bool)
        output.bytes_within(marks)[selection] = True
        wanted = {buffers[output.allocation]: marks}
        live = dataflow.trace_back(state.flows or [], threads, wanted).inputs
        return {
            view: view.bytes_within(live[buffers[view.allocation]]).any(axis=-1)
            for view in views
            if buffers[view.allocation] in live
        }

    element, of_one = f"{output.name}{list(index)}", inputs_of(index)
    if output in of_one and of_one[output][index] and sum(u.sum() for u in of_one.values()) == 1:
        return f"no other input reaches {element}"
    reduced = {view: used for view, used in of_one.items() if used.sum() > 1}
    of_all = inputs_of(...) if reduced else {}
    clues = []
    for view, used in reduced.items():
        if view is not output and not of_all[view].all():
            clues.append(f"{_ranges(view.name, ~of_all[view])} never reach {output.name}")
        elif (left_out := _rest_of_line(used)).any():
            clues.append(f"{_ranges(view.name, left_out)} never reach {element}")
    return "; ".join(clues)


def _rest_of_line(used: Array) -> Array:
    """What the used elements leave out of the row or column that they lie in, if there is one.

    Elements from several rows may as well be too many as too few. So may a small part of a flat
    array, which can hold many rows.
    """
    line = tuple(slice(None) if np.ptp(along) else along[0] for along in np.nonzero(used))
    rest = np.zeros_like(used)
    if used[line].ndim == 1 and (used[line].size < used.size or 2 * used.sum() > used.size):
        rest[line] = ~used[line]
    return rest


def _ranges(name: str, chosen: Array) -> str:
    """Such as "x[0, 256:320], x[1, 256:320] and 6 more"."""
    rows = chosen.reshape(-1, chosen.shape[-1])
    if same := len(rows) > 1 and bool((rows == rows[0]).all()):
        rows = rows[:1]
    row_of, edges = np.nonzero(np.diff(rows, axis=1, prepend=False, append=False))
    runs = []
    for row, start, stop in zip(row_of[::2], edges[::2], edges[1::2], strict=True):
        outer = [":"] * (chosen.ndim - 1) if same else np.unravel_index(row, chosen.shape[:-1])
        last = start if stop == start + 1 else f"{start}:{stop}"
        runs.append(f"{name}[{', '.join(map(str, (*outer, last)))}]")
    return some(runs, 3)
