"""Comparing, sweeping and timing. Nothing here knows a topic."""

from explore.measure.comparison import Comparison, compare
from explore.measure.sweeps import grid, sweep
from explore.measure.timing import race

__all__ = ["Comparison", "compare", "grid", "race", "sweep"]
