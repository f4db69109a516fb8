"""What passes between the caller and a case's process. Importing it does not load torch-xla."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

NO_REFERENCE = "it raises in CPU eager too, so there is no reference"
ONLY_XLA_ACCEPTS = "the CPU refuses this program, and XLA accepts it and returns values"
PASSED_ON_CPU = "The reproducer has run on the CPU."  # in the log, in case it then crashes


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


@dataclass(frozen=True)
class Search:
    """How `locate` steps through a program."""

    go_on: bool = False  # past a fault, with the CPU's value
    last_site: Path | None = (
        None  # each op is named in this file before it runs, in case it crashes
    )
    crashes: dict[str, str] = field(default_factory=dict)  # sites not to run, and how each ended
