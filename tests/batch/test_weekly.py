"""Plans from end to end, side by side, and cut short at every stage."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from driving import (
    COMMAND,
    RECORD_ONE,
    explore,
    newest_run,
    parameters,
    stored,
    warm_python,
    write_notebook,
)

from explore.runs import store


def test_a_plan_with_a_matrix_gates_on_a_regression(tmp_path):
    check = "lambda: explore.compare(n, int(open('right').read()))"
    record = f"import explore\nexplore.record(explore.sweep({check}, [{{}}], check='demo/n'))"
    write_notebook(tmp_path / "n.ipynb", parameters("n = 0"), record)
    (tmp_path / "plan.yaml").write_text("notebooks:\n- notebook: n\n  matrix: {n: [1, 2]}")

    def run(right, gate):
        (tmp_path / "right").write_text(right)
        return explore(tmp_path, "run", "-f", "plan.yaml", "--fail-on", gate)

    assert run("1", "regression").returncode == 0
    second = run("2", "regression")
    assert (second.returncode, "1 newly wrong" in second.stdout) == (1, True)
    assert "[2/2]" in second.stderr
    link = (
        rf"\*\*Newly wrong\*\*: \[demo/n\]\(runs/{newest_run(tmp_path).name}/n-n_1.html\S*#(.*?)\)"
    )
    anchor = re.search(link, (tmp_path / "reports/summary.md").read_text())[1]
    assert f'id="{anchor}"' in (newest_run(tmp_path) / "n-n_1.html").read_text()
    assert second.stdout.endswith(f"Report: reports/runs/{newest_run(tmp_path).name}/index.html\n")
    assert run("2", "attention").returncode == 1
    unlike = ["--device", "cpu", "--since", newest_run(tmp_path), "--fail-on", "regression"]
    blind = explore(tmp_path, "run", "-f", "plan.yaml", "n-n_2", *unlike, "--out", "elsewhere")
    assert (blind.returncode, "Not compared" in blind.stdout) == (1, True)

    pages = {path: path.read_text() for path in (tmp_path / "reports").rglob("*.html")}
    for path in pages:
        path.unlink()
    absent = "import sys; sys.modules.update(dict.fromkeys(['torch', 'numpy', 'pandas']))"
    script = f"{absent}; from explore.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, "render"], cwd=tmp_path, check=True)
    assert {path: path.read_text() for path in pages} == pages


def test_a_slowdown_is_reported_only_if_a_fresh_process_sees_it_too(tmp_path):
    source = """
import explore, pathlib
queue = pathlib.Path("ratios")
ratio, *rest = queue.read_text().split()
queue.write_text(" ".join(rest))
metrics = {"ratio": explore.Metric(float(ratio), "x", "lower")}
case = {"contestant": "ours", "api_key": "Zk3vQ9xW7pL2mN8rT5yB4cD6"}
explore.record(explore.Result("demo/race", case, "python", "cpu", "measured", metrics))
"""
    write_notebook(tmp_path / "n.ipynb", source)
    (tmp_path / "ratios").write_text("2  3 2.02  3.1 3")
    runs = [explore(tmp_path, "run", "n.ipynb", "--fail-on", "regression") for _ in range(3)]
    assert [done.returncode for done in runs] == [0, 0, 1], runs[-1].stderr
    assert (tmp_path / "ratios").read_text() == ""
    summary = (newest_run(tmp_path) / "summary.md").read_text()
    assert "2.02 → 3 times its baseline (+49%), confirmed in a fresh process" in summary
    assert "Zk3vQ9" not in (newest_run(tmp_path) / "run.json").read_text()


def test_the_longest_goes_first_and_the_cores_are_shared_out(tmp_path):
    report = (
        "import os, explore.host\n"
        "line = f\"{name} {explore.host.cores()} {os.environ.get('OMP_NUM_THREADS')}\\n\"\n"
        "with open('log', 'a') as log: log.write(line)"
    )
    write_notebook(tmp_path / "short.ipynb", f"name = 'short'\n{report}")
    write_notebook(tmp_path / "long.ipynb", f"name = 'long'\n{report}")
    plain = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    explore(tmp_path, "run", "short", "long", env=plain | {"EXPLORE_CORES": "6"})
    assert sorted((tmp_path / "log").read_text().splitlines()) == ["long 3 3", "short 3 3"]

    path = newest_run(tmp_path) / "run.json"
    data = json.loads(path.read_text())
    data["notebooks"][1]["seconds"] = 1000
    path.write_text(json.dumps(data))
    explore(tmp_path, "run", "short", "long", "--jobs", 1)
    assert (tmp_path / "log").read_text().split()[6::3] == ["long", "short"]


def test_a_racer_that_is_killed_leaves_nothing_waiting(tmp_path):
    dies = "import os\nexplore.race({'a': lambda: 'EXPLORE_RACING' in os.environ and os.abort()})"
    waits = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\ntime.sleep(1)"
    write_notebook(tmp_path / "dies.ipynb", "import explore; explore.race; open('go', 'w')", dies)
    write_notebook(tmp_path / "waits.ipynb", waits)
    explore(tmp_path, "run", "dies", "waits", "--jobs", 2, "--timeout", 60)
    assert [entry["status"] for entry in stored(tmp_path).values()] == ["crash", "finished"]


def test_two_runs_at_once_both_survive(tmp_path):
    meet = "import os, time\nopen(f'{os.getpid()}.here', 'w')\n" + (
        "while sum(name.endswith('.here') for name in os.listdir()) < 2: time.sleep(0.01)"
    )
    write_notebook(tmp_path / "n.ipynb", RECORD_ONE, meet)
    both = [subprocess.Popen([*COMMAND, "run", "n"], cwd=tmp_path) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    runs = [store.load(folder) for folder in store.run_folders(tmp_path / "reports")]
    assert [len(run.results) for run in runs] == [1, 1]
    newest = max(runs, key=lambda run: run.started)
    assert f"Run {newest.id}" in (tmp_path / "reports/index.html").read_text()


# Every file is flushed to disk exactly once, so counting those calls visits each stage of a run.
FAULTY = """
import os, signal, sys
from explore.cli import main
fault, left, fsync = sys.argv.pop(1), int(sys.argv.pop(1)), os.fsync
def failing(descriptor):
    global left
    if (left := left - 1) >= 0:
        return fsync(descriptor)
    os.ftruncate(descriptor, 10)
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise OSError(28, "No space left on device")
os.fsync = failing
main()
"""


@pytest.mark.parametrize("fault", ["kill", "full disk"])
@pytest.mark.slow
def test_a_fault_at_each_stage_loses_nothing(tmp_path, fault):
    write_notebook(tmp_path / "n.ipynb", RECORD_ONE)
    assert explore(tmp_path, "run", "n", "--out", "before").returncode == 0
    earlier = {
        path.relative_to(tmp_path / "before"): path.read_bytes()
        for path in tmp_path.glob("before/runs/*/*")
        if path.suffix != ".html"  # its pages gain a link to the next run
    }
    kept = []
    for stage in itertools.count():
        out = shutil.copytree(tmp_path / "before", tmp_path / f"stage {stage}")
        done = warm_python(tmp_path, FAULTY, fault, stage, "run", "n", "--out", out)
        assert "Traceback" not in done.stderr
        assert {path: (out / path).read_bytes() for path in earlier} == earlier
        assert all(page.read_text().rstrip().endswith("</html>") for page in out.rglob("*.html"))
        assert "Evidence: 1 cpu" in (out / "summary.md").read_text()
        for run in map(store.load, store.run_folders(out)[1:]):
            assert run.complete == bool(run.results)
            kept.append(run.complete)
        if done.returncode == 0:
            break
        assert fault == "kill" or "No space left" in done.stderr
    assert stage > 8
    assert (kept[0], kept[-1], kept) == (False, True, sorted(kept))
