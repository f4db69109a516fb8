"""Cells of the notebook, run out of order as in JupyterLab, give no stale answer."""

from dataclasses import replace

import pytest
import torch

from explore import Results
from explore.batch.plans import notebooks
from explore.topics import rotary


@pytest.fixture
def run():
    """Runs the one cell that holds some text, after the imports and the parameters."""
    document = notebooks.load("rotary_correctness").document
    cells, names = [cell.source for cell in document.cells if cell.cell_type == "code"], {}

    def run(text, edit=("", ""), **parameters):
        (source,) = (cell for cell in cells if text in cell)
        names.update(parameters)
        exec(source.replace(*edit), names)
        return names

    run("import explore")
    run("seed: int", device="cpu")
    return run


def test_try_your_own_reads_the_parameters_and_needs_nothing_else(run):
    broken_in_bf16 = ("-sin if conj", "-sin if conj and x1.dtype != torch.bfloat16")
    for dtype, verdicts in [("float32", {"pass"}), ("bfloat16", {"pass", "wrong"})]:
        results = run("def my_kernel", broken_in_bf16, dtypes=[dtype])["mine"]["my_kernel"]
        assert set(results.counts()) - {"skipped"} == verdicts
        assert f"Run in {dtype}." in rotary.show_causes({"mine": results}).html()


def test_what_did_not_run_is_neither_a_pass_nor_a_failure(run, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")
    tally, prediction = (run("def tally")[name] for name in ("tally", "prediction"))
    passed = rotary.check(rotary.apply_rotary, dtypes=torch.float32, layouts="strided cos")
    interrupted = passed[:20] + Results(replace(r, verdict="skipped") for r in passed[20:])
    assert tally(interrupted) == "passes 20 of 24 cases (20 of 24 ran)"
    assert "no fault in the 20 of 24 that ran" in repr(rotary.show_causes({"mine": interrupted}))
    assert "was false" in prediction(False, "").data

    names = run("def speed_in_words", speed=Results(), workloads=["large"])
    assert names["speed_in_words"]("large") == "The large workload was not timed."
    assert names["is_fast"] is None
