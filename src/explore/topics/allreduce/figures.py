"""One kernel up close: its lanes, its source, and the lines of a hazard."""

import difflib
import math
import re
from collections.abc import Mapping

import numpy as np

from explore.errors import InputError
from explore.figures import SERIES, Picture, SideBySide, canvas
from explore.results.verdicts import VERDICT_LOOKS
from explore.topics.allreduce.kernels import Kernel, as_kernels
from explore.topics.allreduce.simulation import simulate
from explore.words import plural

_MOST_LANES = 32
_CONTEXT = 2  # lines around a hazard
# Casts that TVM repeats on every line, and that hide what the line does.
_CASTS = re.compile(r"(?<!if )(?<!\w)\((?:\(volatile [\w ]+\*\)(\w+)|\(int\)(threadIdx\.[xyz]))\)")
_DEFINITION = re.compile(r'(?m)^(?:extern "C" __global__|__kernel|kernel) [^;{]*\{')


def show_lanes(kernel: Kernel) -> Picture:
    """What each lane of a one-warp sum holds before each shuffle, when every input is 1.

    Args:
        kernel: A sum of up to 32 threads whose strategy is `warp`.
    """
    size = math.prod(kernel.shape)
    run = simulate(kernel, np.ones(kernel.shape))
    if not run.trace or size > _MOST_LANES or kernel.op != "sum":
        raise InputError(f"show_lanes draws a sum that shuffles, of up to {_MOST_LANES} threads.")
    steps = run.trace
    # Walk back from the first lane of each row, to find the reads that lead to the output.
    needed = [set(range(0, size, kernel.shape[2]))]
    for step in steps[-2::-1]:
        needed.insert(0, needed[0] | {int(step.sources[lane]) for lane in needed[0]} - {-1})

    live, idle = VERDICT_LOOKS["pass"], VERDICT_LOOKS["skipped"]
    with canvas(0.9 + 0.72 * len(steps)) as figure:
        axes = figure.subplots()
        for row, step in enumerate(steps):
            for lane, value in enumerate(step.offered):
                look = live if lane in needed[row] else idle
                box = {"boxstyle": "round,pad=0.35", "facecolor": look.fill, "edgecolor": "none"}
                text = "?" if np.isnan(value) else f"{value:g}"
                axes.text(lane, row, text, ha="center", va="center", color=look.ink, bbox=box)
                if row + 1 < len(steps) and (source := step.sources[lane]) >= 0:
                    matters = lane in needed[row + 1]
                    arrow = {"arrowstyle": "-|>", "color": SERIES[0] if matters else "#c4c9cf"}
                    ends = (lane, row + 0.8), (source, row + 0.2)
                    axes.annotate("", *ends, arrowprops=arrow, zorder=2 if matters else 1)
        axes.set(xlim=(-0.6, size - 0.4), ylim=(len(steps) - 0.6, -0.4), xlabel="lane")
        axes.set_xticks(range(size))
        axes.set_yticks(range(len(steps)), ["loaded", *(f"step {n}" for n in range(1, len(steps)))])
        axes.set_title("Inputs summed so far in each lane (simulated; ? is undefined)")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    alt = (
        f"{plural(size, 'lane')} over {plural(len(steps) - 1, 'step')}, with an arrow from the "
        "lane that is read to its reader. "
        f"Lane 0 ends with the sum of {run.output.flat[0]:g} inputs."
    )
    return Picture(figure, alt)


def show_source(kernels: Kernel | Mapping[str, Kernel]) -> SideBySide:
    """A kernel's function, or several by title, without TVM's casts. Each sync is marked.

    Args:
        kernels: A kernel, or a dict of titles to kernels.
    """
    if not isinstance(kernels, Mapping):
        kernels = {f"{k.strategy}: {k.target} {k.op} at {k.shape}": k for k in as_kernels(kernels)}
    listings = {}
    for title, kernel in kernels.items():
        found = _DEFINITION.search(kernel.source)
        first = kernel.source.count("\n", 0, found.start()) + 1 if found else 1
        listings[title] = _numbered(kernel, first, kernel.source.rstrip().count("\n") + 1, {})
    return SideBySide(listings, r"shfl|shuffle|__sync|barrier")


def show_hazard(kernel: Kernel, edited: Kernel | None = None, *, lanes: int = 32) -> SideBySide:
    """The lines around a kernel's first hazard, and beside them the same place in an edit.

    Args:
        kernel: The kernel to simulate.
        edited: An edit of it, such as `mend(kernel)`.
        lanes: The threads in a simulated warp.
    """
    if not (hazards := simulate(kernel, lanes=lanes).hazards):
        return SideBySide({"The simulator found no hazard": ""}, "^>")
    blamed = {hazards[0].line, hazards[0].other_line or hazards[0].line}
    first, last = max(1, min(blamed) - _CONTEXT), max(blamed) + _CONTEXT
    listings = {str(hazards[0]): _numbered(kernel, first, last, dict.fromkeys(blamed, ">"))}
    if edited:
        texts = kernel.source.split("\n"), edited.source.split("\n")
        blocks = difflib.SequenceMatcher(None, *texts, autojunk=False).get_matching_blocks()
        moved = {old + i: new + i for old, new, size in blocks for i in range(1, size + 1)}
        added = set(range(1, len(texts[1]) + 1)) - set(moved.values())
        span = moved.get(first, first), moved.get(last, last)
        left = len(simulate(edited, lanes=lanes).hazards)
        title = f"After the edit, simulated again: {plural(left, 'hazard')}"
        listings[title] = _numbered(edited, *span, dict.fromkeys(added, "+"))
    return SideBySide(listings, r"^ *\d+ [>+]")


def _numbered(kernel: Kernel, first: int, last: int, signs: Mapping[int, str]) -> str:
    lines = enumerate(_CASTS.sub(r"\1\2", kernel.source).split("\n")[first - 1 : last], first)
    return "\n".join(f"{n:>3} {signs.get(n, ' ')}{text}" for n, text in lines)
