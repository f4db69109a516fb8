import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from explore import Metric, Result, Results, grid, record
from explore.errors import InputError
from explore.results.verdicts import VERDICTS


def result(verdict="pass", check="demo/a", metrics=None, detail="", **case):
    return Result(check, case, "python", "cpu", verdict, metrics or {}, detail)


numbers = st.floats() | st.integers()
plain = numbers | st.text() | st.booleans() | st.none() | st.sampled_from(["NaN", "Infinity"])
metrics = st.builds(
    Metric,
    numbers,
    st.text(),
    st.sampled_from(["lower", "higher", None]),
    st.none() | st.tuples(numbers, numbers),
)
results = st.builds(
    Result,
    st.text(),
    st.dictionaries(st.text(), plain, max_size=3),
    st.text(),
    st.just("cpu"),
    st.sampled_from(VERDICTS),
    st.dictionaries(st.text(), metrics, max_size=3),
    st.text(),
    st.none() | st.text(),
    st.dictionaries(st.text(), st.text(), max_size=2),
)


@given(st.lists(results, max_size=3))
def test_anything_saved_is_strict_json_and_loads_the_same(tmp_path_factory, saved):
    path = tmp_path_factory.getbasetemp() / "results.json"
    Results(saved).save(path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    # Through repr, where NaN equals NaN and 1 differs from 1.0 and True.
    assert [repr(vars(r)) for r in Results.load(path)] == [repr(vars(r)) for r in saved]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 1, "resu', "Unterminated"),
        ("[1, 2]", "missing or malformed"),
        ('{"format": 1, "results": [{"check": "a"}]}', "missing or malformed"),
        ('{"format": 2, "results": []}', "newer than this release"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, text, cause):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        Results.load(tmp_path / "r.json")


def test_case_values_become_stable_names():
    made = result(a=torch.bfloat16, b=np.float32, c=(2, np.int64(3)), d=math.sin, e=np.float64(0.5))
    assert made.case == {"a": "bfloat16", "b": "float32", "c": "(2, 3)", "d": "sin", "e": 0.5}
    for unstable in (object(), torch.ones(3), {"a": 1}):
        with pytest.raises(TypeError, match="Case value 'x'"):
            result(x=unstable)


def test_mistakes_name_their_cause():
    with pytest.raises(ValueError, match="Did you mean 'pass'"):
        result("passed")
    with pytest.raises(TypeError, match="Metric 'err'"):
        result(metrics={"err": "small"})
    with pytest.raises(KeyError, match="Did you mean 'verdict'"):
        Results([result()]).where(verdct="pass")


def test_selecting_and_counting():
    with pytest.raises(ValueError, match="Did you mean 'wrong'"):
        Results([result()]).where(verdict="Wrong")
    both = Results([result(n=1), result("wrong", n=2)]) + Results([result(n=3)])
    assert list(both.counts().items()) == [("wrong", 1), ("pass", 2)]
    assert both.where(verdict="pass", n=3) == both[2:]


def test_where_takes_several_values_a_test_and_metrics():
    results = Results(
        [
            result(n=0, shape=(2, 8), op=math.sin, metrics={"error": 0.5}),
            result("wrong", n=1, shape=(2,), op=math.cos, metrics={"error": math.nan}),
            result("crash", n=2, shape=8, op=math.cos, backend="own"),
        ]
    )

    def chosen(*test, **wanted):
        return [r.case["n"] for r in results.where(*test, **wanted)]

    assert chosen(verdict=["wrong", "crash"]) == chosen(verdict=("wrong", "crash")) == [1, 2]
    assert chosen(n=range(2)) == chosen(n={0, 1}) == chosen(n=lambda n: n < 2) == [0, 1]
    assert chosen(shape=(2, 8)) == [0]
    assert chosen(shape=[(2, 8), (2,)]) == [0, 1]
    assert chosen(op=math.sin) == chosen(op=lambda name: "i" in name) == [0]
    assert chosen(op=math.tan) == chosen(n=[]) == chosen(cause=lambda c: "x" in c) == []
    assert chosen(error=lambda error: error > 0.1) == chosen(error=0.5) == [0]
    assert chosen(error=math.isnan) == chosen(error=math.nan) == [1]
    assert chosen(**{"case.backend": "own"}) == chosen(lambda r: not r.metrics, op="cos") == [2]
    with pytest.raises(ValueError, match="Did you mean 'simulated'"):
        results.where(evidence=["cpu", "simulation"])
    with pytest.raises(TypeError, match=r"where\(verdict='wrong'\)"):
        results.where("wrong")


def test_a_frame_loses_no_column_to_a_clash():
    time = Metric(2.0, "s", interval=(1.0, 3.0))
    clash = Result("a", {"backend": "x", "time": 7}, "python", "cpu", "pass", {"time": time})
    row = Results([clash]).to_frame().iloc[0]
    assert (row["backend"], row["case.backend"], row["time"]) == ("python", "x", 7)
    assert (row["metric.time"], row["time.low"], row["time.high"]) == (2.0, 1.0, 3.0)


def test_times_read_in_their_own_unit():
    assert str(Metric(0.00123, "s", interval=(0.001, 0.002))) == "1.23 ms [1, 2]"
    assert str(Metric(24480)) == "24,480"
    assert str(Metric(math.nan, "s")) == "nan s"


def test_a_table_puts_failures_first_and_keeps_text_as_text():
    html = Results([result(detail="fine"), result("crash", detail="<b>boom</b>")])._repr_html_()
    assert html.index("&lt;b&gt;boom") < html.index("fine")


def test_many_results_become_a_matrix():
    many = Results(
        result("wrong" if c == {"m": 3, "n": 1} else "pass", **c)
        for c in grid(m=range(30), n=[0, 1])
    )
    matrix = many._repr_html_().partition("<tbody>")[2].partition("</tbody>")[0]
    rows = matrix.split("</tr>")[:-1]
    assert len(rows) == 30
    assert [index for index, row in enumerate(rows) if ">wrong<" in row] == [3]
    assert rows[3].index(">pass<") < rows[3].index(">wrong<")


def test_a_long_table_is_folded_and_its_findings_are_not():
    html = Results(result("measured" if n else "error", n=n) for n in range(40))._repr_html_()
    assert "<details open><summary>Findings, with their evidence (1)" in html
    assert "<details><summary>Other cases (39)" in html


def test_record_prints_outside_a_notebook_and_refuses_duplicates(capsys):
    record([result(n=1), result(n=True)], headline="It holds.")
    assert capsys.readouterr().out.startswith("It holds.\nResults: 2 pass")
    with pytest.raises(ValueError, match=r"demo/a \(m=2, n=1\) on python is recorded twice"):
        record([result(n=1, m=2), result(m=2, n=1)])


def test_a_reproducer_is_saved_whole(tmp_path):
    script = "print('é')\n" * 5000
    wrong = Result("demo/a", {"n": 1}, "python", "cpu", "wrong", artifacts={"reproducer": script})
    assert wrong.save_reproducer(tmp_path / "new/bug.py").read_text() == script
    with pytest.raises(ValueError, match="is a folder"):
        wrong.save_reproducer(tmp_path)
    with pytest.raises(ValueError, match=r"demo/a \(n=1\) has no reproducer"):
        Result("demo/a", {"n": 1}, "python", "cpu", "pass").save_reproducer(tmp_path / "none.py")
