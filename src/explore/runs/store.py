"""Runs on disk: `runs/<id>/run.json`, beside the executed notebooks. See docs/format.md."""

import contextlib
import functools
import itertools
import json
import shutil
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from explore.errors import InputError, nearest, one_line
from explore.files import write_atomically
from explore.packages import DISTRIBUTION
from explore.results import FINDINGS, Result, Results
from explore.results.cases import fingerprint, is_case, is_check
from explore.results.collection import NewerFormat, require_format
from explore.runs import privacy

FORMAT = 1
SHIPPED_SERIES = "shipped notebooks"  # that of a bare `explore run`
_ENDED = "ended"  # the folder of notebooks that ended after run.json was last written
Status = Literal["finished", "skipped", "error", "crash", "timeout", "interrupted", "pending"]
_Rows = Annotated[
    Results,
    pydantic.PlainValidator(lambda rows: Results(map(Result.from_dict, rows))),
    pydantic.PlainSerializer(lambda results: list(map(Result.to_dict, results))),
]
_adapter = functools.cache(pydantic.TypeAdapter)


@dataclass(frozen=True)
class Failure:
    """Why a notebook did not finish, and where it was."""

    message: str
    cell: int | None = None  # an index into the executed notebook's cells
    stack: str = ""


@dataclass(frozen=True)
class Execution:
    """One notebook's part of a run."""

    name: Annotated[str, pydantic.Field(pattern=r"^[^/\\]+$")]
    title: str
    variant: str  # its point in a matrix, as "seq=128"
    source: str
    sha256: str
    git_commit: str | None
    command: str
    parameters: dict[str, Any]
    seed: int
    device: str | None
    threads: int
    host: dict[str, Any]
    requires: list[str]
    versions: dict[str, str]
    status: Status = "pending"
    seconds: float = 0.0
    failure: Failure | None = None
    headlines: list[str] = field(default_factory=list)
    results: _Rows = field(default_factory=Results)
    cells: list[int] = field(default_factory=list)  # the cell that recorded each result
    toolchain: str = ""  # as it was asked for, such as "xla-gpu==latest"
    family: str = ""  # the name that it shares with itself on other toolchains
    included: str | None = None  # if it was read from saved Results, and not executed: since when

    @property
    def key_versions(self) -> dict[str, str]:
        """Of what it requires, Python and explore. Empty if it never reached a host."""
        names = [*self.requires, "python", DISTRIBUTION] if self.versions else []
        return {name: self.versions.get(name, "not installed") for name in names}

    @property
    def key_versions_text(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.key_versions.items())

    @property
    def hardware(self) -> str:
        """Equal for two executions whose timings can be compared."""
        return fingerprint([self.host.get("devices"), self.threads])

    def ended(self, status: Status, why: str) -> "Execution":
        return replace(self, status=status, failure=Failure(why))

    @property
    def ok(self) -> bool:
        return self.status in ("finished", "skipped")


@dataclass(frozen=True)
class Executed:
    """What comes back from a notebook, as it is before a run keeps it."""

    execution: Execution
    document: Any = None  # the executed notebook, if a kernel was started
    variables: Iterable[tuple[str, str]] = ()  # the kernel's, that may be secret

    def without_secrets(self) -> "Executed":
        before = to_dict(self.execution)
        stored, document = privacy.without_secrets(before, self.document, self.variables)
        if stored is before:
            return Executed(self.execution, document)
        return Executed(from_dict(stored | {"name": self.execution.name}), document)


@dataclass(frozen=True)
class Series:
    """The runs that a run belongs with: those of the same plan."""

    name: str | None = None
    every_seconds: float = 7 * 86400.0
    url: str | None = None  # where the reports folder is served
    one_off: bool = False  # it is compared with the series, and is never the series' baseline

    @property
    def period(self) -> timedelta:
        return timedelta(seconds=self.every_seconds)


@dataclass(frozen=True)
class Known:
    """A plan's mark on the findings that fit all of its first four fields."""

    entries: list[str]  # empty for any
    check: str | None
    cause: str | None
    case: dict[str, str]
    note: str
    link: str | None
    expires: str  # the last day on which it holds, as YYYY-MM-DD
    borrowed: bool = False  # from another plan, so it need not fit anything in this one

    @property
    def id(self) -> str:
        """Renewing a mark keeps its id; a new note says that someone has looked again."""
        return fingerprint([self.check, self.cause, self.case, self.note])

    def concerns(self, execution: Execution) -> bool:
        return not self.entries or not {execution.name, execution.family}.isdisjoint(self.entries)

    def fits(self, execution: Execution, result: Result) -> bool:
        return (
            result.verdict in FINDINGS
            and self.concerns(execution)
            and (self.check is None or is_check(self.check, result.check))
            and (self.cause is None or self.cause.casefold() == (result.cause or "").casefold())
            and is_case(self.case, result.case)
        )


@dataclass(frozen=True)
class Run:
    folder: Path
    started: datetime
    git_commit: str | None
    series: Series
    known: list[Known]
    notebooks: list[Execution]
    project: str | None = None  # the folder in which the command ran
    plan_file: str | None = None
    # Runs that were already stored when this one began, though their ids claim a later time.
    stamped_later: list[str] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return all(each.status not in ("pending", "interrupted") for each in self.notebooks)

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def results(self) -> Results:
        return Results(result for execution in self.notebooks for result in execution.results)

    def named(self, name: str) -> Execution:
        return next(each for each in self.notebooks if each.name == name)

    def notebook_path(self, execution: Execution) -> Path:
        return self.folder / f"{execution.name}.ipynb"

    def keep(self, executed: Executed) -> Execution:
        """Put a notebook's outcome in its place, without its secrets, and write the notebook."""
        kept = executed.without_secrets()
        execution = kept.execution
        try:
            if kept.document:
                text = json.dumps(kept.document, indent=1, sort_keys=True, ensure_ascii=False)
                write_atomically(self.notebook_path(execution), text + "\n")
        except OSError as error:  # the results are much smaller, and may still fit
            why = f"Cannot write the executed notebook: {error.strerror}."
            execution = execution.ended("error", why)
        self.notebooks[[each.name for each in self.notebooks].index(execution.name)] = execution
        return execution

    def save(self) -> None:
        fields = _adapter(Run).dump_python(self, exclude={"folder"})
        data = {"format": FORMAT, "complete": self.complete, **fields}
        text = json.dumps(data, allow_nan=False, default=datetime.isoformat)
        write_atomically(self.folder / "run.json", text)
        shutil.rmtree(self.folder / _ENDED, ignore_errors=True)

    def save_one(self, execution: Execution) -> None:
        """Store one notebook's outcome, at a cost that does not grow with the run."""
        (self.folder / _ENDED).mkdir(exist_ok=True)
        text = json.dumps(to_dict(execution), allow_nan=False)
        write_atomically(self.folder / _ENDED / f"{execution.name}.json", text)


def to_dict(execution: Execution) -> dict[str, Any]:
    return dict(_adapter(Execution).dump_python(execution))


def from_dict(stored: dict[str, Any]) -> Execution:
    execution: Execution = _adapter(Execution).validate_python(stored)
    return execution


def create(
    out: Path,
    git_commit: str | None,
    series: Series,
    known: list[Known],
    notebooks: list[Execution],
    plan_file: Path | None = None,
) -> Run:
    """Start a run. Ids sort by starting time, and two runs never share one."""
    existing = [folder.name for folder in run_folders(out)]
    now = datetime.now(UTC)
    second = f"{now:%Y-%m-%dT%H%M%S}"
    name = f"{second}.{now.microsecond // 1000:03}Z-{uuid.uuid4().hex[:4]}"
    plan, _ = privacy.without_secrets({"series": vars(series), "known": list(map(vars, known))})
    run = Run(
        folder=out / "runs" / name,
        started=now,
        git_commit=git_commit,
        series=Series(**plan["series"]),
        known=[Known(**mark) for mark in plan["known"]],
        notebooks=[Executed(each).without_secrets().execution for each in notebooks],
        project=str(Path.cwd()),
        plan_file=str(plan_file.absolute()) if plan_file else None,
        stamped_later=[other for other in existing if other[: len(second)] > second],
    )
    try:
        run.folder.mkdir(parents=True)
        run.save()
    except OSError as error:
        shutil.rmtree(run.folder, ignore_errors=True)
        raise InputError(f"Cannot write a run into {out}: {error.strerror}.") from None
    return run


def run_folders(out: Path) -> list[Path]:
    """By name. One that was killed before it wrote anything is no run."""
    return sorted(path for path in out.glob("runs/*/") if any(path.glob("[!.]*")))


def find(out: Path, reference: str) -> Path:
    """The folder of a run named by its id, the start of its id or its path."""
    folders = run_folders(out)
    path = Path(reference).parent if Path(reference).name == "run.json" else Path(reference)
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


def stamp(folder: Path) -> list[int]:
    """Numbers that change whenever what `load` would return does."""
    if not (folder / "run.json").exists():
        raise InputError(f"{folder} has lost its run.json.")
    stored = (folder / "run.json").stat()
    return [stored.st_size, stored.st_mtime_ns, len(list(folder.glob(f"{_ENDED}/*.json")))]


def load(folder: Path) -> Run:
    path = folder / "run.json"
    try:
        data = json.loads(path.read_bytes())
        require_format(data["format"], FORMAT)
        for entry in data["notebooks"]:
            if entry.get("status") == "pending":
                with contextlib.suppress(FileNotFoundError):
                    ended = folder / _ENDED / f"{Path(entry['name']).name}.json"
                    entry.update(json.loads(ended.read_bytes()))
        run: Run = _adapter(Run).validate_python({**data, "folder": folder})
        if not run.started.tzinfo or any(len(e.results) != len(e.cells) for e in run.notebooks):
            raise LookupError("its fields disagree")
    except NewerFormat as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({one_line(error)}).") from None
    return run


def find_title(document: Any) -> tuple[int | None, str | None]:
    """The first Markdown cell's index and its heading, if it opens with a top-level one."""
    for index, cell in enumerate(document.cells):
        if cell.cell_type == "markdown":
            opening = cell.source.lstrip().partition("\n")[0]
            if opening.startswith("# "):
                return index, opening[2:].strip().replace("`", "")
            break
    return None, None


def joined(outputs: Iterable[Any]) -> list[Any]:
    """Text arrives in pieces, which may part anywhere. A finished progress bar is dropped."""
    whole: list[Any] = []
    shown = (output for output in outputs if output.get("data") != {"text/plain": ""})
    for stream, group in itertools.groupby(shown, lambda output: output.get("name")):
        if stream:
            text = "".join(output["text"] for output in group)
            whole.append({"output_type": "stream", "name": stream, "text": text})
        else:
            whole += group
    return whole
