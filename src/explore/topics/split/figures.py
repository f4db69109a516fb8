"""The topic's figures, and its verdicts in words."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from explore.figures import Picture, SideBySide, canvas
from explore.results import Result
from explore.results.display import worst_first
from explore.results.verdicts import VERDICT_LOOKS
from explore.words import listed

_TOKENS_SHOWN = 6
_PARTS = {"q": "#bfdcf2", "k": "#f7dfa6", "v": "#b5e3d3"}
_VERBS = {
    "pass": "is right",
    "error": "raises",
    "crash": "crashes",
    "timeout": "times out",
    "measured": "cannot be compared",
}


def in_words(results: Iterable[Result]) -> str:
    """The verdicts of one function's modes: "is wrong in lazy and eager, and is right in trace".

    Args:
        results: The cases of one function, with one setting of functionalization.
    """
    ordered = worst_first(results)
    clauses = []
    for verdict, group in itertools.groupby(ordered, lambda result: result.verdict):
        modes = list(dict.fromkeys(str(result.case["mode"]) for result in group))
        everywhere = len(modes) > 2 and all(result.verdict == verdict for result in ordered)
        where = f"all {len(modes)} modes" if everywhere else listed(modes)
        clauses.append(f"{_VERBS.get(verdict, f'is {verdict}')} in {where}")
    return ", and ".join(clauses) or "was not run"


def show_hlo(graphs: Mapping[str, str]) -> SideBySide:
    """HLO modules side by side, without layouts and operand types, and with the slices marked.

    Args:
        graphs: The title of each column, and its HLO as `observe` gives it.
    """
    return SideBySide(
        {title: _instructions(hlo) for title, hlo in graphs.items()}, r" slice\(|^ +\["
    )


def _instructions(hlo: str) -> str:
    lines = [line.strip() for line in hlo.splitlines() if line.startswith("  ")]
    text = re.sub(r"(?<=\])\{[\d,]*(?::[^}]*)?\}", "", "\n".join(lines))
    text = re.sub(r"\w+\[[\d,]*\] (?=%)|\(\w+\[.*\) (?=tuple\()", "", text)
    return re.sub(r", slice=\{(.*)\}", r"\n    \1", text).replace("%", "")


def show_origins(panels: Mapping[str, Sequence[torch.Tensor]], sizes: Sequence[int]) -> Picture:
    """Where each value of q, k and v came from, for the first few tokens.

    Args:
        panels: The title of each panel, and the three pieces `[batch, seq, size]` of a fused tensor
            that was filled with its own memory offsets, so that each value names its origin.
        sizes: The widths of q, k and v.
    """
    width, edges = sum(sizes), np.cumsum([0, *sizes])
    origins = {
        title: torch.cat([piece.flatten(0, -2) for piece in pieces], dim=-1).long().numpy()
        for title, pieces in panels.items()
    }
    rows = min(_TOKENS_SHOWN, *(len(origin) for origin in origins.values()))
    titles = []
    with canvas(1.45 + 0.33 * rows) as figure:
        grid = figure.subplots(
            1, len(origins), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.08}
        )[0]
        for axes, (title, origin) in zip(grid, origins.items(), strict=True):
            astray = origin != np.arange(origin.size).reshape(origin.shape)
            titles.append(f"{title}: {astray.sum():,} of {astray.size:,} misplaced")
            for token in range(rows):
                _draw_token(axes, token, origin[token], astray[token], edges)
            for edge in edges[1:-1]:
                axes.axvline(edge, color="white", linewidth=3)
            axes.set(xlim=(0, width), ylim=(rows - 0.5, -0.5), yticks=range(rows))
            axes.set_xticks((edges[:-1] + edges[1:]) / 2, [f"returned {part}" for part in _PARTS])
            axes.set_title(titles[-1].replace(": ", "\n"))
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
        grid[0].set_ylabel("token")
        figure.supxlabel(
            "Each label is where the values came from: k2 is the k of token 2. "
            "Outlined values are in the wrong place.",
            fontsize=9,
        )
    return Picture(figure, f"The origin of each value of q, k and v. {'. '.join(titles)}.")


def _draw_token(axes: Any, token: int, origin: Any, astray: Any, edges: Any) -> None:
    from matplotlib.patches import Rectangle

    width = edges[-1]
    source_part = np.searchsorted(edges, origin % width, side="right") - 1
    own_part = np.searchsorted(edges, np.arange(width), side="right")
    start = 0
    labels = zip(source_part, origin // width, astray, own_part, strict=True)
    for (part, source_token, is_astray, _), run in itertools.groupby(labels):
        length, name = len(list(run)), list(_PARTS)[part]
        inset = min(0.012 * width, length / 4)
        box = Rectangle(
            (start + inset, token - 0.4),
            length - 2 * inset,
            0.8,
            facecolor=_PARTS[name],
            edgecolor=VERDICT_LOOKS["wrong"].fill if is_astray else "none",
            linewidth=1.3,
        )
        axes.add_patch(box)
        if length >= width / 14:
            axes.text(start + length / 2, token, f"{name}{source_token}", ha="center", va="center")
        start += length
