"""The notebook's other two sources of tensors. tests/test_notebooks.py runs it on the model."""

import socket

import pytest
import torch
from driving import explore, stored

from explore.batch.plans import notebooks
from explore.topics import fp8

NAME = "fp8_scale_recipes"
SMALL = [f"--parameter={setting}" for setting in ("seq=20", "head_dim=8", "paper_seq=32")]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """The hub is a port of our own, on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
        yield


def run(folder, *options):
    done = explore(folder, "run", NAME, *SMALL, *options)
    assert done.returncode == 0, done.stderr
    entry = stored(folder)[NAME]
    assert not {"wrong", "error"} & {r["verdict"] for r in entry["results"]}
    return entry["headlines"][0], [r for r in entry["results"] if r["check"] == "fp8/rank"]


@pytest.mark.slow
def test_offline_the_real_tensors_are_a_labelled_skip(tmp_path):
    headline, (skip, *ranked) = run(tmp_path)
    assert headline.startswith("On causal NORMAL data") and "skipped" in headline
    assert (skip["verdict"], skip["evidence"]) == ("skipped", "none")
    assert "go online" in skip["detail"] or "[models]" in skip["detail"]
    assert {r["verdict"] for r in ranked} == {"measured"}
    (whole,) = [r for r in stored(tmp_path)[NAME]["results"] if r["check"] == "fp8/rank_model"]
    assert (whole["verdict"], whole["detail"]) == ("skipped", skip["detail"])


def test_try_your_own_needs_only_the_imports_and_the_parameters():
    cells = notebooks.load(NAME).document.cells
    start, stop = (
        next(i for i, cell in enumerate(cells) if cell.source.startswith(title))
        for title in ("## Try your own", "## What to do")
    )
    scope, shown = {}, []
    for cell in [*cells[1:3], *cells[start:stop]]:
        if cell.cell_type == "code":
            exec(cell.source.replace("\nfp8.", "\nshown += [None]; shown[-1] = fp8."), scope)
            scope["shown"] = shown
    diagnosis, ranking = shown
    assert set(diagnosis.counts()) == {"pass"} and ranking.best.case["recipe"] == "mine"


@pytest.mark.slow
def test_a_file_takes_the_models_place(tmp_path):
    t = fp8.generate(seq=12, head_dim=8)
    torch.save({"q": t.q, "k": t.k, "v": t.v}, tmp_path / "mine.pt")
    headline, ranked = run(tmp_path, "--parameter=file=mine.pt")
    assert headline.startswith(fp8.rank(tmp_path / "mine.pt").summary)
    assert {r["verdict"] for r in ranked} == {"measured"}
