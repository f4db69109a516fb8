"""Investigate a kernel on the real toolchain: compare, sweep, race and record.

The names below load on first use, so that the command line starts without numpy or torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from explore.host import pick_device
    from explore.measure import compare, grid, race, sweep
    from explore.report.frames import history
    from explore.results import Metric, Result, Results, record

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
    "measure": ("compare", "grid", "race", "sweep"),
    "report.frames": ("history",),
    "results": ("Metric", "Result", "Results", "record"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"explore.{module}"), name)
    raise AttributeError(f"module 'explore' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
