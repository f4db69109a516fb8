"""`explore doctor`, `explore new`, and results that were saved on another host."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from driving import explore, markdown, newest_run, open_page, stored, write_notebook

from explore import Result, Results, hardware, packages
from explore.batch import included
from explore.batch.plans import notebooks
from explore.errors import InputError


def test_doctor_says_what_is_in_the_way_and_how_to_remove_it(tmp_path, monkeypatch):
    (tmp_path / "probes.py").write_text(
        "from os import abort as dies\n"
        "def fine(): print('noise')\n"
        "def old(): return 'The driver is old.'"
    )
    parts = [
        {"does": "add", "requires": ["numpy"], "probe": "probes:fine"},
        {"does": "compile", "probe": "probes:old"},
        {"does": "launch", "probe": "probes:dies"},
        {"does": "subtract", "probe": "probes:moved_away"},
        {"does": "train", "device": "neuron", "requires": ["no-such-kit"]},
    ]
    write_notebook(tmp_path / "a.ipynb", explore={"devices": ["neuron", "cpu"], "parts": parts})
    write_notebook(tmp_path / "b.ipynb", explore={"requires": ["no-such-kit"], "extra": "tvm"})
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    said = " ".join(explore(tmp_path, "doctor", "a", "b").stdout.split())
    assert "a: a can run on cpu can add cannot compile. The driver is old." in said
    assert "cannot launch. Trying it ended in a crash: the process was killed by SIGABRT" in said
    assert "may subtract. Its probe, probes:moved_away, raised AttributeError" in said
    pip = f"{shlex.quote(sys.executable)} -m pip install"
    assert f"It needs a neuron device. Not installed: no-such-kit. Run: {pip} no-such-kit" in said
    assert f"b: b cannot run. Not installed: no-such-kit. Run: {pip} " in said
    assert f"torch {packages.find('torch').version}" in said


@pytest.mark.parametrize(
    ("origin", "spelled"),
    [
        ({"url": "{clone}", "dir_info": {"editable": True}}, ["--editable", "{path}[xla]"]),
        ({"url": "{clone}", "dir_info": {}}, ["{path}[xla]"]),
        ({"url": "{clone}/gone.whl", "archive_info": {}}, ["accel-explore[xla]==7"]),
        (
            {
                "url": "https://example.invalid/x.git",
                "vcs_info": {"vcs": "git", "commit_id": "ab1"},
            },
            ["accel-explore[xla] @ git+https://example.invalid/x.git@ab1"],
        ),
    ],
)
def test_an_extra_is_installed_from_where_explore_came_from(tmp_path, monkeypatch, origin, spelled):
    clone, info = tmp_path / "my clone", tmp_path / "accel_explore-7.dist-info"
    for file in (clone / "pyproject.toml", info / "METADATA"):
        file.parent.mkdir()
        file.write_text("Name: accel-explore\nVersion: 7\n")
    (info / "direct_url.json").write_text(json.dumps(origin).replace("{clone}", clone.as_uri()))
    monkeypatch.syspath_prepend(tmp_path)
    words = shlex.split(packages.install_command([], "xla"))
    assert words[4:] == [word.format(path=clone) for word in spelled]


@pytest.mark.needs("chromium")
def test_a_new_notebook_runs_with_no_edit_and_can_be_linked_to(tmp_path, browser):
    (tmp_path / "notebooks").mkdir()
    command = explore(tmp_path, "new", "my tiles").stdout.partition("To run it: explore")[2]
    write_notebook(
        tmp_path / "notebooks/a.ipynb", markdown("[on](my%20tiles.ipynb) [off](b.ipynb)")
    )
    template = (tmp_path / "notebooks/my tiles.ipynb").read_text()
    (tmp_path / "broken.ipynb").write_text(template.replace("return (x * x).sum(-1)", "1 / 0"))
    assert explore(tmp_path, *shlex.split(command), "notebooks/a", "broken").returncode == 0
    broken = stored(tmp_path)["broken"]
    assert broken["headlines"] == ["The kernel is right in 0 of 9 cases."]
    assert {result["verdict"] for result in broken["results"]} == {"error"}
    results = stored(tmp_path)["my_tiles"]["results"]
    assert {(result["check"], result["verdict"]) for result in results} == {
        ("my_tiles/values", "pass")
    }
    page, _ = open_page(browser, newest_run(tmp_path) / "a.html")
    assert page.get_by_text("off", exact=True).get_attribute("href") is None
    page.get_by_role("link", name="on", exact=True).click()
    assert page.locator(".lead").inner_text() == "The kernel is right in 9 of 9 cases."
    assert "wrong" in page.locator("main").inner_text()  # the planted fault
    assert page.locator("img[alt^='The largest error']").count() == 1


def test_new_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert notebooks.load(str(notebooks.create("größe.ipynb"))).title.startswith("größe:")
    Path("größe.ipynb").write_text("mine")
    for name, said in {
        "größe": "exists",
        "Split_vs_slice": "already",
        'a"b': "no name",
        "": "no name",
    }.items():
        with pytest.raises(InputError, match=said):
            notebooks.create(name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_hardware_command_needs_no_jupyter_and_its_file_joins_a_report(tmp_path):
    absent = [
        "IPython",
        "jupyter_client",
        "nbformat",
        "matplotlib",
        "pydantic",
        "click",
    ]
    absent += ["safetensors", "pycparser", "tvm", "jax", "torch_xla", "psutil", "yaml"]
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    bare = {
        "PYTHONPATH": f"{tmp_path / 'bare'}:{Path(hardware.__file__).parents[1]}",
        "CUDA_VISIBLE_DEVICES": "",
        "PATH": os.defpath,  # a system PoCL calls the linker
    }
    command = [sys.executable, "-m", "explore.hardware", "h100.json"]
    done = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    saved = Results.load(tmp_path / "h100.json")
    assert {(result.verdict, result.evidence) for result in saved} == {("skipped", "none")}
    assert len({result.check.partition("/")[0] for result in saved}) == 5

    data = json.loads((tmp_path / "h100.json").read_text())
    data["host"]["name"], data["versions"]["torch"] = "<gpu-7>", "9.9"
    (tmp_path / "h100.json").write_text(json.dumps(data), encoding="utf-8-sig")
    write_notebook(tmp_path / "n.ipynb", "pass")
    assert explore(tmp_path, "run", "n", "--include", "h100.json").returncode == 0
    assert len(stored(tmp_path)["h100"]["results"]) == len(saved)
    page = (newest_run(tmp_path) / "h100.html").read_text()
    assert all(text in page for text in ("&lt;gpu-7&gt;", "torch 9.9", "did not execute these"))


def test_a_topic_that_dies_keeps_what_it_had_found(tmp_path, monkeypatch):
    (tmp_path / "dying.py").write_text(
        "import os, explore\ndef checks():\n"
        "    yield explore.Result('fp8/first', {}, 'cuda', 'accelerator', 'pass')\n    os.abort()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert hardware.main([str(tmp_path / "a.json"), "--topic", "split", "--also", "dying"]) == 1
    *_, first, death = Results.load(tmp_path / "a.json")
    assert (first.verdict, death.verdict, "SIGABRT" in death.detail) == ("pass", "crash", True)


def test_plain_saved_results_can_be_included_and_nothing_else(tmp_path):
    one, path = Result("demo/a", {}, "cuda", "accelerator", "wrong"), tmp_path / "n.json"
    Results([one]).save(path)
    (execution,) = included.read_all([path, path], taken=["N"])
    assert (execution.name, execution.host["name"]) == ("n-2", "an unrecorded host")
    Results([one, one]).save(path)
    with pytest.raises(InputError, match="Duplicate"):
        included.read_all([path], [])
    for text in ("[]", "", '{"format": 1, "results": [], "host": 3}'):
        path.write_text(text)
        with pytest.raises(InputError, match=r"n\.json"):
            included.read_all([path], [])
