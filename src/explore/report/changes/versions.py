"""Cases by toolchain version, for each notebook that a run executed on several."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from explore.results import Result, Verdict
from explore.results.cases import Plain, case_text, identity
from explore.results.verdicts import VERDICTS
from explore.runs.store import Execution, Run


@dataclass
class Row:
    """The cases of one check that have the same verdicts, version by version."""

    check: str
    cases: list[str]
    shared: dict[str, Plain]
    results: list[Result | None]  # of the first case; None where it was not recorded

    @property
    def summary(self) -> str:
        """Its one case; or how many there are, and the values that they share."""
        if len(self.cases) == 1:
            return self.cases[0]
        shared = f" with {case_text(self.shared)}" if self.shared else ""
        return f"{len(self.cases):,} cases{shared}"

    @property
    def verdicts(self) -> list[Verdict | None]:
        return [result.verdict if result else None for result in self.results]


@dataclass(frozen=True)
class Table:
    family: str
    executions: list[Execution]
    differing: list[Row]
    alike: list[Row]

    @property
    def headings(self) -> list[str]:
        """What was asked for, and the version that ran if that does not say it."""
        return [_heading(execution, self.executions) for execution in self.executions]


def tables(run: Run) -> list[Table]:
    families = defaultdict(list)
    for execution in run.notebooks:
        families[execution.family].append(execution)
    return [_table(name, group) for name, group in families.items() if name and len(group) > 1]


def count(rows: Sequence[Row]) -> int:
    return sum(len(row.cases) for row in rows)


def _table(family: str, executions: list[Execution]) -> Table:
    columns = [{identity(r): r for r in execution.results} for execution in executions]
    everything = {key: result for column in columns for key, result in column.items()}
    backends = Counter((r.check, case_text(r.case)) for r in everything.values())
    rows: dict[tuple[object, ...], Row] = {}
    for key, result in everything.items():
        case = case_text(result.case)
        case += f" on {result.backend}" if backends[result.check, case] > 1 else ""
        row = Row(result.check, [], result.case, [column.get(key) for column in columns])
        row = rows.setdefault((row.check, *row.verdicts), row)
        row.cases.append(case)
        row.shared = {
            k: value for k, value in row.shared.items() if result.case.get(k, ...) == value
        }

    def differs(row: Row) -> bool:
        """A notebook that stopped early says nothing of the cases that it did not reach."""
        pairs = zip(row.verdicts, executions, strict=True)
        return len({verdict for verdict, each in pairs if verdict or not each.failure}) > 1

    def worst(row: Row) -> int:
        return min(map(VERDICTS.index, filter(None, row.verdicts)))

    ordered = sorted(rows.values(), key=worst)
    alike = [row for row in ordered if not differs(row)]
    return Table(family, executions, list(filter(differs, ordered)), alike)


def _heading(execution: Execution, family: Sequence[Execution]) -> str:
    asked = execution.toolchain.replace("==", " ") or "installed"
    leads = (each.requires[0] for each in (execution, *family) if each.toolchain and each.requires)
    ran = execution.versions.get(next(leads, ""))
    return f"{asked} ({ran})" if ran and ran not in asked.replace("-", " ").split() else asked
