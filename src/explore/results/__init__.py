"""The one type that every layer shares, and how a notebook shows and keeps it."""

from explore.results.collection import Results
from explore.results.recording import record
from explore.results.result import Metric, Result

__all__ = ["Metric", "Result", "Results", "record"]
