"""What passes between the caller and a case's process. Importing it does not load torch-xla."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

NO_REFERENCE = "it raises in CPU eager too, so there is no reference"


@dataclass(frozen=True)
class Settings:
    device_type: str  # as PJRT names it
    rtol: float | None = None
    atol: float | None = None
    fullgraph: bool = False
    prepare: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        if not (self.prepare is None or callable(self.prepare)):
            raise TypeError(f"prepare is a function of no arguments, not {self.prepare!r}")


@dataclass(frozen=True)
class Observation:
    """What XLA made of a function: its tensor outputs in order, and the graphs that it ran."""

    outputs: tuple[torch.Tensor, ...]
    hlo: str = field(repr=False)
