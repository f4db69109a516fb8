"""Investigate a kernel on the real toolchain: compare, sweep, race and record.

The names below load on first use, so that the command line starts without numpy or torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from explore.host import pick_device
    from explore.measure.comparison import compare
    from explore.measure.sweeps import grid, sweep
    from explore.measure.timing import race
    from explore.report.export import history
    from explore.results import Metric, Result, Results
    from explore.results.recording import record

__all__ = [
    "Metric",
    "Result",
    "Results",
    "compare",
    "grid",
    "history",
    "pick_device",
    "race",
    "record",
    "sweep",
]

_HOMES = {
    "host": ("pick_device",),
    "measure.comparison": ("compare",),
    "measure.sweeps": ("grid", "sweep"),
    "measure.timing": ("race",),
    "report.export": ("history",),
    "results": ("Metric", "Result", "Results"),
    "results.recording": ("record",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"explore.{module}"), name)
    raise AttributeError(f"module 'explore' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
