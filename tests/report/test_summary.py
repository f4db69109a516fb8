"""The summary's rules, on runs that are made up and stored for real."""

import math
import shutil
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import mistune
import pytest
from driving import explore, open_page, overflows
from made_up import MONDAY, Folder, case, known, notebook, timed

import explore as api
from explore import Metric
from explore.batch.runner import time_again
from explore.report import markdown, site
from explore.report.changes import history
from explore.report.changes.summary import State
from explore.runs import store


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def kinds(summary):
    return [line.label for line in summary.changes]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(1.3, 1.15, ["slower"]), (1.3, 1.05, []), (0.7, 1.15, []), (1.3, 0.85, [])],
)
def test_a_second_process_confirms_only_a_move_the_same_way(folder, first, second, expected):
    folder.add(notebook(*timed(1.0)))
    moved = folder.add(notebook(*timed(first))).speed_changes
    again = store.Executed(notebook(*timed(second)))
    venue = SimpleNamespace(execute=lambda jobs, report: report(again))
    time_again(folder.last, SimpleNamespace(entries=[]), venue, moved)
    assert kinds(folder.summary()) == expected


@pytest.mark.quick
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([case()], [case()], []),
        ([case()], [case("wrong")], ["newly wrong"]),
        ([case("wrong")], [case("crash")], ["newly wrong"]),
        ([case()], [case(), case("hazard", 2)], ["newly wrong"]),
        ([case("wrong")], [case()], ["fixed"]),
        ([case("error", evidence="none")], [case("measured")], ["fixed"]),
        ([case()], [case(), case(n=2)], ["new"]),
        ([case("wrong"), case(n=2)], [case(n=2)], ["missing"]),
        ([case("wrong")], [case("skipped")], ["newly skipped"]),
        ([case()], [case("unsupported")], ["newly skipped"]),
        ([case("wrong")], [case("measured")], ["newly skipped"]),
        ([case("wrong", evidence="accelerator")], [case()], ["new"]),
        ([case(evidence="accelerator")], [case()], ["missing"]),
        ([case("measured", rel_l2=0.05)], [case("measured", rel_l2=0.06)], ["accuracy worse"]),
        ([case("measured", rel_l2=0.05)], [case("measured", rel_l2=0.052)], []),
        ([case("measured", rel_l2=0.05)], [case("measured", rel_l2=0.01)], []),
        ([case("measured", rmse=0.05)], [case("measured", rmse=math.nan)], ["accuracy worse"]),
        ([case("wrong", max_abs=math.inf)], [case("wrong", max_abs=math.inf)], []),
        ([case(rel_l2=0.0, max_ulp=0)], [case(rel_l2=1e-7, max_ulp=2)], []),
        ([case(rel_l2=1e-7, max_ulp=9)], [case(rel_l2=2e-7, max_ulp=9)], ["accuracy worse"]),
        (
            [case(snr=Metric(40, "dB", "higher"))],
            [case(snr=Metric(20, "dB", "higher"))],
            ["metric worse"],
        ),
        ([case(size=1, t=Metric(1, "s", "lower"))], [case(size=9, t=Metric(9, "s", "lower"))], []),
        ([case(ratio=4, err=0.1)], [case(ratio=9, err=0.9)], ["accuracy worse"]),
        ([case(bytes_transferred=1)], [case(bytes_transferred=9)], []),
        (timed(0.5), timed(0.65), ["slower"]),
        (timed(0.65), timed(0.5), ["faster"]),
        (timed(0.5), timed(0.55), []),
        (timed(0.5, width=0.3), timed(0.65, width=0.3), []),
        (timed(0.5, differ=1), timed(5, differ=1), []),
        (timed(0.5), timed(0.1, differ=1), ["metric worse"]),
        ([case("hazard", cause="a race")], [case("hazard", cause="overrun")], ["newly wrong"]),
        (timed(0.5), timed(5, first="other"), ["missing", "new"]),
    ],
)
def test_each_kind_of_change(folder, old, new, expected):
    folder.add(notebook(*old))
    summary = folder.add(notebook(*new))
    assert kinds(summary) == expected
    assert summary.regressed == bool(
        {"newly wrong", "accuracy worse", "metric worse", "slower"} & {*expected}
    )


def test_many_cases_with_one_cause_are_one_line_beside_what_changed(folder):
    folder.add(notebook(*(case(n=n, check=f"demo/{n % 3}") for n in range(30))))
    broken = (case("wrong", n, f"demo/{n % 3}", cause="a bad lowering") for n in range(30))
    summary = folder.add(notebook(*broken, versions={"kit": "1.1"}))
    assert [(line.subject, len(line.results)) for line in summary.changes] == [
        ("a bad lowering", 30)
    ]
    assert summary.context == {"Packages: kit 1.0 → 1.1": ["nb"]}
    assert summary.concerns[0] == "30 newly wrong"


@pytest.mark.parametrize(
    ("fields", "said"),
    [({"parameters": {"seq": 2}}, "seq 1 → 2"), ({"device": "cuda"}, "device cpu → cuda")],
)
def test_only_like_is_compared_with_like(folder, fields, said):
    folder.add(notebook(case("wrong")))
    unlike = folder.add(notebook(case(), **fields))
    assert (kinds(unlike), said in next(iter(unlike.uncompared))) == ([], True)
    assert unlike.concerns == ["1 notebook not compared with the last run"]
    assert kinds(folder.add(notebook(case()))) == ["fixed"]


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([1.0, 1.01, 0.99, 1.0, 1.3], ["slower"]),
        ([1.0, 1.25, 0.95, 1.2, 1.0, 1.3], []),
        ([1.0, 1.25, 0.95, 1.2, 1.0, 3.0], ["slower"]),
        ([0.5, 0.5, 1.0, 1.0, 1.3], ["slower"]),
    ],
)
def test_a_ratio_that_wanders_has_to_move_further(folder, ratios, expected):
    for ratio in ratios:
        summary = folder.add(notebook(*timed(ratio)))
    assert kinds(summary) == expected


def test_timings_on_other_hardware_are_not_compared(folder):
    folder.add(notebook(*timed(0.5)))
    summary = folder.add(notebook(*timed(5), threads=2))
    assert (kinds(summary), [*summary.context]) == ([], ["Speed not compared: threads 1 → 2"])


@pytest.mark.parametrize(
    ("absence", "expected"),
    [
        (notebook(status="crash"), ["missing"]),
        (notebook(case(), status="timeout"), []),
        (notebook(status="skipped", device=None), ["newly skipped"]),
        (notebook(name="other"), ["missing"]),
    ],
)
def test_an_absence_is_never_a_fix_and_does_not_reset_a_finding(folder, absence, expected):
    folder.add(notebook(case("wrong")))
    absent = folder.add(absence)
    assert (kinds(absent), bool(absent.concerns)) == (expected, True)
    back = folder.add(notebook(case("wrong")))
    assert (kinds(back), back.cards[0].findings[0].first_seen) == ([], MONDAY)


def test_a_finding_that_comes_back_is_first_seen_anew(folder):
    for verdict in ("wrong", "pass", "wrong", "skipped", "wrong"):
        summary = folder.add(notebook(case(verdict)))
    assert summary.cards[0].findings[0].first_seen == MONDAY + timedelta(days=14)


def test_a_one_off_or_another_plan_does_not_displace_the_baseline(folder):
    folder.add(notebook(case()), notebook(case(), name="other"))
    one_off = folder.add(notebook(case("wrong")), after=2, one_off=True, series=None)
    assert kinds(one_off) == ["newly wrong"]
    folder.add(notebook(case("wrong")), after=1, series="nightly")
    weekly = folder.add(notebook(case("wrong")), notebook(case(), name="other"), after=4)
    assert (kinds(weekly), [*weekly.baselines.values()]) == (["newly wrong"], [MONDAY])


def test_since(folder):
    folder.add(notebook(case("wrong", 1), case("wrong", 2)))
    folder.add(notebook(case(), case("wrong", 2)))
    folder.add(notebook(case(), case(n=2)), after=3)
    folder.add(notebook(case(), case(n=2)), after=3.99)  # cron started a little early

    def fixed(since):
        return sum(len(line.results) for line in folder.summary(since).changes)

    assert [fixed(since) for since in (None, "7d", "2w", "2026-01-05", "52w")] == [1, 1, 2, 2, 2]
    assert "the oldest is used" in folder.summary("52w").notes[0]


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([("wrong", "pass")], ["known"]),
        ([("skipped", "pass"), ("wrong", "pass")], ["known"]),
        ([("wrong", "wrong")], ["changed", "known"]),
        ([("crash", "pass")] * 2, ["changed"]),
        ([("pass", "pass"), ("wrong", "pass")], ["changed"]),
        ([("wrong", "pass")] * 3, ["expired"]),
    ],
)
def test_a_known_finding_is_quiet_until_it_changes_or_expires(folder, later, expected):
    folder.add(notebook(case(n=0), case(n=1)))
    for verdicts in [("wrong", "pass"), *later]:
        results = (case(verdict, n) for n, verdict in enumerate(verdicts))
        summary = folder.add(notebook(*results), marks=[known(expires="2026-01-26")])
    assert [line.label for line in summary.cards[0].findings] == expected
    assert bool(summary.concerns) == (expected != ["known"])


def test_only_a_new_note_takes_in_a_new_failure(folder):
    folder.add(notebook(case("wrong"), case(n=2)), marks=[known()])
    both = notebook(case("wrong"), case("crash", 2))
    assert folder.add(both, marks=[known(expires="2030-01-01")]).regressed
    assert folder.add(replace(both, parameters={"seq": 2}), marks=[known()]).concerns
    assert not folder.add(both, marks=[known(note="Both are reported.")]).concerns


def test_an_incomplete_run_does_not_swallow_a_regression(folder):
    folder.add(notebook(case("measured", rel_l2=0.001)))
    worse = notebook(case("measured", rel_l2=0.5))
    folder.add(worse, notebook(name="killed", status="pending"))
    assert "accuracy worse" in kinds(folder.add(worse))


def test_a_notebook_is_newly_skipped_once_and_left_out_even_with_no_results(folder):
    folder.add(notebook(case()), notebook(name="empty"))
    assert folder.add(notebook(status="skipped")).concerns[:2] == [
        "1 notebook left out",
        "1 newly skipped",
    ]
    assert kinds(folder.add(notebook(status="skipped"))) == []


def test_one_offs_of_two_files_with_one_name_are_not_compared(folder):
    folder.add(notebook(case("wrong"), source="old/nb.ipynb"))
    summary = folder.add(notebook(case(), source="new/nb.ipynb"), one_off=True)
    assert kinds(summary) == ["new"]


def test_a_run_that_has_lost_files_is_named_or_rendered_from_what_is_left(folder):
    folder.add(notebook(case()))
    (folder.last.folder / "run.json").rename(folder.last.folder / "index.html")
    assert "has lost its run.json" in folder.add(notebook(case())).notes[0]
    (folder.last.folder / "nb.ipynb").write_text(
        '{"cells": [{"cell_type": "code", "source": "1"}]}'
    )
    site.render_all(folder.out)
    assert "missing or damaged" in (folder.last.folder / "nb.html").read_text()


def test_a_mark_fits_only_what_it_names(folder):
    results = [case("wrong", 1), case("wrong", 2), case("wrong", True), case("wrong", check="x/b")]
    marks = [known(case={"n": "2.0"}), known(case={"n": "Yes"}), known(check="demo/typo")]
    summary = folder.add(notebook(*results), marks=marks)
    quiet = [
        r.case["n"]
        for line in summary.cards[0].findings
        if not line.attention
        for r in line.results
    ]
    assert repr(quiet) == "[2, True]"
    assert "'demo/typo' fits no finding" in summary.notes[0]


def test_gaps_and_incomplete_and_unreadable_runs_are_named(folder):
    for status in ("finished", "finished", "finished", "pending"):
        folder.add(notebook(case(), status=status))
    _, damaged, newer, _ = (path / "run.json" for path in store.run_folders(folder.out))
    damaged.write_text(damaged.read_text().replace('"finished"', "17"))
    newer.write_text('{"format": 99}')
    summary = folder.add(notebook(case("wrong")))
    assert [*summary.baselines.values()] == [MONDAY]
    gap, partial, first, second = summary.notes
    assert "no run between 2026-01-05 and 2026-01-26" in gap
    assert "incomplete: 2026-01-26" in partial
    assert "2026-01-12T0600/run.json is damaged" in first
    assert "newer than this release" in second
    with pytest.warns(UserWarning, match="Passed over"):
        frame = api.history(folder.out)
    assert frame[["notebook", "n", "verdict"]].to_numpy().tolist()[-1] == ["nb", 1, "wrong"]
    assert frame.started.dt.day.tolist() == [5, 26, 2]


def test_the_digest_is_only_a_cache(folder):
    folder.add(notebook(case("wrong"), *timed(0.5)))
    cached = history.History(folder.out).runs
    path = folder.last.folder / ".digest.json"
    for damaged in ("{", path.read_text().replace('"started"', '"startle"')):
        path.write_text(damaged)
        assert history.History(folder.out).runs == cached == [history.digest_of(folder.last)]


def test_an_older_run_that_ends_later_does_not_take_the_front_page(folder):
    folder.add(notebook(case()))
    older = folder.last
    folder.add(notebook(case()))
    site.publish(folder.last, folder.out)
    site.publish(older, folder.out)
    assert "12 January 2026" in (folder.out / "summary.md").read_text()


HOSTILE = "<img src=x onerror=window.ran=1> [a](http://b) *c* `d` _e_ \\\n\n# f"


def test_users_text_stays_text_in_markdown(folder):
    folder.add(notebook(case()))
    results = [case("wrong", HOSTILE, cause=HOSTILE)]
    made = notebook(*results, headlines=[HOSTILE], title=HOSTILE, variant=HOSTILE)
    summary = folder.add(made, marks=[known(note=HOSTILE, link="https://example.org/a)b")])
    html = mistune.create_markdown(escape=False)(markdown.to_markdown([State("weekly", summary)]))
    assert [tag for tag in ("<img", "<em", "<code", 'href="http://b') if tag in html] == []
    assert html.count("[a](http://b) *c* `d` _e_ \\ # f") == 7
    assert 'href="https://example.org/a%29b"' in html


def test_plain_text_has_the_users_words_and_no_markup(folder):
    releases = [
        notebook(
            case(verdict, "a | *b*"),
            name=f"nb-{n}",
            family="nb",
            toolchain=f"kit=={n}",
            headlines=[HOSTILE],
        )
        for n, verdict in enumerate(["pass", "wrong"])
    ]
    text = markdown.to_text(folder.add(*releases))
    assert f"\nAnswer: {' '.join(HOSTILE.split())}\n" in text
    assert "\ndemo/a n=a | *b*  pass         wrong\n" in text
    assert [mark for mark in ("**", "\n#", "runs/") if mark in text] == []


def test_diff_prints_what_the_summary_says(folder):
    for verdict in ("pass", "wrong", "pass"):
        folder.add(notebook(case(verdict)))
    assert "Fixed: demo/a, 1 case in nb (n=1: wrong → pass)" in explore(folder.root, "diff").stdout
    assert "Newly wrong: demo/a" in explore(folder.root, "diff", "2026-01-05", "2026-01-12").stdout
    assert "No change" in explore(folder.root, "diff", "--since", "14d").stdout
    assert explore(folder.root, "diff", "--since", "7 parsecs").returncode == 2


@pytest.mark.needs("chromium")
@pytest.mark.parametrize("width", [1280, 375])
def test_the_first_screen_of_a_moved_folder(folder, browser, width):
    for week in range(5):
        folder.add(notebook(case(), case(n=2), *timed(0.5 + week / 100)), after=7 + 7 * (week == 3))
    folder.add(
        notebook(case("wrong", cause=HOSTILE), *timed(0.9)), marks=[known(note=HOSTILE, check="x")]
    )
    assert explore(folder.root, "render").returncode == 0
    moved = shutil.move(folder.out, folder.root / "served é")
    page, asked = open_page(browser, moved / "index.html", width, bypass_csp=True)
    assert (asked, page.evaluate("window.ran"), overflows(page)) == ([], None, False)
    for text in (
        "Monday 16 February 2026",
        "Needs attention",
        "1 newly wrong; 1 slower; 1 missing",
    ):
        assert page.get_by_text(text).first.bounding_box()["y"] < 400
    assert page.locator(".kind").first.bounding_box()["y"] < 800
    assert page.locator(".trend g").count() == 6
    links = page.eval_on_selector_all("a", "all => all.map(a => a.href)")
    assert [link for link in links if not (moved / unquote(urlparse(link).path)).is_file()] == []
