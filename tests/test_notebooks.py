"""Every shipped notebook, executed at its small parameters together with its exercises' answers."""

import re

import nbformat
import pytest
from conftest import unavailable
from driving import explore, newest_run, open_page, overflows, stored

from explore.batch import notebooks

NAMES = list(notebooks.shipped())


@pytest.mark.parametrize("name", NAMES)
def test_the_source_is_clean(name):
    cells = nbformat.read(notebooks.shipped()[name], 4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    notebook = notebooks.load(name)
    assert notebook.title.endswith("?")
    assert all(parameter.help for parameter in notebook.parameters.values())


@pytest.mark.needs("chromium")
@pytest.mark.parametrize("name", NAMES)
def test_it_runs_and_its_page_reads_well(name, tmp_path, browser):
    notebook = notebooks.load(name)
    if notebook.missing:
        unavailable(notebook.missing)
    document = nbformat.read(notebook.path, 4)
    prose = "\n".join(cell.source for cell in document.cells if cell.cell_type == "markdown")
    answers = re.findall(r"(?s)```python\n(.*?)```", prose.partition("## Exercises")[2])
    assert answers
    document.cells += map(nbformat.v4.new_code_cell, answers)
    nbformat.write(document, tmp_path / f"{name}.ipynb")
    small = [f"--parameter={key}={value}" for key, value in notebook.needs.small.items()]

    done = explore(tmp_path, "run", f"./{name}.ipynb", *small)
    entry = stored(tmp_path)[name]
    assert (done.returncode, entry["status"]) == (0, "finished"), done.stderr
    assert entry["headlines"]
    assert not {"crash", "timeout"} & {result["verdict"] for result in entry["results"]}
    for width in (1280, 375):
        page, asked = open_page(browser, newest_run(tmp_path) / f"{name}.html", width)
        assert asked == []
        assert not overflows(page)
    assert page.locator("pre.stderr").all_inner_texts() == []
    assert page.locator("img[alt=Figure]").count() == 0 < page.locator("img").count()
