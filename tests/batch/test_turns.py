"""Races and batch work take turns without stalling, and so do notebooks on an exclusive device."""

import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from driving import COMMAND, explore, is_gone, newest_run, stored, wait_for, write_notebook

from explore import host, quiet
from explore.batch.runner import holding

UNTIL = "import os, time\ndef until(name):\n    while not os.path.exists(name): time.sleep(0.01)\n"
RACER = "with quiet.machine_to_myself():\n    open('racing', 'w'); until('end')"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts Python on some source. It is killed at the end of the test."""
    monkeypatch.setenv("EXPLORE_LOCKS", str(tmp_path))
    started = []

    def start(source, in_batch=False):
        command = [sys.executable, "-c", f"from explore import quiet\n{UNTIL}{source}"]
        variables = os.environ | ({quiet.BATCH_VARIABLE: "1"} if in_batch else {})
        started.append(subprocess.Popen(command, cwd=tmp_path, env=variables))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize("isolated", ["", ", timeout=2"])
@pytest.mark.slow
def test_no_other_notebook_works_during_a_race_or_is_charged_for_it(tmp_path, isolated):
    write_notebook(
        tmp_path / "busy.ipynb",
        f"{UNTIL}import explore\nexplore.sweep\nuntil('ready')\n"
        "def beat(n):\n"
        "    if not os.path.exists('raced'):\n"
        "        time.sleep(0.1); print(time.time(), file=open('beats', 'a'), flush=True)\n"
        "    return {'done': 1}\n"
        f"explore.record(explore.sweep(beat, explore.grid(n=range(30)){isolated}))",
    )
    write_notebook(
        tmp_path / "timed.ipynb",
        f"{UNTIL}import explore, json\nexplore.race\nopen('ready', 'w')\nuntil('beats')\n"
        "calls = []\n"
        "def slow(): calls.append(time.time()); time.sleep(0.35 * (len(calls) > 3))\n"
        "explore.race({'slow': slow}, setup=int, rounds=8)\n"
        "open('raced', 'w').write(json.dumps(calls[3:]))",
    )
    done = explore(tmp_path, "run", "busy", "timed", "--jobs", 2)
    assert (done.returncode, "busy is waiting for its turn" in done.stderr) == (0, True)
    first, *_, last = json.loads((tmp_path / "raced").read_text())
    beats = list(map(float, (tmp_path / "beats").read_text().split()))
    assert min(beats) < first
    assert [beat for beat in beats if first < beat < last] == []
    assert {result["verdict"] for result in stored(tmp_path)["busy"]["results"]} == {"measured"}
    assert "beside other work" not in (newest_run(tmp_path) / "timed.ipynb").read_text()


@pytest.mark.quick
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["Ctrl-Z", "killed"])
def test_a_racer_that_is_suspended_or_killed_holds_nobody(tmp_path, start, number):
    racer = start(RACER)
    wait_for((tmp_path / "racing").exists)
    others = [start("quiet.give_way()", in_batch=True), start("with quiet.machine_to_myself(): 0")]
    wait_for(lambda: all(quiet.is_waiting(other.pid) for other in others))
    racer.send_signal(number)
    assert [other.wait(quiet.LONGEST_WAIT / 3) for other in others] == [0, 0]


HOLDS_A_LOCK = (
    "import fcntl\nquiet.give_way()\nlock = open('lock', 'w')\nfcntl.flock(lock, fcntl.LOCK_EX)\n"
    "open('held', 'w')\nuntil('asked')\n"
)
NEEDS_THE_LOCK = (
    "import fcntl\nuntil('held')\nopen('asked', 'w')\n"
    "with quiet.machine_to_myself(): fcntl.flock(open('lock'), fcntl.LOCK_EX)"
)


@pytest.mark.parametrize(
    "then",
    [
        "time.sleep(0.5); lock.close(); quiet.give_way()",
        "time.sleep(0.5); quiet.LONGEST_WAIT = 1; quiet.give_way(); lock.close()",
    ],
    ids=["within a step", "from one step to the next"],
)
def test_a_contestant_may_need_a_lock_that_another_kernel_holds(start, then):
    both = [start(HOLDS_A_LOCK + then, in_batch=True), start(NEEDS_THE_LOCK)]
    assert [process.wait(quiet.LONGEST_WAIT / 3) for process in both] == [0, 0]


def test_a_guard_that_is_killed_during_a_race_leaves_no_stopped_child(tmp_path, start):
    write_notebook(
        tmp_path / "n.ipynb",
        f"{UNTIL}import subprocess\nchild = subprocess.Popen(['sleep', '600'])\n"
        "open('draft', 'w').write(f'{os.getppid()} {os.getpid()} {child.pid}')\n"
        "os.rename('draft', 'pids'); until('asked'); time.sleep(0.5)",
        "until('never')",
    )
    with subprocess.Popen([*COMMAND, "run", "n"], cwd=tmp_path):
        wait_for((tmp_path / "pids").exists)
        guard, kernel, child = map(int, (tmp_path / "pids").read_text().split())
        start(f"open('asked', 'w')\n{RACER}")
        wait_for((tmp_path / "racing").exists)
        states = {psutil.Process(pid).status() for pid in (kernel, child)}
        os.kill(guard, signal.SIGKILL)
    assert psutil.STATUS_STOPPED not in states
    assert stored(tmp_path)["n"]["status"] == "crash"
    wait_for(lambda: is_gone(kernel) and is_gone(child), seconds=10)


def test_a_wait_is_shown_and_bounded_and_a_crowded_race_says_so(
    tmp_path, start, monkeypatch, capsys
):
    worker = start("quiet.give_way(); open('working', 'w'); until('never')", in_batch=True)
    wait_for((tmp_path / "working").exists)
    monkeypatch.setattr(quiet, "LONGEST_WAIT", 1)
    monkeypatch.setattr(quiet, "NOTICE_SECONDS", -1)
    (quiet.folder() / f"work-{worker.pid}").touch()
    with quiet.machine_to_myself() as warnings:
        assert f"for batch work to give way (process {worker.pid})" in capsys.readouterr().err
    assert warnings == [f"timed beside other work (process {worker.pid})"]
    assert warnings[0] in capsys.readouterr().err


def test_races_never_overlap(tmp_path, start):
    source = (
        "until('go')\nfor _ in range(20):\n"
        "    with quiet.machine_to_myself(): os.mkdir('mine'); time.sleep(0.005); os.rmdir('mine')"
    )
    racers = [start(source, in_batch) for in_batch in (False, True, True)]
    (tmp_path / "go").touch()
    assert [racer.wait() for racer in racers] == [0, 0, 0]


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [("tpu", None, True), (None, None, True), (None, "tpu", True), (None, "cpu", False)],
)
def test_a_notebook_that_may_use_a_mock_tpu_takes_its_lock(monkeypatch, first, second, waits):
    monkeypatch.setattr(host, "devices", lambda: {"tpu": "TPU v4", "cpu": "any"})
    events = []

    def run_second():
        with holding(second, events.append, lambda: False):
            events.append("second ran")

    with holding(first, pytest.fail, lambda: False):
        thread = threading.Thread(target=run_second)
        thread.start()
        wait_for(lambda: events)
        events.append("first ended")
    thread.join()
    in_turn = ["another notebook on the tpu device", "first ended", "second ran"]
    assert events == (in_turn if waits else ["second ran", "first ended"])
