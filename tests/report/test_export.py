"""Against `samples/format_1`, a run as the first release stored it. Never regenerate it."""

import csv
import io
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from driving import explore

from explore import Results
from explore.report.changes.history import load_run
from explore.report.site import publish

SAMPLE = Path(__file__).parent / "samples" / "format_1"


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(SAMPLE / "run", tmp_path / "reports/runs/2026-01-05T060000.000Z-abcd")
    return tmp_path


def test_a_stored_run_opens_whole(folder):
    run = load_run(folder / "reports", None)
    assert [execution.status for execution in run.notebooks] == ["error"]
    assert (run.series.name, run.series.url) == ("weekly", "https://example.org/reports")
    assert (run.known[0].case, run.notebooks[0].variant) == ({"n": "4"}, "n=4")
    assert run.results[0].case == {"n": 4, "amax": math.inf, "label": "=1+1"}
    assert math.isnan(run.results[0].metrics["error"].value)
    assert run.results[0].metrics["time"].interval == (0.25, 0.75)
    assert list(map(repr, Results.load(SAMPLE / "results.json"))) == list(map(repr, run.results))
    assert "It is wrong." in publish(run, folder / "reports")[1].read_text()
    assert "what went wrong" in (run.folder / "sample-n_4.html").read_text()


def test_json(folder):
    done = explore(folder, "export")
    (row,) = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (row["notebook"], row["check"], row["verdict"]) == ("sample-n_4", "demo/a", "wrong")
    assert row["metrics"]["error"]["value"] == "NaN"
    stored = json.loads((SAMPLE / "run/run.json").read_text())["notebooks"][0]
    assert row["host"] == stored["host"]["name"]
    assert row["versions"]["python"] == stored["versions"]["python"]
    assert "sample-n_4 did not finish" in done.stderr


def test_csv_keeps_text_as_text_and_numbers_as_numbers(folder):
    (row,) = csv.DictReader(
        io.StringIO(explore(folder, "export", "2026-01", "--format", "csv").stdout)
    )
    assert (row["label"], row["shift"], row["time.high"]) == ("'=1+1", "-2", "0.75")
    assert row["detail"] == 'naïve, "quoted"\nand long'


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade explore"),
    ],
)
def test_an_unreadable_run_is_named(folder, damage, said):
    (path,) = folder.glob("reports/runs/*/run.json")
    path.write_text(damage(path.read_text()))
    done = explore(folder, "export")
    assert (done.returncode, said in done.stderr, done.stdout) == (2, True, "")


def test_a_run_that_is_not_there(folder):
    assert "no run '1999'" in explore(folder, "export", "1999").stderr
    assert "no runs in elsewhere" in explore(folder, "export", "--out", "elsewhere").stderr


def test_list_shows_parameters_with_their_comments(tmp_path):
    listed = " ".join(explore(tmp_path, "list").stdout.split())
    assert "split_vs_slice: Is split safe on torch-xla?" in listed
    assert "seq: PositiveInt = 128 tokens in each" in listed


@pytest.mark.parametrize("arguments", [["--help"], ["export"]])
def test_light_commands_import_nothing_heavy(folder, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "explore", *arguments]
    trace = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "pandas", "numpy", "nbformat"}
