"""The pages, in a real browser."""

from urllib.parse import unquote, urlparse

import nbformat
import pytest
from driving import (
    explore,
    markdown,
    newest_run,
    open_page,
    overflows,
    parameters,
    stored,
    write_notebook,
)
from looking import faint_text
from PIL import Image

pytestmark = pytest.mark.needs("chromium")

# Each would set window.ran, or fetch something, if it reached the page as markup.
MARKUP = (
    "</title></style></code>'\"><script>window.ran=1</script><img src=x onerror=window.ran=1>"
    "<svg onload=window.ran=1></svg><a href='javascript:window.ran=1'>link</a>"
    "<iframe srcdoc='<script>parent.ran=1</script>'></iframe><link rel=stylesheet href=a.css>"
    "<p style='background:url(b.png)'>styled</p><style>@import 'c.css';</style>"
    "<meta http-equiv=refresh content='0;url=d.html'>"
)
PROSE = r"""# Does it hold?

## First part

Inline $x_i^2 < y$ and $\frac{$ broken, then:

$$\begin{aligned} a &= b \\ c &= \frac{d}{2} \end{aligned}$$

![a local picture](my%20picture.png) ![a remote picture](http://127.0.0.1:9/e.png)

## First part
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    Image.new("RGB", (30, 20)).save(folder / "my picture.png")
    write_notebook(
        folder / "plain.ipynb",
        markdown(PROSE),
        "import explore, pandas, matplotlib.pyplot as plt\nfolded_away = 1",
        "cases = explore.grid(n=range(3), mode=['a_long_mode_name_%d' % i for i in range(12)])\n"
        "results = explore.sweep(lambda n, mode: explore.compare(n, 1), cases, check='demo/x')\n"
        "explore.record(results, headline=f'{len(results)} cases were tried.')",
        markdown("<details><summary>Answer</summary>\n\nForty-two.\n\n</details>"),
        "print('x' * 500); plt.plot([1, 2]); plt.show()",
        "pandas.DataFrame({'v': [1, 9]}).style.highlight_max(color='yellow')",
    )
    write_notebook(
        folder / "extras.ipynb",
        markdown(r"$\newcommand{\half}[1]{\frac{#1}{2}}\renewcommand{\R}{\mathbb{R}}$"),
        markdown('A dot <svg width="12" height="12"><circle r="6"/></svg> and <svg a=b></svg>.'),
        markdown(r"Half is $\half{x} \in \R$, but $\undefined{y}$."),
        nbformat.v4.new_raw_cell("<b>raw text</b>"),
        nbformat.v4.new_raw_cell("<b>raw HTML</b>", metadata={"format": "text/html"}),
        "import explore, multiprocessing, os\n"
        "def one(n): explore.record(explore.Result('lost', {'n': n}, '', 'cpu', 'wrong'))\n"
        "for method in ('fork', 'spawn'):\n"
        "    with multiprocessing.get_context(method).Pool(1) as pool:\n"
        "        try: pool.apply(explore.record, [explore.Result('a', {}, '', 'cpu', 'wrong')])\n"
        "        except RuntimeError as error: print(method, error)\n"
        "explore.record(explore.sweep(one, [{'n': 1}], isolate=True))",
        "print(os.path.abspath('data/x.npy'), '/elsewhere' + os.path.abspath('y'))",
        "import ipywidgets\nout = ipywidgets.Output()\ndisplay(ipywidgets.VBox([out]))",
        "with out: print('so far so good'); {}['weights']",
    )
    write_notebook(
        folder / "hostile.ipynb",
        markdown(
            f"# {MARKUP}\n\n## {MARKUP}\n\n{MARKUP} $\\text{{{MARKUP}}}$ [x](javascript:ran=1)"
        ),
        parameters("text = ''"),
        "import explore\nfrom IPython.display import *\n"
        "r = explore.Result(text, {text: text}, text, 'cpu', 'wrong',\n"
        "    {text: explore.Metric(1, text)}, text, text, {text: text})\n"
        "explore.record(r, headline=text); print(text)\n"
        "display(HTML(text), Markdown(text), Latex(text), Javascript('window.ran=1'))\n"
        'svg = \'<svg xmlns="http://www.w3.org/2000/svg" onload="window.ran=1"/>\'\n'
        "display(SVG(svg), HTML(svg))\n"
        "display({'image/png': '\" onerror=\"window.ran=1'}, raw=True,\n"
        "    metadata={'image/png': {'alt': text, 'width': text}})",
        "raise ValueError(text)",
    )
    done = explore(folder, "run", "plain", "hostile", "extras", "-p", "text", MARKUP, "--jobs", 2)
    assert done.returncode == 1, done.stderr
    run = newest_run(folder)
    return {"summary": folder / "reports/index.html"} | {
        name: run / f"{name}.html" for name in ("plain", "hostile", "extras")
    }


@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize("name", ["summary", "plain", "hostile"])
def test_a_page_is_offline_runs_no_script_and_fits(browser, site, name, width):
    # The page's own policy is switched off, so that this tests the sanitizing alone.
    page, asked = open_page(browser, site[name], width, bypass_csp=True)
    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
    page.wait_for_load_state("networkidle")
    assert asked == []
    assert page.evaluate("window.ran") is None
    assert page.locator("iframe, [onerror], [onload], [href^=javascript]").count() == 0
    assert page.locator("script:not([type='application/json'])").count() == 1  # the page's own
    assert not overflows(page)


def test_those_checks_would_catch_raw_markup(browser, tmp_path):
    (tmp_path / "raw.html").write_text(MARKUP.partition("<meta")[0])
    page, asked = open_page(browser, tmp_path / "raw.html", bypass_csp=True)
    assert page.evaluate("window.ran") == 1
    assert asked


def test_the_policy_is_a_second_line_of_defence(browser, site, tmp_path):
    planted = site["plain"].read_text().replace("<main>", "<main><script>window.ran=1</script>")
    (tmp_path / "planted.html").write_text(planted)
    assert open_page(browser, tmp_path / "planted.html")[0].evaluate("window.ran") is None


def test_users_text_is_shown_as_text(browser, site):
    page, _ = open_page(browser, site["hostile"])
    assert page.inner_text(".lead") == MARKUP
    assert page.inner_text("h1") == MARKUP
    page.locator("a.case").click()
    assert page.locator(".live .listing").inner_text() == MARKUP
    assert page.locator(".live .case b").inner_text() == MARKUP


@pytest.mark.parametrize("width", [1280, 375])
def test_the_answer_comes_first_and_the_code_is_folded(browser, site, width):
    page, _ = open_page(browser, site["plain"], width)
    answer = page.locator(".answer")
    for text in ("36 cases were tried.", "24 wrong", "12 pass", "cpu 36 cases"):
        assert text in answer.inner_text()
    assert answer.bounding_box()["y"] + answer.bounding_box()["height"] < 800
    assert "folded_away" not in page.inner_text("body")
    page.locator(".code > summary:visible").first.click()
    assert "folded_away" in page.inner_text("body")


def test_print_unfolds_the_answers_and_dark_text_has_contrast(browser, site):
    page, _ = open_page(browser, site["plain"], color_scheme="dark")
    assert faint_text(page) == []
    assert "Forty-two" not in page.inner_text("main")
    page.emulate_media(media="print")
    assert "Forty-two" in page.inner_text("main")


def test_contents_math_and_pictures(browser, site):
    page, _ = open_page(browser, site["plain"])
    assert page.locator(".contents a").all_inner_texts() == [
        "First part",
        "First part",
        "Every case",
        "What ran where",
    ]
    anchors = [
        unquote(link.get_attribute("href"))[1:] for link in page.locator(".contents a").all()
    ]
    assert anchors == page.eval_on_selector_all("main h2", "all => all.map(h => h.id)")
    assert len(set(anchors)) == 4

    assert page.locator("math mtr").count() == 2
    assert "&" not in page.locator("math[display=block]").text_content()
    above, below = (part.bounding_box() for part in page.locator("mfrac > *").all()[-2:])
    assert above["y"] < below["y"]

    local, remote, plot = page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth)")
    assert (local, remote, plot > 100) == (30, 0, True)
    highlighted = page.locator("td", has_text="9").last
    assert highlighted.evaluate("td => getComputedStyle(td).backgroundColor") == "rgb(255, 255, 0)"


def test_the_links_lead_to_the_page_and_the_executed_notebook(browser, site):
    page, _ = open_page(browser, site["summary"])
    page.get_by_role("link", name="Does it hold?").click()
    assert page.inner_text(".reproduce code") == "explore run plain.ipynb"
    target = page.get_by_text("Executed notebook").evaluate("a => a.href")
    assert unquote(urlparse(target).path) == str(site["plain"].with_suffix(".ipynb"))
    assert site["plain"].with_suffix(".ipynb").exists()


def test_raw_cells_drawings_and_macros_are_shown_or_said_to_be_left_out(browser, site):
    page, _ = open_page(browser, site["extras"])
    assert page.locator("math").text_content() == "x2∈\N{DOUBLE-STRUCK CAPITAL R}"
    assert page.locator("mfrac").count() == 1
    assert page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth)") == [12]
    text = page.inner_text("main")
    assert r"\undefined{y} [LaTeX that was not typeset]" in text
    assert "[A drawing was left out" in text
    assert "<b>raw text</b>" in text
    assert page.locator("b", has_text="raw HTML").count() == 1


def test_what_a_widget_caught_is_on_the_page_and_fails_the_notebook(browser, site):
    page, _ = open_page(browser, site["extras"])
    assert "KeyError" in page.inner_text("pre.traceback")
    assert "so far so good" in page.inner_text("main")
    entry = stored(site["summary"].parents[1])["extras"]
    assert entry["status"] == "error"
    assert "KeyError: 'weights'" in entry["failure"]["message"]


def test_record_in_another_process_raises(browser, site):
    text = open_page(browser, site["extras"])[0].inner_text("main")
    assert all(f"{how} record was called in a worker" in text for how in ("fork", "spawn"))
    (result,) = stored(site["summary"].parents[1])["extras"]["results"]
    assert (result["verdict"], "Return them" in result["detail"]) == ("error", True)


def test_paths_are_shown_from_the_project(browser, site):
    project = site["summary"].parents[1]
    text = open_page(browser, site["extras"])[0].inner_text("main")
    assert f"\ndata/x.npy /elsewhere{project}/y" in text
    assert text.count(str(project)) == 1


def test_silent_cells_are_hidden_and_figures_enlarge(browser, site):
    page, _ = open_page(browser, site["extras"])
    page.get_by_label("Show all the code").check()
    assert "ipywidgets.Output()" in page.inner_text("main")
    page, _ = open_page(browser, site["plain"], 375)
    page.locator("figure img").click()
    assert page.locator("dialog img").bounding_box()["width"] > 800
