"""Whether two executions had the same parameters, even if the checkout moved between them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explore.batch.store import Execution, Run
from explore.results.cases import fingerprint


@dataclass(frozen=True)
class Setting:
    """The parameters and the device of one execution."""

    without_paths: str  # a fingerprint of everything but the absolute paths
    paths: list[list[str]]  # the spellings of each of those

    def matches(self, other: "Setting") -> bool:
        """Whether verdicts at this setting can be compared with those at `other`."""
        return self.without_paths == other.without_paths and all(
            map(is_same_path, self.paths, other.paths)
        )


def setting_of(run: Run, execution: Execution) -> Setting:
    paths = []

    def take_paths_out(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: take_paths_out(value[name]) for name in sorted(value)}
        if isinstance(value, list):
            return list(map(take_paths_out, value))
        if isinstance(value, str) and Path(value).is_absolute():
            paths.append(spellings(run, value))
            return {"path": len(paths)}
        return value

    return Setting(fingerprint([take_paths_out(execution.parameters), execution.device]), paths)


def spellings(run: Run, path: str) -> list[str]:
    """A path as it was stored, from the plan's folder, and from the folder of the command."""
    bases = [run.plan_file and str(Path(run.plan_file).parent), run.project]
    is_absolute = Path(path).is_absolute()
    return [path, *(os.path.relpath(path, b) if b and is_absolute else path for b in bases)]


def is_same_path(one: Sequence[str], other: Sequence[str]) -> bool:
    return any(ours == theirs for ours, theirs in zip(one, other, strict=True))
