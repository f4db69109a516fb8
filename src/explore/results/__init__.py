"""The one type that every layer shares, and how a notebook shows and keeps it."""

from explore.results.collection import Results
from explore.results.result import Case, Metric, Result
from explore.results.verdicts import FINDINGS, Evidence, Verdict

__all__ = ["FINDINGS", "Case", "Evidence", "Metric", "Result", "Results", "Verdict"]
