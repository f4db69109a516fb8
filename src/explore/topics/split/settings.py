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


@dataclass(frozen=True)
class Observation:
    """What XLA made of a function: its tensor outputs in order, and the graphs that it ran."""

    outputs: tuple[torch.Tensor, ...]
    hlo: str = field(repr=False)
