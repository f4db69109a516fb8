"""The one type that every layer shares, and how a notebook shows and keeps it."""

from explore.results.collection import Results
from explore.results.model import Metric, Result
from explore.results.recording import record

__all__ = ["Metric", "Result", "Results", "record"]
