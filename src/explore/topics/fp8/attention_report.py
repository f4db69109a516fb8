"""What one simulated attention call returns, and how it shows itself."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import torch

from explore.figures import Picture
from explore.results import Evidence, Metric, Result
from explore.results.tables import Table
from explore.topics.fp8.figures import ranges
from explore.topics.fp8.formats import SEPARATE
from explore.topics.fp8.tensors import TensorReport

BACKEND = "fp8-attention"
_FORWARD_SCALES = (("d", "QKV"), ("d", "S"), ("q", "S"), ("q", "O"))
_BACKWARD_SCALES = (
    *(("d", name) for name in ("QKV", "S", "O", "dO", "dP")),
    *(("q", name) for name in ("S", "dP", "dQKV")),
)


@dataclass(frozen=True, eq=False, repr=False)
class Attention:
    """fp32 outputs, their `errors` against the fp64 `exact` ones, and a report on each tensor."""

    out: torch.Tensor
    dq: torch.Tensor | None
    dk: torch.Tensor | None
    dv: torch.Tensor | None
    errors: dict[str, float]
    tensors: dict[str, TensorReport]
    exact: dict[str, torch.Tensor]
    scales: dict[str, float]  # by tensor; empty with blocks, which have no single scale
    evidence: Evidence = "simulated"

    @property
    def forward_scales(self) -> dict[str, float]:
        """The four arguments that the harness gives its forward kernel."""
        return self._arguments(_FORWARD_SCALES)

    @property
    def backward_scales(self) -> dict[str, float]:
        """The eight that it gives its backward kernel."""
        return {} if self.dq is None else self._arguments(_BACKWARD_SCALES)

    def _arguments(self, wanted: Iterable[tuple[str, str]]) -> dict[str, float]:
        return {
            f"{kind}_scale_{name.lower()}": self.scales[name] ** (1 if kind == "q" else -1)
            for kind, name in wanted
            if self.scales and not set(SEPARATE) & set(self.scales)
        }

    def to_result(self, check: str = "fp8/attention", **case: Any) -> Result:
        """The errors as a `measured`, `simulated` Result, for `sweep` and `record`.

        Args:
            check: The name of the Result's check.
            **case: Labels that tell this Result from the others of that check.
        """
        return measured(check, case, self.errors, "; ".join(self._remarks()))

    def show(self) -> Picture:
        """A histogram of each cast tensor's scaled magnitudes, against the formats' ranges."""
        return ranges(self.tensors)

    def _remarks(self) -> list[str]:
        zero = [name for name, x in self.exact.items() if not x.any()]
        remarks = [f"absolute error for {', '.join(zero)}: the exact value is zero"] if zero else []
        return remarks + [
            f"{name} has an amax of {report.amax:g}, so its scale is {report.scale:g}"
            for name, report in self.tensors.items()
            if report.flagged
        ]

    def _summary(self) -> str:
        errors = ", ".join(f"{name} {error:.3g}" for name, error in self.errors.items())
        return "; ".join([f"Simulated. Relative L2 error against fp64: {errors}", *self._remarks()])

    def _table(self) -> Table:
        rows = []
        for name, r in self.tensors.items():
            cast = "yes" if r.cast else "no"
            shares = [
                f"{100 * share:.{3 if share > 1e-3 else 1}g}%" for share in (r.saturated, r.flushed)
            ]
            figures = [f"{r.amax:.3g}", f"{r.scale:.6g}", *shares, f"{r.error:.3g}"]
            rows.append([name, r.format or "fp32", cast, *figures])
        header = ["tensor", "format", "cast", "amax", "scale", "saturated", "flushed", "error"]
        return Table(header, rows)

    def __repr__(self) -> str:
        return f"{self._summary()}.\n{self._table()}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self._summary())}.</p>{self._table().html()}"


def mean_error(errors: Mapping[str, float]) -> float:
    return sum(errors.values()) / len(errors)


def measured(
    check: str, case: Mapping[str, Any], errors: Mapping[str, float], detail: str = ""
) -> Result:
    figures = {"error": mean_error(errors), **errors}
    metrics = {name: Metric(value, better="lower") for name, value in figures.items()}
    return Result(check, dict(case), BACKEND, "simulated", "measured", metrics, detail)
