"""What `locate` looks for, and finds. Importing it does not load torch-xla."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import torch

from explore.results.result import save_script

_CELL = re.compile(r"ipykernel_\d+|^<ipython-input")


@dataclass(frozen=True)
class Layout:
    """A tensor as the CPU lays it out. An XLA tensor has no strides of its own."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def __str__(self) -> str:
        text = f"{self.dtype}{list(self.shape)}, strides {list(self.strides)}"
        return text.removeprefix("torch.") + (f", offset {self.offset}" if self.offset else "")


@dataclass(frozen=True)
class Place:
    """Where an op was called. For one of the backward pass, where its forward op was."""

    module: str = ""  # as `get_submodule` takes it; empty for the outermost module, or for none
    module_class: str = ""
    filename: str = ""
    lineno: int = 0
    line: str = ""
    phase: Literal["forward", "backward"] = "forward"

    def _where(self) -> str:
        if not self.filename:
            return "unknown"
        file = "a notebook cell" if _CELL.search(self.filename) else self.filename
        return f"{file.rpartition('site-packages/')[2]}, line {self.lineno}"


@dataclass(frozen=True, kw_only=True, repr=False)
class Fault(Place):
    """An op whose result on XLA departs from the CPU's, or that raises on one side only."""

    op: str = ""  # such as "aten::split_with_sizes"; empty for a line that raises outside any op
    position: int = 0  # among the ops that ran on XLA, from 1
    detail: str = ""
    inputs: tuple[Layout, ...] = ()
    outputs: tuple[Layout, ...] = ()
    functionalization: bool = True  # the setting that shows it
    reproducer: str | None = None  # a script that was run, and failed
    data: Mapping[str, Any] = field(default_factory=dict, compare=False)  # that it needed for that

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the reproducer to the file `path`, and beside it any of your data that it needs."""
        if self.reproducer is None:
            raise ValueError("There is no reproducer: the op did not fail by itself.")
        save_script(path, self.reproducer, self.data)

    def __repr__(self) -> str:
        module = f"{self.module} ({self.module_class})" if self.module else self.module_class
        rows = [
            ("module", module),
            ("source", self._where()),
            ("", self.line),
            ("problem", self.detail),
            ("setting", f"functionalization {'on' if self.functionalization else 'off'}"),
            *_listed("input", self.inputs),
            *_listed("output", self.outputs),
            ("note", "" if self.reproducer else "no reproducer: the op did not fail by itself"),
        ]
        title = f"{self.op} is wrong on XLA (op {self.position:,}, in the {self.phase} pass)"
        if not self.op:
            title = "This line raises on one side only"
        return "\n".join([title, *(f"  {name:<8} {text}" for name, text in rows if text)])


def _listed(name: str, layouts: tuple[Layout, ...], most: int = 6) -> list[tuple[str, str]]:
    rest = [("", f"and {len(layouts) - most} more")] if len(layouts) > most else []
    return [(name, str(layout)) for layout in layouts[:most]] + rest


# A fault, and the scripts that may show it, each with its data. The shortest comes first.
Suspect = tuple[Fault, dict[str, Any]]


@dataclass(frozen=True)
class Search:
    """How `locate` steps through a program."""

    go_on: bool = False  # past a fault, with the CPU's value
    trail: Path = Path(os.devnull)  # each op is named in this file first, in case it crashes
    crashes: dict[str, str] = field(default_factory=dict)  # sites not to run, and how each ended
    deadline: float = math.inf  # by `time.monotonic`
