"""The front page and the gate never say that all is well when it is not."""

import json
import math
import re
import shutil
import subprocess
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner
from driving import COMMAND, explore, parameters, wait_for, write_notebook
from made_up import MONDAY, Folder, case, known, notebook, timed

from explore import Metric, cli
from explore import history as stored_results
from explore.batch import runner
from explore.report import export, site
from explore.runs import store

QUIET = "Nothing needs attention"


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def headline(folder):
    """The front page's, which its Markdown must agree with."""
    (words,) = re.findall("<h1>(.*)</h1>", (folder.out / "index.html").read_text())
    assert (folder.out / "summary.md").read_text().splitlines()[2].startswith(f"**{words}")
    return words


@pytest.mark.quick
@pytest.mark.parametrize("other", [{"one_off": True, "series": None}, {"series": "toolchains"}])
def test_a_later_run_of_something_else_does_not_hide_a_plans_failure(folder, other):
    folder.publish(notebook(case()))
    folder.publish(notebook(case("wrong")))
    text = folder.publish(notebook(case(), name="other"), after=1, **other)
    assert "**Needs attention: 1 newly wrong.**" in text
    assert "- Newly wrong in nb: demo/a (1 case)" in text.partition("## ")[0]
    assert f"runs/{folder.last.id}/index.html" in (folder.out / "index.html").read_text()
    folder.publish(notebook(case()), after=6)
    assert headline(folder) == QUIET


def test_a_one_off_knows_the_plans_known_findings_for_the_same_notebook(folder):
    folder.add(notebook(case("wrong"), name="entry", source="nb"), marks=[known(entries=["entry"])])
    one_off = {"after": 1, "one_off": True, "series": None}
    assert folder.add(notebook(case("wrong")), **one_off).concerns == []
    assert folder.add(notebook(case("wrong"), name="mine"), **one_off).concerns


def test_a_second_run_in_one_period_says_what_the_first_did(folder):
    folder.add(notebook(case("measured", rel_l2=0.01), case(n=2)), notebook(name="dropped"))
    worse = notebook(case("measured", rel_l2=0.05), case("skipped", n=2))
    expected = ["1 notebook left out", "1 accuracy worse", "1 newly skipped"]
    assert folder.add(worse).concerns == folder.add(worse, after=0.1).concerns == expected
    assert folder.add(worse, after=6.9).concerns == []


def test_what_broke_since_yesterday_counts_though_it_was_broken_last_week(folder):
    for verdict, after in (("wrong", 7), ("pass", 6), ("wrong", 1)):
        summary = folder.add(notebook(case(verdict)), after=after)
    assert summary.regressed


@pytest.mark.parametrize(
    ("errors", "ratios", "expected"),
    [
        ([1.4**n for n in range(6)], [1.1**n for n in range(6)], ["accuracy worse", "slower"]),
        ([1, 1.4, 1.96, 1.96], [1, 1, 1, 1], []),  # it has stopped
        ([1, 9, 9.1, 9.2], [1, 2, 2.01, 2.02], []),  # the step was reported in its week
        ([1, 1.2, 0.9, 1.1, 1.2], [1, 1.05, 0.97, 1.02, 1.08], []),
    ],
)
def test_slow_drift(folder, errors, ratios, expected):
    for error, ratio in zip(errors, ratios, strict=True):
        summary = folder.add(notebook(case(rel_l2=error), *timed(ratio)))
    assert [line.label for line in summary.changes] == expected
    assert not expected or "from 1 to 5.38 since 2026-01-05" in summary.changes[0].example


@pytest.mark.parametrize("still_ahead", [True, False])
def test_a_run_from_a_clock_that_was_ahead_hides_nothing(folder, still_ahead):
    if still_ahead:
        folder.days = (datetime.now(UTC) - MONDAY).days
    folder.publish(notebook(case()), after=30)
    if still_ahead:
        failing = store.create(folder.out, None, folder.last.series, [], [notebook(case("wrong"))])
        assert failing.stamped_later == [folder.last.id]
        replace(failing, stamped_later=[]).save()  # the time of its file is enough
    else:
        folder.add(notebook(case("wrong")), after=-23, stamped_later=[folder.last.id])
    site.render_all(folder.out)
    text = (folder.out / "summary.md").read_text()
    assert ("1 newly wrong" in text, "Fixed" in text, "clock was ahead" in text) == (
        True,
        False,
        True,
    )


@pytest.mark.parametrize("cache", ["kept", "lost"])
def test_a_damaged_newest_run_is_no_all_clear_and_no_baseline(folder, cache):
    folder.publish(notebook(case()))
    older = folder.last.id
    folder.publish(notebook(case()))
    (folder.last.folder / "run.json").write_text("{")
    if cache == "lost":
        (folder.last.folder / ".digest.json").unlink()
    site.render_all(folder.out)
    assert headline(folder) == "Needs attention"
    refused = CliRunner().invoke(cli.main, ["export", "--out", str(folder.out)])
    assert (refused.exit_code, refused.stdout, older in refused.stderr) == (2, "", True)
    assert "is damaged" in next(iter(folder.add(notebook(case())).uncompared))
    assert folder.add(notebook(case())).concerns == []


def test_a_run_without_pages_is_no_all_clear(folder):
    folder.publish(notebook(case()))
    folder.add(notebook(case("wrong")))
    folder.publish(notebook(case(), name="other"), after=1, one_off=True)
    assert "has no pages yet" in (folder.out / "index.html").read_text()
    assert headline(folder) == "Needs attention"


def test_a_crash_week_and_the_week_after(folder):
    folder.publish(notebook(case(), case(n=2)))
    text = folder.publish(notebook(case(), status="crash", headlines=["Right in 1 of 1."]))
    assert "1 of 1 notebook did not finish (nb)" in text
    assert "Partial answer, from before it stopped: Right in 1 of 1." in text
    assert set(re.findall(r"\(runs/(.*?)/", text)) == {folder.last.id}
    assert "Partial answer" in (folder.last.folder / "nb.html").read_text()
    whole = notebook(case(), case(n=2))
    assert "Recovered: it finishes again (nb)" in folder.publish(whole)
    assert "Recovered" not in folder.publish(whole)


@pytest.mark.parametrize(
    ("results", "concern"),
    [
        ([], "no result was recorded"),
        (
            [case("unsupported"), case("skipped", 2), case("measured", 3, size=4)],
            "no case was judged",
        ),
        ([case("measured", rel_l2=0.0), case("measured", 2, rmse=math.nan)], "no case was judged"),
        (timed(0.5, differ=1), "no case was judged"),
    ],
)
def test_a_run_that_judged_nothing_is_no_all_clear(folder, results, concern):
    assert folder.add(notebook(*results)).concerns == [concern]


def test_a_fix_and_the_shelf_life_open_the_summary_and_changes_precede_one_offs(folder):
    folder.publish(notebook(case("wrong", cause="a bad lowering")))
    folder.publish(notebook(case()))
    opening = folder.publish(notebook(case()), after=1, one_off=True).partition("## ")[0]
    assert "- Fixed in nb: a bad lowering (1 case)" in opening
    assert "out of date after Tuesday 20 January 2026" in opening
    page = (folder.out / "index.html").read_text()
    assert '"kind">fixed<' in page.partition("</header>")[0]
    assert page.index("hanges since") < page.index("One-off runs")


def test_a_plan_that_has_stopped_running_gives_its_own_shelf_life(folder):
    folder.publish(notebook(case()), series="stopped")
    text = folder.publish(notebook(case()), after=46)
    (line,) = (line for line in text.splitlines() if "Plan stopped" in line)
    assert "out of date after Tuesday 13 January 2026" in line


def test_an_idle_accelerator_is_named_with_its_fix(folder):
    host = notebook().host | {
        "name": "h",
        "devices": {"cuda": "H100"},
        "idle": {"cuda": "Run: pip install x"},
    }
    folder.publish(
        notebook(case(), host=host), notebook(case(evidence="accelerator"), name="b", host=host)
    )
    pages = [folder.out / "index.html", *(folder.last.folder / f"{n}.html" for n in ("nb", "b"))]
    sentence = "The cuda device (H100) on h sat idle. Run: pip install x"
    assert [page.read_text().count(sentence) for page in pages] == [1, 1, 0]


@pytest.mark.slow
def test_the_gate_in_a_moved_checkout_and_a_killed_run(tmp_path):
    check = (
        "import explore, time\n"
        "if data.read_text() == 'hang': open('hanging', 'w'); time.sleep(600)\n"
        "explore.record(explore.Result('demo/a', {}, 'python', 'cpu', data.read_text()))"
    )
    first, moved = tmp_path / "first", tmp_path / "deeper/second"
    write_notebook(
        first / "n.ipynb", parameters("from pathlib import Path\ndata = Path('x')"), check
    )
    (first / "plan.yaml").write_text("notebooks:\n- notebook: n\n  parameters: {data: verdict}")
    (first / "verdict").write_text("pass")
    gate = ["run", "-f", "plan.yaml", "--fail-on", "regression"]
    assert explore(first, *gate).returncode == 0
    shutil.copytree(first, moved)

    (moved / "verdict").write_text("wrong")
    done = explore(moved, *gate)
    assert (done.returncode, "1 newly wrong" in done.stdout) == (1, True)

    (first / "verdict").write_text("hang")
    with subprocess.Popen([*COMMAND, *gate], cwd=first) as killed:
        wait_for((first / "hanging").exists)
        killed.kill()
    page = (first / "reports/index.html").read_text()
    assert (QUIET in page, "is still running, or was killed" in page) == (False, True)

    (first / "verdict").write_text("wrong")
    (store.run_folders(first / "reports")[0] / "run.json").write_text("")
    done = explore(first, *gate)
    assert (done.returncode, "run.json is damaged" in done.stdout) == (1, True)


def test_a_long_plan_that_is_killed_keeps_every_notebook_that_ended(folder):
    names = [f"n{index}" for index in range(30)]
    folder.add(*(notebook(name=name, status="pending") for name in names))

    class Dying:
        def execute(self, jobs, report):
            for name in names[:25]:
                report(store.Executed(notebook(case("wrong"), name=name)))
            raise SystemError

    with pytest.raises(SystemError):
        runner.fill(folder.last, [], Dying(), lambda *_: None)
    assert len(store.load(folder.last.folder).results) == 25
    assert "25 findings not marked as known" in site.publish(folder.last, folder.out)[0].concerns
    folder.last.save()
    written = json.loads((folder.last.folder / "run.json").read_text())["notebooks"]
    assert sum(len(each["results"]) for each in written) == 25
    assert not (folder.last.folder / "ended").exists()


@pytest.mark.parametrize("most_cells", [10**9, 0])
def test_history_holds_what_to_frame_does_however_it_is_packed(folder, monkeypatch, most_cells):
    import pandas

    monkeypatch.setattr(export, "_MOST_PLAIN_CELLS", most_cells)
    rare = case("wrong", "x", cause="c", n_=1, time=Metric(2.0, "s", interval=(1, 3)))
    clash = replace(case(error=1), case={"error": True, "backend": 0.5})
    folder.add(notebook(rare, clash, *(case(n=n, error=n / 7) for n in range(9))))
    frame, expected = stored_results(folder.out).iloc[:, 5:], folder.last.results.to_frame()
    if most_cells:
        pandas.testing.assert_frame_equal(frame, expected)
    else:
        assert (frame.verdict.dtype, "Sparse" in str(frame.time.dtype)) == ("category", True)
        assert frame.to_csv() == expected.to_csv()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["-r", "label", "a b"], "exactly as typed"),
        (["-y", "{n: 5, sizes: [1, 2]}"], "-p NAME=VALUE"),
        (["-k", "python3"], "python -m explore run"),
        (["--cwd=data"], "its own folder"),
        (["-f", "parameters.yaml"], "-p NAME=VALUE"),
        (["executed.ipynb"], "--out"),
    ],
)
def test_papermills_flags_get_their_equivalent(tmp_path, monkeypatch, flags, advice):
    monkeypatch.chdir(tmp_path)
    write_notebook(tmp_path / "n.ipynb", parameters("n = 1"))
    (tmp_path / "parameters.yaml").write_text("n: 5\nsizes:\n- 1\n- 2")
    done = CliRunner().invoke(cli.main, ["run", "n.ipynb", *flags])
    assert (done.exit_code, advice in done.stderr) == (2, True), done.stderr
