"""Outputs stay out of git, and in the working tree."""

import json

import nbformat
import pytest
from checkout import make_checkout, run
from driving import markdown, parameters, write_notebook


@pytest.fixture
def clone(tmp_path):
    folder = make_checkout(tmp_path / "a clone")
    run(folder, "make", "git-filter")
    return folder


def executed(path):
    cell = parameters("größe = 1")
    cell.update(execution_count=3, outputs=[nbformat.v4.new_output("stream", text="SECRET")])
    cell.metadata.update(scrolled=True, editable=True, jupyter={"outputs_hidden": True}, mine=1)
    about = {"language_info": {"name": "python", "version": "3.0"}, "explore": {"extra": "xla"}}
    return write_notebook(path, markdown("# Why?"), cell, **about)


def staged(clone, path):
    run(clone, "git", "add", path)
    return run(clone, "git", "show", f":{path.relative_to(clone)}")


def test_git_gets_the_source_alone_and_the_file_keeps_its_outputs(clone):
    path = executed(clone / "my notes" / "it's 100%.ipynb")
    before = path.read_bytes()
    text = staged(clone, path)
    assert path.read_bytes() == before
    assert text == nbformat.writes(nbformat.reads(text, 4)) + "\n"
    _, cell = json.loads(text)["cells"]
    assert (cell["outputs"], cell["execution_count"], cell["source"]) == ([], None, ["größe = 1"])
    assert cell["metadata"] == {"mine": 1, "tags": ["parameters"]}
    assert json.loads(text)["metadata"]["explore"] == {"extra": "xla"}
    assert "3.0" not in text


def test_stored_runs_and_broken_files_pass_unchanged(clone):
    sample = executed(clone / "tests/report/samples/format_1/run/sample.ipynb")
    broken = clone / "merging.ipynb"
    broken.write_text("<<<<<<< ours\n{}\n")
    for path in (sample, broken):
        assert staged(clone, path) == path.read_text()


def test_make_leaves_a_repository_around_an_unpacked_copy_alone(clone):
    inner = make_checkout(clone / "unpacked")
    (inner / ".git").rename(inner / "was-git")
    run(clone, "git", "config", "--remove-section", "filter.strip-outputs")
    run(inner, "make", "git-filter")
    assert "strip-outputs" not in (clone / ".git/config").read_text()
