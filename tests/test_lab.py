"""Real JupyterLab in Chromium, started by `make lab` in a repository of the test's own."""

import contextlib
import json
import re
import subprocess
import sys

import psutil
import pytest
from checkout import environment, make_checkout, run
from driving import is_gone, wait_for, write_notebook

from explore.batch.plans import notebooks

pytestmark = [pytest.mark.needs("chromium"), pytest.mark.needs("jupyterlab")]

PATIENCE = 240  # seconds; only a failure waits this long
FLAGS = [
    *("--no-browser", "--ip=127.0.0.1", "--port=0", "--IdentityProvider.token=test"),
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
LONG_SWEEP = """
import os, pathlib, time, explore

def slow(n):
    os.write(2, b"W0000 compiler noise\\n")
    if n == 2:
        pathlib.Path("pid").write_text(str(os.getpid()))
    time.sleep(0.3 if n < 2 else 600)
    return explore.compare(n, n)

results = explore.sweep(slow, explore.grid(n=range(5)), isolate=True, jobs=1)
"""


@contextlib.contextmanager
def make_lab(folder, home):
    """Yields the server's address. Everything that make started is ended afterwards."""
    (folder / ".venv").symlink_to(sys.prefix)
    # A kernel of the user's under the same name, which must not be the one that runs.
    (home / "data/kernels/python3").mkdir(parents=True)
    (home / "data/kernels/python3/kernel.json").write_text(json.dumps(KERNEL | {"argv": ["false"]}))
    folders = {
        "JUPYTER_CONFIG_DIR": home / "config",
        "JUPYTER_DATA_DIR": home / "data",
        "JUPYTER_RUNTIME_DIR": home / "runtime",
        "IPYTHONDIR": home / "ipython",
    }
    command = ["make", "--old-file=.venv/.installed", "lab", f"ARGS={' '.join(FLAGS)}"]

    def address():
        assert make.poll() is None, "the server ended"
        for path in (home / "runtime").glob("jpserver-*.json"):
            with contextlib.suppress(ValueError):  # half written
                return json.loads(path.read_text())["url"]
        return None

    with subprocess.Popen(command, cwd=folder, env=environment() | folders) as make:
        try:
            wait_for(address, PATIENCE)
            yield address()
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in psutil.Process(make.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def choose(page, menu, command):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    page.locator(f'.lm-Menu [data-command="{command}"]').click()


def run_all(page):
    page.get_by_text("| Idle").wait_for()
    choose(page, "Run", "runmenu:run-all")


@pytest.mark.slow
def test_a_first_session(tmp_path, browser):
    """One test, so that one server and one page serve it however the suite is shared out."""
    folder = make_checkout(tmp_path / "my clone")
    run(folder, "make", "git-filter")
    run(folder, "git", "add", "notebooks")
    (folder / "notebooks/start_here.ipynb").unlink()  # it may have outputs; git's copy has none
    run(folder, "git", "restore", "notebooks")
    write_notebook(folder / "long.ipynb", LONG_SWEEP, "results", kernelspec=KERNEL)
    page = browser.new_page(viewport={"width": 1280, "height": 1000})
    page.set_default_timeout(PATIENCE * 1000)
    with make_lab(folder, tmp_path / "home") as address, contextlib.closing(page):
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.goto(f"{address}?token=test")
        run_the_tour(page)
        filter_and_open_evidence(page)
        save_and_leave_git_clean(page, folder)
        make_a_page_in_the_terminal(page, folder)
        follow_the_report(page, address)
        page.goto(f"{address}lab/tree/long.ipynb?reset")
        interrupt_a_sweep(page, folder)


def run_the_tour(page):
    run_all(page)
    last = sum(cell.cell_type == "code" for cell in notebooks.load("start_here").document.cells)
    page.locator(".jp-InputPrompt", has_text=f"[{last}]").wait_for(state="attached")
    outputs = " ".join(page.locator(".jp-OutputArea").all_text_contents())
    assert "The stable softmax is right in 12 of 12 cases." in outputs
    assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0


def filter_and_open_evidence(page):
    naive = page.locator(".explore-results").first
    naive.scroll_into_view_if_needed()
    naive.get_by_label("Search the cases").press_sequentially("wrong float32 1000")
    row = naive.locator(".live .case")
    assert row.count() == 1
    assert "length=1000, dtype=float32, scale=100.0" in row.inner_text()
    row.locator("summary").click()
    with page.expect_download() as saved:
        row.get_by_role("button", name="Download").click()
    assert "def naive(x):" in saved.value.path().read_text()


def make_a_page_in_the_terminal(page, folder):
    """With the tour's own commands, in the terminal of the Launcher."""
    tour = "".join(cell.source for cell in notebooks.load("start_here").document.cells)
    commands = re.findall(r"(?m)^(explore (?:new|run) \S*my_kernel\S*)", tour)
    assert len(commands) == 2
    choose(page, "File", "launcher:create")
    page.locator(".jp-LauncherCard", has_text="Terminal").click()
    page.locator(".xterm-screen").click()
    page.wait_for_timeout(1000)  # what is typed before the socket opens is dropped
    page.keyboard.type(f"{' && '.join(commands)}; echo $? > status\n")
    wait_for(lambda: page.wait_for_timeout(50) or list(folder.glob("**/status")), PATIENCE)
    wait_for(lambda: (folder / "status").read_text())
    assert (folder / "status").read_text() == "0\n"


def follow_the_report(page, address):
    """In Lab's own viewer, which runs no script, and then in a tab of its own."""
    page.goto(f"{address}lab/tree/reports/index.html?reset")
    viewer = page.frame_locator(".jp-HTMLViewer iframe")
    viewer.get_by_role("link", name="my_kernel", exact=True).click()
    viewer.get_by_role("heading", name="Every case").wait_for()
    viewer.get_by_role("link", name="All runs").click()
    viewer.get_by_text("viewer cannot follow this link").wait_for()

    page.goto(f"{address}files/reports/index.html")
    page.get_by_role("link", name="All runs").click()
    page.get_by_role("link", name="UTC").click()
    page.get_by_role("link", name="my_kernel", exact=True).click()
    with page.expect_download() as saved:
        page.get_by_role("button", name="CSV").click()
    assert "my_kernel/values" in saved.value.path().read_text()
    assert page.goto(f"{address}files/Makefile").status == 403  # other files are guarded as before
    stranger = page.context.browser.new_page()
    stranger.goto(f"{address}files/reports/index.html")
    assert "/login" in stranger.url
    stranger.close()


def save_and_leave_git_clean(page, folder):
    choose(page, "File", "docmanager:save")
    path = folder / "notebooks/start_here.ipynb"
    wait_for(lambda: page.wait_for_timeout(50) or "is right in 12" in path.read_text(), PATIENCE)
    page.locator(".jp-mod-dirty").wait_for(state="detached")
    assert run(folder, "git", "diff") == ""


def interrupt_a_sweep(page, folder):
    run_all(page)
    page.get_by_text("sweep/slow 2/5").wait_for()
    assert page.locator(".jp-OutputArea progress").get_attribute("value") == "2"
    wait_for(lambda: (folder / "pid").exists() and (folder / "pid").read_text(), PATIENCE)
    choose(page, "Kernel", "kernelmenu:interrupt")
    page.get_by_text("Interrupted. What had finished is kept.").wait_for()
    page.get_by_text("3 skipped").wait_for()  # the next cell ran: the kernel is usable
    wait_for(lambda: is_gone((folder / "pid").read_text()))
    assert page.locator(".jp-OutputArea progress").count() == 0
    assert "noise" not in " ".join(page.locator(".jp-OutputArea").all_text_contents())
