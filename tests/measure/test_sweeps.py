import ctypes
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from driving import is_gone, wait_for

from explore import Result, compare, grid, race, sweep
from explore.running import processes, progress
from explore.running.calls import run_calls
from explore.running.processes import Isolation


def verdicts(results):
    return [result.verdict for result in results]


def test_grid_varies_the_last_axis_fastest():
    assert grid(n=range(2), op="sum", wide=[False, True])[:3] == [
        {"n": 0, "op": "sum", "wide": False},
        {"n": 0, "op": "sum", "wide": True},
        {"n": 1, "op": "sum", "wide": False},
    ]
    for axes in ({"a": range(10**4), "b": range(10**4)}, {"a": itertools.count()}):
        with pytest.raises(ValueError, match="at most 100,000 cases"):
            grid(**axes)


@pytest.mark.parametrize("isolate", [False, True])
def test_each_kind_of_return_value(isolate):
    def fn(kind, dtype):
        ones = torch.ones(2, dtype=dtype)
        return {
            "right": lambda: compare(ones, ones),
            "off": lambda: compare(ones, ones * 2),
            "figure": lambda: {"sum": ones.sum()},
            "own": lambda: Result("mine/x", {"extra": 1}, "sim", "simulated", "hazard"),
            "raises": lambda: 1 / 0,
            "exits": lambda: sys.exit(0),
            "forgets": lambda: None,
        }[kind]()

    kinds = ["right", "off", "figure", "own", "raises", "exits", "forgets"]
    results = sweep(fn, grid(kind=kinds, dtype=torch.half), check="demo/kinds", isolate=isolate)
    assert verdicts(results) == ["pass", "wrong", "measured", "hazard", "error", "error", "error"]
    assert [result.evidence for result in results[:4]] == ["cpu", "cpu", "cpu", "simulated"]
    assert results[1].metrics["max_abs"].value == 1
    assert results[2].metrics["sum"].value == 2
    assert results[3].case == {"kind": "own", "dtype": "float16", "extra": 1}
    assert "1 / 0" in results[4].artifacts["traceback"]
    assert "returned NoneType" in results[6].detail


def test_a_death_or_a_hang_is_one_cases_verdict():
    def fn(fate):
        if fate == "segfault":
            ctypes.string_at(0)
        if fate == "abort":
            os.write(2, b"Check failed: x > 0\n")
            os.abort()
        if fate == "quits":
            os._exit(0)
        if fate == "hangs":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            while True:
                ctypes.PyDLL(None).sleep(600)  # in C, holding the interpreter's lock
        return compare(1, 1)

    fates = ["segfault", "abort", "quits", "hangs", "lives"]
    results = sweep(fn, grid(fate=fates), isolate=True, timeout=3)
    assert verdicts(results) == ["crash", "crash", "crash", "timeout", "pass"]
    assert "SIGSEGV" in results[0].detail
    assert "in string_at" in results[0].artifacts["log"]
    assert "Check failed: x > 0" in results[1].artifacts["log"]
    assert "in fn" in results[3].artifacts["log"]


def test_spawned_cases_as_on_macos(tmp_path, monkeypatch):
    """Each imports the toolchain for itself, and is not charged for that."""
    source = "import os, time\nIMPORTED_BY = os.getpid()\ntime.sleep(1.2)"
    (tmp_path / "slow_toolchain.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(processes, "SPAWN", True)

    def looks():
        return os.getpid() == sys.modules["slow_toolchain"].IMPORTED_BY, os.environ["SETTING"]

    calls = [looks, os.abort, lambda: time.sleep(600), lambda: 1 / 0]
    options = {"preload": ["slow_toolchain"], "variables": {"SETTING": "on"}}
    ended = run_calls(None, calls, Isolation(jobs=4, timeout=1, **options))
    assert [outcome.ending for outcome in ended] == ["returned", "crash", "timeout", "error"]
    assert ended[0].value == (True, "on")
    assert "in <lambda>" in ended[2].log
    (reply,) = run_calls(None, [int], Isolation(preload=["not_there"]))
    assert (reply.ending, "not_there" in reply.detail) == ("error", True)


def test_what_a_case_starts_ends_with_it():
    (result,) = sweep(lambda: {"pid": subprocess.Popen(["sleep", "600"]).pid}, [{}], isolate=True)
    wait_for(lambda: is_gone(result.metrics["pid"].value))


def test_a_function_may_use_torchs_odd_modules():
    backends = torch.backends
    ops, aten, ones, add = torch.ops, torch.ops.aten, torch.ops.aten.ones, torch.ops.aten.add.Tensor

    def fn():
        return {"zero": add(ones([]), aten.neg(ops.aten.ones([]))), "on": backends.cudnn.benchmark}

    assert verdicts(sweep(fn, [{}], isolate=True)) == ["measured"]


def test_isolation_keeps_torchs_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        (result,) = sweep(lambda: {"bytes": torch.ones(1).element_size()}, [{}], timeout=60)
    finally:
        torch.set_default_dtype(torch.float32)
    assert result.metrics["bytes"].value == 8


def test_a_race_refuses_to_share_the_machine_with_its_siblings():
    def timed(n):
        return race({"a": int}, rounds=8)

    assert "jobs=1" in sweep(timed, grid(n=[1, 2]), jobs=2)[0].detail
    alone = sweep(timed, grid(n=[1, 2]), isolate=True, jobs=1, check="demo/race")
    assert [(result.check, result.verdict) for result in alone] == [("demo/race", "measured")] * 2


def test_workers_run_at_the_same_time(tmp_path):
    def meet(me):
        (tmp_path / str(me)).touch()
        wait_for(lambda: len(list(tmp_path.iterdir())) == 3, seconds=20)
        return {"pid": os.getpid()}

    results = sweep(meet, grid(me=range(3)), jobs=3)
    assert len({result.metrics["pid"].value for result in results}) == 3


def test_a_case_is_seeded_by_itself_alone():
    def draw(n):
        return {"torch": torch.rand(()), "python": random.random()}

    both = sweep(draw, grid(n=[1, 2]), isolate=True)
    assert both[1] == sweep(draw, grid(n=2), isolate=True)[0]
    assert both[0].metrics["torch"] != both[1].metrics["torch"]


def test_a_case_sees_the_callers_environment_of_the_moment(tmp_path, monkeypatch):
    def look():
        import made_just_now

        return compare([os.environ["SETTING"], made_just_now.VALUE], ["new", 5])

    sweep(lambda: {"a": 1}, [{}], isolate=True)
    (tmp_path / "made_just_now.py").write_text("VALUE = int(open('five').read())")
    (tmp_path / "five").write_text("5")
    monkeypatch.setenv("SETTING", "new")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert verdicts(sweep(look, [{}], isolate=True)) == ["pass"]


@pytest.mark.parametrize("isolate", [False, True])
def test_an_interrupt_keeps_the_finished_cases(tmp_path, isolate):
    caller = os.getpid()

    def fn(n):
        if n == 2:
            (tmp_path / "pid").write_text(str(os.getpid()))
            os.kill(caller, signal.SIGINT)
            time.sleep(600)
        return compare(n, n)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        results = sweep(fn, grid(n=range(4)), isolate=isolate, jobs=1)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert verdicts(results) == ["pass", "pass", "skipped", "skipped"]
    assert "interrupted" in results[3].detail
    if isolate:
        wait_for(lambda: is_gone((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("isolate", [pytest.param(False, marks=pytest.mark.quick), True])
def test_one_interrupt_stops_a_sweep_of_sweeps(isolate):
    """`split.check` gathers its cases as an isolated sweep does."""
    caller = os.getpid()

    def inner(outer, n):
        if (outer, n) == (1, 0):
            os.kill(caller, signal.SIGINT)
            time.sleep(600)
        return compare(n, n)

    def each(outer):
        return sweep(inner, grid(outer=outer, n=range(2)), isolate=isolate, jobs=1)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        results = sweep(each, grid(outer=range(3)))
        assert verdicts(each(1)) == ["skipped"] * 2  # by itself, it keeps its results again
    finally:
        signal.signal(signal.SIGINT, previous)
    assert verdicts(results) == ["pass"] * 2 + ["skipped"] * 3


def test_nothing_survives_a_killed_caller(tmp_path):
    script = (
        "import explore, time, pathlib\n"
        "def hang(): pathlib.Path('started').touch(); time.sleep(600)\n"
        "explore.sweep(hang, [{}], isolate=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as caller:
        wait_for((tmp_path / "started").exists)
        family = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
    assert len(family) == 3
    wait_for(lambda: all(is_gone(process.pid) for process in family))


@pytest.mark.parametrize(
    ("source", "ending", "said"),
    [("import not_there", "error", "not_there"), ("import os; os.abort()", "crash", "SIGABRT")],
)
def test_a_toolchain_that_cannot_be_imported_says_so(tmp_path, monkeypatch, source, ending, said):
    (tmp_path / f"toolchain_{ending}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    replies = run_calls(None, [int, int], Isolation(preload=[f"toolchain_{ending}"]))
    assert [(reply.ending, said in reply.detail) for reply in replies] == [(ending, True)] * 2


def test_bad_input_is_refused_before_anything_runs():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be sent to a process"):
        sweep(lambda: lock, [{}], isolate=True)
    with pytest.raises(ValueError, match=r"\(n=1\) is listed twice"):
        sweep(pytest.fail, grid(n=[1, 1]))
    with pytest.raises(TypeError, match=r"pass grid\("):
        sweep(pytest.fail, {"n": [1, 2]})
    with pytest.raises(ValueError, match="jobs must be"):
        sweep(pytest.fail, [{}], jobs=0)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_suits_a_terminal_and_a_log(monkeypatch, capsys, terminal):
    monkeypatch.setattr(progress, "monotonic", itertools.count(step=20).__next__)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    sweep(lambda n: {"n": n}, grid(n=range(2)), check="demo")
    shown = capsys.readouterr().err
    assert "demo 1/2" in shown
    assert ("\r" in shown) == terminal


def test_the_core_works_with_only_numpy_and_torch():
    absent = ["cloudpickle", "psutil", "IPython", "pydantic", "matplotlib", "click", "pandas"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import explore\n"
        "swept = explore.sweep(lambda: explore.compare(1, 1), [{}])\n"
        "explore.record(swept + explore.race({'a': int}))"
    )
    assert "1 measured, 1 pass" in subprocess.check_output(
        [sys.executable, "-c", script], text=True
    )
