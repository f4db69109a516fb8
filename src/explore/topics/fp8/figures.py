"""The figures of an attention call and of a ranking."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from explore.errors import InputError
from explore.figures import SERIES, Picture, canvas
from explore.results import Result
from explore.topics.fp8.formats import FORMATS, REAL_CASTS, SEPARATE
from explore.topics.fp8.tensors import TensorReport

_COLOURS = dict(zip(FORMATS, SERIES, strict=False))
_LOWEST_BINADE = -40


def ranges(tensors: Mapping[str, TensorReport]) -> Picture:
    names = [name for name in SEPARATE + REAL_CASTS if name in tensors]
    reports = {name: tensors[name] for name in names if tensors[name].cast}
    if not reports:
        raise InputError("This recipe casts nothing, so there is nothing to draw.")
    shown = dict.fromkeys(["e4m3", "e5m2", *(str(report.format) for report in reports.values())])
    edges = np.arange(_LOWEST_BINADE, 4)
    with canvas(1.3 + 0.5 * (len(reports) + len(shown) - 2)) as figure:
        axes = figure.subplots()
        for row, report in enumerate(reports.values()):
            top = FORMATS[str(report.format)].max_exponent + 1
            places = np.clip(np.array(list(report.histogram)) - top, edges[0], edges[-2])
            counts, _ = np.histogram(places, edges, weights=list(report.histogram.values()))
            heights = 0.85 * counts / max(counts.max(), 1)
            colour = _COLOURS[str(report.format)]
            axes.stairs(heights - row, edges, baseline=-row, fill=True, color=colour)
            axes.text(edges[-1], 0.2 - row, f"{report.flushed:.2%} flushed")
        for height, name in enumerate(shown):
            fmt = FORMATS[name]
            top = fmt.max_exponent + 1
            low, high = math.log2(fmt.smallest / 2) - top, math.log2(fmt.max) - top
            y = 1.2 + 0.55 * height
            axes.plot([low, high], [y, y], color=_COLOURS[name], linewidth=4, solid_capstyle="butt")
            axes.text(low, y + 0.12, f"{name.upper()}'s range")
            axes.vlines([low, high], 1 - len(reports), y, _COLOURS[name], ":", linewidth=1)
        labels = [f"{name} in {str(report.format).upper()}" for name, report in reports.items()]
        axes.set_yticks([0.3 - row for row in range(len(reports))], labels)
        axes.set_xticks(range(_LOWEST_BINADE, 1, 5))
        axes.set(xlim=(edges[0], edges[-1] + 8), ylim=(0.8 - len(reports), 1.2 + 0.55 * len(shown)))
        axes.set_xlabel("scaled magnitude (doublings from the top of the format)")
    flushed = ", ".join(f"{name} {report.flushed:.2%}" for name, report in reports.items())
    return Picture(figure, f"Histograms of scaled magnitudes. Flushed to zero: {flushed}.")


def errors(ranked: Iterable[Result]) -> Picture:
    cells = {
        (str(r.case["scaling"]), str(r.case["recipe"])): r.metrics["error"].value for r in ranked
    }
    down, across = (list(dict.fromkeys(place[axis] for place in cells)) for axis in (0, 1))
    grid = np.array([[cells.get((row, column), np.nan) for column in across] for row in down])
    finite = [error for error in cells.values() if math.isfinite(error)]
    low, top = min(finite), max(finite)
    with canvas(1.0 + 0.3 * len(down)) as figure:
        axes = figure.subplots()
        image = axes.imshow(grid, cmap="Blues", aspect="auto", vmin=low, vmax=top)
        figure.colorbar(image, label="mean relative L2 error")
        for (i, j), error in np.ndenumerate(grid):
            ink = "white" if error > low + 0.6 * (top - low) else SERIES[-1]
            axes.text(j, i, f"{error:.3f}", ha="center", va="center", color=ink)
        axes.set_xticks(range(len(across)), across, parse_math=False)
        axes.set_yticks(range(len(down)), down, parse_math=False)
        axes.set(xlabel="recipe", ylabel="scaling")
    span = f"from {low:.3f} to {top:.3f}"
    return Picture(figure, f"Heat map of the error by scaling and recipe, {span}.")
