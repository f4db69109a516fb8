"""Every shipped notebook, executed at its small parameters together with its exercises' answers."""

import ast
import re
import subprocess

import nbformat
import pytest
from conftest import unavailable
from driving import explore, newest_run, open_page, overflows, stored
from looking import unseen_verdicts
from reading_cells import private_names, rebound_names

from explore.batch.plans import notebooks
from explore.results import FINDINGS

NAMES = list(notebooks.shipped())


def code_cells(document):
    return [cell.source for cell in document.cells if cell.cell_type == "code"]


def answers(document):
    prose = "\n".join(cell.source for cell in document.cells if cell.cell_type == "markdown")
    return re.findall(r"(?s)```python\n(.*?)```", prose.partition("## Exercises")[2])


def as_git_has_it(path):
    """The working tree's copy may keep its outputs. An untracked one is read as it is."""
    shown = subprocess.run(["git", "show", f":./{path.name}"], cwd=path.parent, capture_output=True)
    return nbformat.reads((shown.stdout or path.read_bytes()).decode(), 4)


@pytest.mark.parametrize("name", NAMES)
def test_the_source_is_clean(name):
    cells = as_git_has_it(notebooks.shipped()[name]).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    notebook = notebooks.load(name)
    assert notebook.title.endswith("?")
    assert all(parameter.help for parameter in notebook.parameters.values())


@pytest.mark.parametrize("name", NAMES)
def test_it_uses_only_public_names(name):
    document = notebooks.load(name).document
    assert private_names(code_cells(document) + answers(document)) == []


@pytest.mark.parametrize("name", NAMES)
def test_its_cells_can_run_again_in_any_order(name):
    assert rebound_names(code_cells(notebooks.load(name).document)) == []


@pytest.mark.parametrize(
    ("cells", "found"),
    [
        (["import explore as e", "e.sweep(e.Results.load)"], []),
        (["from explore.topics import split", "split.check, split.checks.ask"], ["ask"]),
        (["import explore.results.display", "explore.results.display.chip"], ["chip"]),
        (["from explore.measure.sweeps import failed"], ["failed"]),
        (["results._repr_html_()", "len.__name__"], ["_repr_html_"]),
    ],
)
def test_a_private_name_is_noticed(cells, found):
    assert [name.rpartition(".")[2] for name in private_names(cells)] == found


@pytest.mark.parametrize(
    ("cells", "found"),
    [
        (["for x in y: print(x)", "x = 1\nsum(x for _ in y)", "[x for x in y]"], []),
        (["import os", "import os", "os.sep"], []),
        (["x = 1", "for x in y: pass", "%time y\nprint(x)"], ["x"]),
        (["x = 1", "x += 1"], ["x"]),
        (["x = 1\ndef f(): return [x for _ in y]", "x = 2"], ["x"]),
        (["x = 1", "del x", "g = lambda: x"], ["x"]),
    ],
)
def test_a_rebound_name_is_noticed(cells, found):
    assert rebound_names(cells) == found


@pytest.mark.needs("chromium")
@pytest.mark.parametrize("name", NAMES)
def test_it_runs_and_its_page_reads_well(name, tmp_path, browser):
    notebook = notebooks.load(name)
    if notebook.missing:
        unavailable(notebook.missing)
    document = nbformat.read(notebook.path, 4)
    assert answers(document)
    document.cells += map(nbformat.v4.new_code_cell, answers(document))
    nbformat.write(document, tmp_path / f"{name}.ipynb")
    small = [f"--parameter={key}={value}" for key, value in notebook.needs.small.items()]

    done = explore(tmp_path, "run", f"./{name}.ipynb", *small)
    entry = stored(tmp_path)[name]
    assert (done.returncode, entry["status"]) == (0, "finished"), done.stderr
    assert entry["headlines"]
    assert not {"crash", "timeout"} & {result["verdict"] for result in entry["results"]}
    findings = [result for result in entry["results"] if result["verdict"] in FINDINGS]
    assert not (findings and name == "start_here")
    for finding in findings:
        script = finding["artifacts"].get("reproducer", "")
        assert ast.parse(script).body and "# INCOMPLETE" not in script, finding
    for width in (1280, 375):
        page, asked = open_page(browser, newest_run(tmp_path) / f"{name}.html", width)
        assert asked == []
        assert not overflows(page)
    assert unseen_verdicts(page) == {}
    assert page.locator("pre.stderr").all_inner_texts() == []
    assert page.locator("img[alt=Figure]").count() == 0 < page.locator("img").count()
