"""From the front page to a case, its evidence and its history, in a real browser."""

import re
from dataclasses import replace
from urllib.parse import unquote, urlparse

import pytest
from driving import open_page, overflows
from made_up import Folder, case, known, notebook

from explore import Result, grid

pytestmark = pytest.mark.needs("chromium")

SOURCE = "__global__ void kernel(float* buffer) {\n" + "".join(
    f"  buffer[{line}] = buffer[{line} + 8];\n" for line in range(2, 90)
)
READERS = {
    "desk": {"width": 1280},
    "phone in the dark": {"width": 375, "color_scheme": "dark"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Ten weeks of a sweep with one known race, and of an error that doubles in the last."""
    folder = Folder(tmp_path_factory.mktemp("site"))
    script = "open('src/kernel.cu')\n" * 900
    race = Result(
        *("demo/hazards", {"d1": 1, "d2": 1, "d3": 48}, "simulator", "simulated", "hazard"),
        detail="line 69: thread 0 reads what thread 8 wrote on line 68",
        cause="a data race",
        artifacts={"source": SOURCE, "reproducer": script},
    )
    cases = grid(d1=[1, 4], d2=[4, 32], d3=[4, 32], op=["sum", "max"], target=["cuda", "opencl"])
    passes = [Result("demo/values", each, "python", "cpu", "pass") for each in cases]
    modes = grid(functionalization=[True, False], mode=["lazy", "eager", "compile", "trace", "jit"])
    views = [
        replace(case("pass" if each["functionalization"] else "wrong"), case=each) for each in modes
    ]
    for week in range(10):
        error = case("measured", rel_l2=0.02 if week == 9 else 0.01)
        folder.publish(
            notebook(race, *passes, error, versions={"kit": "1.1" if week > 5 else "1.0"}),
            notebook(*views, name="views"),
            marks=[known()],
            project=str(folder.root),
        )
    folder.script = script
    return folder


@pytest.mark.parametrize("reader", READERS)
def test_a_race_with_its_lines_and_its_reproducer_in_two_clicks(browser, folder, reader):
    page, _ = open_page(browser, folder.out / "index.html", **READERS[reader])
    page.get_by_role("link", name="a data race").click()
    marks = page.locator(".live mark")
    marks.first.wait_for()
    assert marks.all_text_contents() == [SOURCE.splitlines(True)[n - 1] for n in (68, 69)]
    assert 0 < marks.last.bounding_box()["y"] < 800
    assert page.locator(".live .listing .k").first.inner_text() == "__global__"
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download").click()
    assert saved.value.path().read_text() == folder.script

    page.get_by_label("Search the cases").fill("(4, 4, 32) sum OpenCL")
    (found,) = page.locator(".live .case").all_inner_texts()
    assert found.startswith("pass demo/values d1=4, d2=4, d3=32, op=sum, target=opencl")
    assert not overflows(page)
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (background == "rgb(255, 255, 255)") == (reader == "desk")


@pytest.mark.parametrize("reader", READERS)
def test_a_change_leads_to_its_chart_and_a_point_to_its_run(browser, folder, reader):
    page, _ = open_page(browser, folder.out / "index.html", **READERS[reader])
    page.get_by_role("link", name="History").click()
    chart = page.get_by_role("img", name="rel_l2 in 10 runs")
    chart.wait_for()
    points = chart.locator("circle")
    heights = points.evaluate_all("all => all.map(point => +point.getAttribute('cy'))")
    assert len(set(heights[:9])) == 1
    assert heights[9] < heights[8]
    assert points.last.text_content() == "2026-03-09: measured, rel_l2 0.02"
    assert page.inner_text(".history li") == "v1, 2026-02-16: kit 1.0 → 1.1"
    assert not overflows(page)
    points.nth(3).click()
    page.get_by_text("rel_l2 0.01").first.wait_for(state="attached")
    assert "2026-01-26" in page.url
    assert 0 <= page.get_by_text("This is an old run.").bounding_box()["y"] < 800


def test_the_runs_link_to_each_other_and_no_link_is_dead(browser, folder):
    page, _ = open_page(browser, folder.out / "index.html")
    page.get_by_role("link", name="All runs").click()
    page.get_by_role("link", name="Monday 2 March").click()
    page.get_by_role("link", name="Next run").click()
    page.wait_for_url(f"**/{folder.last.id}/index.html")
    assert page.locator(".old, [rel=next]").count() == 0
    assert page.locator("[rel=prev]").count() == 1
    for path in [*folder.out.glob("*.html"), *folder.last.folder.glob("*.html")]:
        page.goto(path.as_uri())
        for link in page.eval_on_selector_all("a[href]", "all => all.map(a => a.href)"):
            assert link.startswith("https") or (path / unquote(urlparse(link).path)).is_file()
    for path in (folder.out / "summary.md", folder.last.folder / "summary.md"):
        assert "](" not in path.read_text().partition("## ")[0]
        for file, anchor in re.findall(r"\]\((?!https)([^#)]+)#?(.*?)\)", path.read_text()):
            assert not anchor or f'id="{anchor}"' in (path.parent / file).read_text()


def test_on_a_phone_every_column_of_a_matrix_is_in_view(browser, folder):
    page, _ = open_page(browser, folder.last.folder / "views.html", 375)
    boxes = [chip.bounding_box() for chip in page.locator(".matrix .wrong").all()]
    assert len(boxes) == 5
    assert all(box["width"] > 20 and box["x"] + box["width"] <= 375 for box in boxes)
    page.locator(".matrix .wrong").last.click()
    assert "functionalization=False, mode=jit" in page.inner_text(".live .case[open]")


def test_without_scripts_and_in_print_the_findings_are_there(browser, folder):
    path = folder.last.folder / "nb.html"
    page, _ = open_page(browser, path, java_script_enabled=False)
    page.locator(".finding > summary").click()
    assert page.locator("mark:visible").count() == 2

    page, _ = open_page(browser, path, 700)
    page.emulate_media(media="print")
    assert "buffer[69] = buffer[69 + 8];" in page.locator(".plain").inner_text()
    weight = "chip => +getComputedStyle(chip).fontWeight"
    hazard, passed = (page.locator(f".chip.{name}").first for name in ("hazard", "pass"))
    assert hazard.evaluate(weight) > passed.evaluate(weight)
    assert not overflows(page)
    assert page.pdf().startswith(b"%PDF")
