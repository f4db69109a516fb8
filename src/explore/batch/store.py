"""Runs on disk: `runs/<id>/run.json`, beside the executed notebooks. See docs/format.md."""

import json
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from explore.errors import InputError, nearest, one_line
from explore.files import write_atomically
from explore.results import Result, Results
from explore.results.collection import require_format

FORMAT = 1
Status = Literal["finished", "skipped", "error", "crash", "timeout", "interrupted", "pending"]


@dataclass(frozen=True)
class Failure:
    """Why a notebook did not finish, and where it was."""

    message: str
    cell: int | None = None  # an index into the executed notebook's cells
    stack: str = ""


@dataclass(frozen=True)
class Execution:
    """One notebook's part of a run."""

    name: str
    title: str
    source: str
    sha256: str
    git_commit: str | None
    command: str
    parameters: dict[str, Any]
    seed: int
    device: str | None
    host: dict[str, Any]
    requires: list[str]
    versions: dict[str, str]
    status: Status = "pending"
    seconds: float = 0.0
    failure: Failure | None = None
    headlines: list[str] = field(default_factory=list)
    results: Results = field(default_factory=Results)

    @property
    def ok(self) -> bool:
        return self.status in ("finished", "skipped")


@dataclass(frozen=True)
class Run:
    folder: Path
    started: datetime
    git_commit: str | None
    notebooks: list[Execution]

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def results(self) -> Results:
        return Results(result for execution in self.notebooks for result in execution.results)

    def notebook_path(self, execution: Execution) -> Path:
        return self.folder / f"{execution.name}.ipynb"

    def save(self) -> None:
        data = {
            "format": FORMAT,
            "started": self.started.isoformat(),
            "git_commit": self.git_commit,
            "notebooks": [
                {
                    **vars(execution),
                    "failure": execution.failure and vars(execution.failure),
                    "results": [result.to_dict() for result in execution.results],
                }
                for execution in self.notebooks
            ],
        }
        write_atomically(self.folder / "run.json", json.dumps(data, indent=1, allow_nan=False))


def create(out: Path, git_commit: str | None, notebooks: list[Execution]) -> Run:
    """Start a run. Ids sort by starting time, and two runs never share one."""
    now = datetime.now(UTC)
    stamp = f"{now:%Y-%m-%dT%H%M%S}.{now.microsecond // 1000:03}Z"
    run = Run(out / "runs" / f"{stamp}-{secrets.token_hex(2)}", now, git_commit, notebooks)
    try:
        run.folder.mkdir(parents=True)
        run.save()
    except OSError as error:
        raise InputError(f"Cannot write a run into {out}: {error.strerror}.") from None
    return run


def run_files(out: Path, name: str) -> list[Path]:
    """The file of this name in each run that has one, oldest run first."""
    return sorted(out.glob(f"runs/*/{name}"))


def find(out: Path, reference: str | None) -> Path:
    """The folder of a run named by its id, the start of its id or its path; else of the newest."""
    folders = [path.parent for path in run_files(out, "run.json")]
    if reference is None:
        if not folders:
            raise InputError(f"There are no runs in {out}. Make one with: explore run")
        return folders[-1]
    path = Path(reference)
    if path.name == "run.json" and path.is_file():
        return path.parent
    if (path / "run.json").is_file():
        return path
    matches = [folder for folder in folders if folder.name.startswith(reference)]
    if len(matches) > 1:
        names = ", ".join(folder.name for folder in matches[-5:])
        raise InputError(f"{reference!r} fits {len(matches)} runs, such as {names}.")
    if not matches:
        hint = nearest(reference, [folder.name for folder in folders])
        raise InputError(f"There is no run {reference!r} in {out}.{hint}")
    return matches[0]


def load(folder: Path) -> Run:
    path = folder / "run.json"
    try:
        data = json.loads(path.read_bytes())
        require_format(data["format"], FORMAT)
        started = datetime.fromisoformat(data["started"])
        return Run(folder, started, data["git_commit"], list(map(_execution, data["notebooks"])))
    except (json.JSONDecodeError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({one_line(error)}).") from None
    except ValueError as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _execution(data: dict[str, Any]) -> Execution:
    fields = {name: data[name] for name in Execution.__dataclass_fields__}
    fields["failure"] = data["failure"] and Failure(**data["failure"])
    fields["results"] = Results(map(Result.from_dict, data["results"]))
    return Execution(**fields)
