"""Cells of the notebook, run out of order as in JupyterLab, give no stale answer."""

import pytest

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


@pytest.mark.needs("transformers")
def test_the_verdict_on_the_models_comes_with_their_results(run, capsys):
    run("def on()")
    run("architectures = [")
    for model, faults in [("phimoe", "phimoe ("), ("llama", "none")]:
        run("def diagnose_architecture", models=[model])
        headline = capsys.readouterr().out.partition("\n")[0]
        assert headline.startswith(f"The rotary layers of {model}:")
        assert f"Wrong: {faults}" in headline
