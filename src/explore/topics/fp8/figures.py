"""The figures of an attention call, of a ranking, and of a whole model."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from explore.errors import InputError
from explore.figures import SERIES, Picture, canvas
from explore.results import Result
from explore.topics.fp8.casts import TensorReport
from explore.topics.fp8.formats import FORMATS, REAL_CASTS, SEPARATE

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


def recipes(ranked: Iterable[Result]) -> Picture:
    by_part: dict[str, list[Result]] = {}
    for result in sorted(ranked, key=lambda result: str(result.case["part"]).lower(), reverse=True):
        by_part.setdefault(str(result.case["part"]), []).append(result)
    rows = [result for results in by_part.values() for result in results]
    with canvas(1.4 + 0.3 * len(rows)) as figure:
        panels = figure.subplots(1, 2, sharey=True)
        for axes, name in zip(panels, ("kl", "loss"), strict=True):
            for colour, (part, results) in zip(SERIES, by_part.items(), strict=False):
                metrics = [result.metrics[name] for result in results]
                places = [rows.index(result) for result in results]
                axes.hlines(places, *np.array([m.interval for m in metrics]).T, color=colour)
                axes.plot([m.value for m in metrics], places, "o", color=colour, label=part)
            axes.axvline(0, color="grey", linewidth=0.8)
            axes.locator_params(axis="x", nbins=6)
        labels = [str(result.case["recipe"]) for result in rows]
        panels[0].set_yticks(range(len(rows)), labels, parse_math=False)
        panels[0].set(xlabel="KL divergence (nats a token)", ylim=(len(rows) - 0.5, -0.5))
        panels[1].set_xlabel("change in loss (nats a token)")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    values = ", ".join(f"{r.case['recipe']} {r.metrics['kl'].value:.2g}" for r in rows)
    return Picture(figure, f"KL divergence by recipe, with 95% intervals: {values}.")


def layers(estimated: Iterable[Result]) -> Picture:
    shares = {str(r.case["layer"]): 100 * r.metrics["share"].value for r in estimated}
    cells: dict[tuple[str, int], float] = defaultdict(float)
    for layer, share in shares.items():
        # model.layers.11.mlp.down_proj is the mlp.down_proj at depth 11.
        numbered = re.fullmatch(r"(.*?)\.(\d+)(?:\.(.*))?", layer)
        place = (numbered[3] or numbered[1], int(numbered[2])) if numbered else (layer, 0)
        cells[place] += share
    kinds, depths = sorted({kind for kind, _ in cells}), 1 + max(depth for _, depth in cells)
    grid = [[cells.get((kind, depth), np.nan) for depth in range(depths)] for kind in kinds]
    with canvas(1.2 + 0.28 * len(kinds)) as figure:
        axes = figure.subplots()
        image = axes.imshow(grid, cmap="Blues", aspect="auto", vmin=0)
        figure.colorbar(image, label="share of the KL (%)")
        axes.set_yticks(range(len(kinds)), kinds, parse_math=False)
        axes.locator_params(axis="x", integer=True)
        axes.set_xlabel("depth in the model (block)")
    worst = ", ".join(f"{layer} {share:.1f}%" for layer, share in list(shares.items())[:3])
    return Picture(figure, f"Heat map of sensitivity by layer. The largest shares: {worst}.")
