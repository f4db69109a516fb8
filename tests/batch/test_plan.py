import json
import shlex

import pytest
from driving import markdown, parameters, write_notebook

from explore import host
from explore.batch.plans import notebooks
from explore.batch.plans.plan import Options, make_plan
from explore.errors import InputError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(host, "devices", lambda: {"cuda": "a GPU", "cpu": "a CPU"})
    monkeypatch.setattr(host, "_trial", lambda library, kind: None)
    cell = parameters("batch: int = 2\nlabel = ''\ndevice = 'cpu'\nseed = 7")
    write_notebook(tmp_path / "a.ipynb", markdown("# Größe?"), cell)
    write_notebook(tmp_path / "bare.ipynb", "1")
    needs = {"devices": ["tpu", "cpu"]}
    write_notebook(tmp_path / "xla.ipynb", parameters("device = 'auto'"), explore=needs)


def plan(*references, settings=(), device=None):
    return make_plan(references, Options(settings, device)).entries


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"settings": ["bacth=4"]}, "Unknown parameter 'bacth'. Did you mean 'batch'"),
        ({"settings": ["batch=x"]}, "a: batch=x does not fit its type, int"),
        ({"settings": ["batch"]}, "NAME=VALUE"),
        ({"settings": ["batch=1", "batch=2"]}, "given twice"),
        ({"device": "tpu"}, "no tpu device on this machine. Present: cuda, cpu"),
        ({"settings": ["device=tpu:1"]}, "no tpu device"),
        ({"settings": ["device=cpu"], "device": "cuda"}, "disagree"),
    ],
)
def test_mistakes(arguments, said):
    with pytest.raises(InputError, match=said):
        plan("a.ipynb", **arguments)


def test_a_setting_goes_to_the_notebooks_that_have_it():
    first, second = plan("a", "bare.ipynb", settings=["batch=4"])
    assert first.parameters == {"batch": 4, "label": "", "device": "cpu", "seed": 7}
    assert (first.seed, second.seed, second.injected) == (7, 0, {})
    with pytest.raises(InputError, match="no cell is tagged 'parameters'"):
        plan("bare", settings=["batch=4"])


def test_a_notebook_gets_the_device_or_a_skip_and_never_a_silent_cpu():
    own, xla = plan("a", "xla", device="cuda")
    assert (own.injected, own.device, own.skip) == ({"device": "cuda"}, "cuda", None)
    assert "not on cuda" in xla.skip
    (xla,) = plan("xla")
    assert (xla.injected, xla.device) == ({"device": "cpu"}, "cpu")


def test_the_command_reproduces_the_entry(tmp_path):
    path = (tmp_path / "a.ipynb").rename(tmp_path / "-it's $HOME.ipynb")
    (entry,) = plan(str(path), settings=["label=$(touch x); 'y'"])
    assert shlex.split(entry.command) == [
        *("explore", "run", "./-it's $HOME.ipynb", "-p", "label=$(touch x); 'y'"),
        *("--device", "cpu"),
    ]


def test_names_never_collide(tmp_path):
    paths = [write_notebook(tmp_path / name, "1") for name in ("b/A.ipynb", "index.ipynb")]
    assert [entry.name for entry in plan("a", *map(str, paths), "a")] == ["a", "A-2", "index_"]


def test_a_missing_toolchain_is_a_skip_with_the_command(tmp_path):
    write_notebook(tmp_path / "n.ipynb", "1", explore={"requires": ["no-such-kit"], "extra": "kit"})
    assert "[kit]'" in plan("n")[0].notebook.missing


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_as_other_editors_save_it(tmp_path, encoding):
    data = json.loads((tmp_path / "a.ipynb").read_text())
    for cell in data["cells"]:
        del cell["id"]
        cell["source"] = "".join(cell["source"]).replace("\n", "\r\n")
        cell["metadata"]["editor"] = {"folded": None}
    text = json.dumps(data, indent=2, ensure_ascii=False)
    (tmp_path / "b.ipynb").write_text(text, encoding=encoding, newline="\r\n")
    first, second = plan("a", "b")
    assert (second.notebook.title, second.parameters) == ("Größe?", first.parameters)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "not valid JSON"),
        ('{"cells": [\n<<<<<<< HEAD\n', "git conflict markers"),
        ("[]", "no 'nbformat' field"),
        ('{"nbformat": 4, "cells": 3}', "not a valid notebook"),
    ],
)
def test_a_file_that_is_no_notebook(tmp_path, text, said):
    (tmp_path / "x.ipynb").write_text(text)
    with pytest.raises(InputError, match=said):
        plan("x.ipynb")


def test_notebooks_that_cannot_run(tmp_path, monkeypatch):
    julia = {"name": "julia", "display_name": "Julia", "language": "julia"}
    write_notebook(tmp_path / "j.ipynb", "1", kernelspec=julia)
    write_notebook(tmp_path / "s.ipynb", parameters("a = 1\nb = = 2"))
    write_notebook(tmp_path / "m.ipynb", "1", explore={"require": []})
    for name, said in [
        ("j", "a julia notebook"),
        ("s", "line 2 of the parameters cell"),
        ("m", "metadata explore.require"),
        ("split_vs_slices", "Did you mean 'split_vs_slice'"),
        (".", "is a folder"),
    ]:
        with pytest.raises(InputError, match=said):
            plan(name)
    monkeypatch.setattr(notebooks, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="Clear its outputs"):
        plan("a")
