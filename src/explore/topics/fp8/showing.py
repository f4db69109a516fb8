"""The topic's figures."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch

from explore.errors import InputError
from explore.figures import SERIES, Picture, canvas
from explore.results import Result
from explore.topics.fp8.casts import fake_quantize
from explore.topics.fp8.formats import FORMATS, REAL_CASTS, Format
from explore.topics.fp8.outcome import Attention

if TYPE_CHECKING:
    import pandas

_COLOURS = dict(zip(FORMATS, SERIES, strict=False))
_DASHES = ("-", "--", ":", "-.")
_LOWEST_BINADE = -40


def _positive_values(fmt: Format) -> torch.Tensor:
    values = torch.arange(1, 128, dtype=torch.uint8).view(fmt.dtype).float()
    return values[values.isfinite()]


def show_formats() -> Picture:
    """Every positive number of each format, and the worst error of a cast at each magnitude."""
    x = torch.logspace(-19, 18, 37 * 256, base=2).reshape(-1, 256)
    with canvas(4.4) as figure:
        ticks, errors = figure.subplots(2, 1, sharex=True, height_ratios=(1, 2))
        for row, (name, fmt) in enumerate(FORMATS.items()):
            values = _positive_values(fmt)
            ticks.vlines(values, -row - 0.25, -row + 0.25, color=_COLOURS[name], linewidth=0.8)
            for end, side, gap in ((values[0], "right", 0.8), (values[-1], "left", 1.25)):
                ticks.text(
                    gap * end, -row, f"{end:g}" if end > 1 else f"{end:.1e}", ha=side, va="center"
                )
            worst = (fake_quantize(x, name) / x - 1).abs().amax(1)
            errors.step(x[:, 0], 100 * worst, where="post", label=name.upper())
        ticks.set_yticks([0, -1], [name.upper() for name in FORMATS])
        ticks.set_title("Each tick is a number that the format can hold")
        errors.set_xscale("log", base=2)
        errors.set_yscale("log")
        errors.set_yticks([3, 10, 30, 100], ["3", "10", "30", "100"])
        errors.set(xlabel="magnitude", ylabel="worst error of a cast (%)", xlim=(2.0**-21, 2.0**20))
        errors.legend(loc="upper center")
    return Picture(
        figure,
        "; ".join(
            f"{name.upper()} holds {fmt.smallest:.2g} to {fmt.max:g}, with "
            f"{2**fmt.mantissa_bits} numbers in each doubling"
            for name, fmt in FORMATS.items()
        ),
    )


def show_ranges(run: Attention) -> Picture:
    """A histogram of each cast tensor's scaled magnitudes, against both formats' ranges."""
    reports = {n: run.tensors[n] for n in REAL_CASTS if n in run.tensors and run.tensors[n].cast}
    edges = np.arange(_LOWEST_BINADE, 4)
    with canvas(1.3 + 0.5 * len(reports)) as figure:
        axes = figure.subplots()
        for row, report in enumerate(reports.values()):
            top = FORMATS[str(report.format)].max_exponent + 1
            places = np.clip(np.array(list(report.histogram)) - top, edges[0], edges[-2])
            counts, _ = np.histogram(places, edges, weights=list(report.histogram.values()))
            heights = 0.85 * counts / max(counts.max(), 1)
            colour = _COLOURS[str(report.format)]
            axes.stairs(heights - row, edges, baseline=-row, fill=True, color=colour)
            axes.text(edges[-1], 0.2 - row, f"{report.flushed:.2%} flushed")
        for height, (name, fmt) in enumerate(FORMATS.items()):
            top = fmt.max_exponent + 1
            low, high = math.log2(fmt.smallest / 2) - top, math.log2(fmt.max) - top
            y = 1.2 + 0.55 * height
            axes.plot([low, high], [y, y], color=_COLOURS[name], linewidth=4, solid_capstyle="butt")
            axes.text(low, y + 0.12, f"{name.upper()}'s range")
            axes.vlines([low, high], 1 - len(reports), y, _COLOURS[name], ":", linewidth=1)
        labels = [f"{name} in {str(report.format).upper()}" for name, report in reports.items()]
        axes.set_yticks([0.3 - row for row in range(len(reports))], labels)
        axes.set_xticks(range(_LOWEST_BINADE, 1, 5))
        axes.set(xlim=(edges[0], edges[-1] + 8), ylim=(0.8 - len(reports), 2.3))
        axes.set_xlabel("scaled magnitude (doublings from the top of the format)")
    flushed = ", ".join(f"{name} {report.flushed:.2%}" for name, report in reports.items())
    return Picture(figure, f"Histograms of scaled magnitudes. Flushed to zero: {flushed}.")


def show_errors(results: Iterable[Result], *, rows: Iterable[str], columns: str) -> Picture:
    """The `error` metric as a heat map, with the case keys `rows` down and `columns` across."""
    keys = [rows] if isinstance(rows, str) else list(rows)
    cells = {
        (", ".join(str(r.case[key]) for key in keys), str(r.case[columns])): r.metrics[
            "error"
        ].value
        for r in results
        if "error" in r.metrics
    }
    down, across = (list(dict.fromkeys(place[axis] for place in cells)) for axis in (0, 1))
    grid = np.array([[cells.get((row, column), np.nan) for column in across] for row in down])
    finite = [error for error in cells.values() if math.isfinite(error)]
    if not finite:
        raise InputError("No result has a finite metric called error, so there is nothing to draw.")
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
        axes.set(xlabel=columns, ylabel=", ".join(keys))
    span = f"from {low:.3f} to {top:.3f}"
    return Picture(figure, f"Heat map of the error by {', '.join(keys)} and {columns}, {span}.")


def show_curves(panels: Mapping[str, "pandas.DataFrame"], alt: str, *, log: str = "") -> Picture:
    """A panel for each frame, labelled by its key, with a line for each column against the index.

    `log` has the axes that are logarithmic, as in "xy".
    """
    with canvas(1.0 + 1.9 * len(panels)) as figure:
        stack = figure.subplots(len(panels), 1, sharex=True, squeeze=False)[:, 0]
        for axes, (label, frame) in zip(stack, panels.items(), strict=True):
            for column, dashes in zip(frame, itertools.cycle(_DASHES)):
                axes.plot(frame.index, frame[column], dashes, label=str(column), linewidth=2)
            axes.set(ylabel=label, **{f"{axis}scale": "log" for axis in log})
            if "y" not in log and not (frame.to_numpy() < 0).any():
                top = axes.get_ylim()[1]
                axes.set_ylim(-0.04 * top, 1.04 * top)  # a line at zero stays clear of the axis
            if "x" not in log and frame.index.dtype.kind == "i":
                axes.locator_params("x", integer=True)
        stack[-1].set_xlabel(str(frame.index.name))
        handles, labels = stack[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside upper center", ncols=4)
    return Picture(figure, alt)
