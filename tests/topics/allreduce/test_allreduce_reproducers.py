"""Each finding's script shows it again, and stops doing so when its cause is gone."""

import runpy
import subprocess
import sys
from dataclasses import replace

import pytest
from allreduce_cases import written
from hypothesis import given
from hypothesis import strategies as st

from explore.measure.reproducers import literals
from explore.topics import allreduce
from explore.topics.allreduce import compiler

pytestmark = pytest.mark.needs("tvm")


@pytest.fixture
def run(tmp_path):
    def run(text):
        (tmp_path / "script.py").write_text(text, encoding="utf-8")
        return runpy.run_path(str(tmp_path / "script.py"))

    return run


def test_tvm_s_race_in_a_new_process_with_its_source_from_tvm_alone(tmp_path, run):
    kernel = allreduce.generate((1, 1, 48), "sum", "cuda")
    values, hazards = allreduce.check(kernel, executors="simulator")
    text = hazards.artifacts["reproducer"]
    assert "reproducer" not in values.artifacts
    assert f"apache-tvm {compiler.load_tvm().__version__}" in text
    (tmp_path / "race.py").write_text(text)
    done = subprocess.run([sys.executable, "race.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "AssertionError: line 69: thread 0 reads red_buf0_ptr[8]" in done.stderr
    assert run(text.partition("from explore")[0])["source"] == kernel.source

    fixed = allreduce.mend(kernel).source
    run(text.replace("print(source)", f"source = {fixed!r}"))


@pytest.mark.parametrize(
    ("kernel", "options", "verdicts"),
    [
        (lambda: allreduce.generate((1, 1, 512), "sum", "metal"), {"lanes": 16}, {"wrong"}),
        (lambda: written("B[t] = A[t + 1]; // ''' \\ é"), {"seed": 3}, {"wrong", "hazard"}),
        (lambda: written("for (;;);"), {"max_steps": 20}, {"timeout"}),
        (lambda: written("B[t] = absent;"), {"executors": "nvrtc"}, {"error"}),
    ],
)
def test_each_verdict_comes_again_with_the_same_detail(kernel, options, verdicts, run):
    results = allreduce.check(kernel(), **{"executors": "simulator"} | options)
    if "skipped" in results.counts():
        pytest.skip(results[0].detail)
    assert set(results.counts()) - {"pass"} == verdicts
    for result in (result for result in results if result.verdict != "pass"):
        with pytest.raises(AssertionError) as shown:
            run(result.artifacts["reproducer"])
        assert str(shown.value) == result.detail


def test_an_edit_is_carried_as_text_and_not_generated_again(run):
    kernel = allreduce.generate((1, 1, 8), "sum", "cuda")
    edited = replace(kernel, source=kernel.source.replace("] + t0", "] - t0"))
    text = allreduce.check(edited, executors="simulator")[0].artifacts["reproducer"]
    assert "import tvm" not in text
    with pytest.raises(AssertionError, match=", expected "):
        run(text)


def test_a_failure_of_tvm_itself(monkeypatch, run):
    monkeypatch.setattr(compiler.load_tvm(), "compile", lambda *_: 1 / 0)
    (alone,) = allreduce.sweep([(1, 1, 2)], ops="sum", targets="cuda")
    assert "import allreduce" not in alone.artifacts["reproducer"]
    with pytest.raises(ZeroDivisionError):
        run(alone.artifacts["reproducer"])
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run(allreduce.check_metal_callback()[1].artifacts["reproducer"])


@given(st.text(st.sampled_from("'\"\\\n\r\0 aé{}")))
def test_any_text_stays_text(text):
    assert eval(literals.block(text)) == text
