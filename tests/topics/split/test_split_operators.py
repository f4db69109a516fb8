"""The survey of operators and the fuzzer, on the real torch-xla 2.9.0, and their shared parts."""

import os
import random
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from explore import packages
from explore.errors import InputError
from explore.running.calls import run_calls
from explore.topics import split
from explore.topics.split.cases import Settings
from explore.topics.split.operators import findings, fuzzer, op_survey
from explore.topics.split.operators.known_bugs import KNOWN_BUGS
from explore.topics.split.operators.snippets import Snippet, counting, shrink

pytestmark = pytest.mark.needs("torch_xla")

CPU = Settings("CPU")
# Verdicts with functionalization on. After an upgrade, a difference may be an upstream fix.
EXPECTED = {
    "amax": "wrong",
    "nn.functional.elu": "wrong",
    "diagonal": "wrong",  # only in the sample of its known bug
    "norm.inf": "wrong",
    "count_nonzero": "wrong",
    "repeat": "error",
    "add": "pass",
    "eye": "pass",  # a factory, which has to be told the device
    "new_ones": "pass",  # its first sample makes an empty tensor, which proves nothing
    "tensor_split": "pass",  # its indices have to stay on the CPU
    "topk": "pass",
    "svd": "measured",  # the signs of singular vectors are arbitrary
    "randn": "measured",
    "lgamma": "unsupported",  # it falls back to the CPU
    "bitwise_and": "skipped",  # not for floats
}


@pytest.fixture(scope="module")
def survey():
    return split.survey_ops(EXPECTED, functionalization=True, samples=1, device="cpu")


@pytest.mark.needs("expecttest")
def test_each_kind_of_ending_has_its_verdict(survey):
    assert {result.case["op"]: result.verdict for result in survey} == EXPECTED
    assert list(survey[0].case) == ["op", "dtype", "functionalization", "mode"]
    assert "fell back to the CPU" in survey.where(op="lgamma")[0].detail


@pytest.mark.needs("expecttest")
def test_a_finding_is_shrunk_and_its_script_fails_on_plain_torch_xla(survey):
    (amax,) = survey.where(op="amax")
    assert amax.artifacts["program"].startswith("x = torch.tensor([1.0, 2.0])")
    assert (amax.cause, amax.artifacts["right"]) == ("amax: wrong shape", "output: float32[] 2")
    (norm,) = survey.where(op="norm.inf")
    script = norm.artifacts["reproducer"]
    assert len(script.splitlines()) <= 25 and "explore" not in script
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "are not close" in done.stderr


@pytest.mark.needs("expecttest")
def test_bad_arguments_and_a_missing_package(monkeypatch):
    for options, said in [
        ({"ops": "amaxx"}, "Did you mean 'amax'"),
        ({"ops": []}, "one or several OpInfo names"),
        ({"dtypes": "fp32"}, "Unknown dtype 'fp32'"),
        ({"samples": 0}, "samples must be a whole number"),
    ]:
        with pytest.raises(InputError, match=said):
            split.survey_ops(**options)
    with pytest.raises(InputError, match="programs must be a whole number"):
        split.fuzz(0)
    monkeypatch.setattr(packages, "find", lambda name, path=None: name != "expecttest")
    (result,) = split.survey_ops("amax", dtypes=torch.bfloat16, functionalization=True)
    assert (result.verdict, "pip install expecttest" in result.detail) == ("skipped", True)


def in_one_process(calls, timeout):
    return run_calls(None, calls, Settings("CPU", timeout).isolation(), batches=[range(len(calls))])


def as_cases(snippets):
    (case,) = CPU.cases("test", "lazy", True)
    return [(snippet, case) for snippet in snippets]


def judged(*snippets):
    return findings.judge("", as_cases(snippets), CPU)


def confirmed(*snippets):
    trials = judged(*snippets)
    return trials, findings.confirm([t for t in trials if t.symptom], lambda t: t.symptom, CPU)


def test_each_known_bug_fails_and_each_workaround_is_right():
    (on, off) = CPU.cases("known", "lazy", (True, False))
    only_off = ("split", "as_strided", "nn.functional.rrelu", "quantile", "nanquantile", "std")
    loud = {"repeat": "error", "roll": "crash", "nn.functional.nll_loss": "crash"}
    work, wanted = [], []
    for bug in KNOWN_BUGS:
        case = off if bug.where.startswith(only_off) and "scatter" not in bug.where else on
        work += [(bug.sample(), case)]
        wanted += [(bug.call, loud.get(bug.where, "wrong"))]
        if bug.instead:
            work += [(bug.workaround(), case)]
            wanted += [(bug.call, "pass")]
    trials = findings.judge("", work, CPU)
    assert [
        (w, t.result.detail)
        for w, t in zip(wanted, trials, strict=True)
        if w[1] != t.result.verdict
    ] == []


@pytest.mark.needs("expecttest")
def test_a_wrong_gradient_is_a_finding_of_the_backward_pass(survey):
    (elu,) = survey.where(op="nn.functional.elu")
    assert (elu.cause, elu.detail[:20]) == ("elu: wrong gradient", "in the backward pass")
    assert "backward(" in elu.artifacts["reproducer"] and "expm1" in elu.artifacts["workaround"]
    assert "x.abs().min()" in survey.where(op="norm.inf")[0].artifacts["workaround"]


@pytest.mark.needs("expecttest")
def test_the_bugs_are_shown_once_each_and_their_text_stays_text(survey):
    (amax,) = survey.where(op="amax")
    marked_up = replace(amax, case=amax.case | {"op": "<script>"})
    shown = split.show_bugs([*survey, marked_up])
    assert repr(shown).startswith("elu: wrong gradient")
    assert repr(shown).splitlines().count("amax: wrong shape (amax, <script>)") == 1
    assert "<script>" not in shown._repr_html_() and "x.max()  # in place of" in shown._repr_html_()


def test_a_crash_is_one_cases_verdict_and_is_shrunk():
    empty = Snippet("return torch.roll(x, shifts=1, dims=0)", {"x": torch.zeros(0, 3)})
    trials, (crash,) = confirmed(empty, Snippet("return x + 1", {"x": counting((2,))}))
    assert [trial.result.verdict for trial in trials] == ["crash", "pass"]
    assert (crash.verdict, "([0" in crash.artifacts["reproducer"]) == ("crash", True)


def test_a_failure_that_needs_an_earlier_case_is_no_finding():
    x = {"x": counting((2,))}
    spoils = Snippet("torch.spoiled = x.is_xla\nreturn x", x)
    suffers = Snippet("return x + (x.is_xla and hasattr(torch, 'spoiled'))", x)
    trials, (alone,) = confirmed(spoils, suffers)
    assert (trials[1].result.verdict, alone.verdict) == ("wrong", "measured")
    assert "but not alone" in alone.detail


def test_lost_precision_is_not_wrong_and_a_lost_value_is():
    x = {"x": torch.linspace(1, 2, 100)}
    tiny = {"x": torch.full((64,), torch.finfo().tiny, dtype=torch.bfloat16)}
    trials = judged(
        Snippet("return x * (1 + 1e-4 * x.is_xla)", x),
        Snippet("return x + (x == 2) * 0.01 * x.is_xla", x),
        Snippet("return x.where(x != 2, torch.nan) if x.is_xla else x", x),
        # XLA flushes the quotient to -0, and the CPU's remainder overflows where fp64's does not.
        Snippet("return x // -3", tiny),
        Snippet("return torch.fmod(torch.full_like(x, 8), x)", tiny),
    )
    verdicts = [trial.result.verdict for trial in trials]
    assert verdicts == ["measured", "wrong", "wrong", "measured", "measured"]


@pytest.mark.quick
def test_a_shared_process_is_replaced_only_when_a_call_ends_it():
    batch = [os.getpid, lambda: 1 / 0, os.getpid, os.abort, os.getpid, lambda: time.sleep(60), int]
    answers = in_one_process(batch, timeout=1)
    failures = [None if answer.ending == "returned" else answer.ending for answer in answers]
    assert failures == [None, "error", None, "crash", None, "timeout", None]
    assert answers[0].value == answers[2].value != answers[4].value


def test_the_flag_never_changes_beside_a_live_tensor():
    def case(functionalization, keep):
        from explore.topics.split.worker import xla

        xla.configure(functionalization, "CPU")
        torch.kept = torch.ones(1).to("xla") if keep else None
        return os.getpid()

    batch = [lambda: case(True, False), lambda: case(False, True), lambda: case(True, False)]
    first, second, third = (a.value for a in in_one_process(batch, 60))
    assert first == second != third


def test_the_fuzzer_finds_the_split_and_the_write_to_a_copy():
    results = split.fuzz(3, device="cpu")
    found = {r.cause: r for r in results.where(verdict="wrong")}
    by_split, by_copy = found["split: wrong values"], found["contiguous, write: wrong values"]
    assert (by_split.case["functionalization"], by_copy.case["functionalization"]) == (False, True)
    assert by_split.artifacts["program"].count("\n    ") == 2  # the split, and the return
    assert results.where(program=1, functionalization=True)[0].verdict == "pass"


@pytest.mark.quick
@settings(max_examples=50)
@given(st.integers(0, 10**6))
def test_a_generated_program_is_seeded_and_runs_on_the_cpu(seed):
    snippet = fuzzer.generate(random.Random(seed))
    assert str(snippet) == str(fuzzer.generate(random.Random(seed)))
    exec(str(snippet), variables := {})
    assert len(variables["program"](*snippet.inputs.values())) >= 2


@pytest.mark.quick
def test_shrinking_keeps_only_what_the_failure_needs():
    body = "a = x.t()\nb = a.clone()\na.add_(1)\nc = b.diagonal()\nreturn a, b, c"
    small = shrink(
        Snippet(body, {"x": torch.rand(4, 6, 6)}),
        lambda s: "diagonal" in s.body and "return c" in s.body and s.inputs["x"].ndim > 1,
    )
    assert small.body == "c = x.diagonal()\nreturn c"
    assert small.inputs["x"].tolist() == [[1, 2], [3, 4]]


def test_an_op_that_returns_unwritten_memory_never_passes_by_luck():
    (case,) = CPU.cases("ops", "lazy", True)
    lucky = case.ran_on("cpu").result("pass", metrics={"cpu_fallbacks": 0})
    for op, verdict in (("empty_permuted", "measured"), ("new_empty", "measured"), ("exp", "pass")):
        named = case.having(op=op)
        assert op_survey._summary(named, [lucky], []).verdict == verdict
