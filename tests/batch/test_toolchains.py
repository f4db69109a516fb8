"""Other releases of a toolchain, on tiny wheels through the real pip."""

import importlib.metadata
import shlex
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from driving import explore, newest_run, open_page, overflows, stored, write_notebook
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.version import Version
from wheels import use_only, write_wheel

from explore import cli, packages
from explore.batch.plans.plan import Options, make_plan
from explore.batch.plans.plan_file import read_plan
from explore.batch.toolchains import installers, spec
from explore.batch.toolchains.environments import cached, environment
from explore.errors import InputError

RECORDS = (
    "import explore, kit\n"
    "verdicts = {'sum': kit.VERDICT, 'max': 'pass'}\n"
    "explore.record(explore.Result('kit/ops', {'op': op}, 'kit', 'cpu', verdict) "
    "for op, verdict in verdicts.items())"
)


@pytest.fixture
def index(tmp_path, monkeypatch):
    folder = tmp_path / "an index"
    write_wheel(folder, "kit", "1.0", "VERDICT = 'pass'")
    write_wheel(folder, "kit", "1.1", "VERDICT = 'pass'")
    write_wheel(folder, "kit", "1.2", "raise ImportError('a broken release')")
    write_wheel(folder, "kit", "1.3", "VERDICT = 'pass'", python=">=3.99")
    write_wheel(folder, "kit", "1.4", "VERDICT = 'pass'")
    write_wheel(folder, "kit", "1.5", "VERDICT = 'unsupported'")
    write_wheel(folder, "kit", "1.6", "VERDICT = 'wrong'")
    use_only(folder, tmp_path / "a cache", monkeypatch)
    write_notebook(tmp_path / "n.ipynb", RECORDS, explore={"requires": ["kit"]})
    return folder


def build(*typed):
    return environment(tuple(map(spec.parse, typed)), lambda _: None)


def ask(built, expression):
    script = f"import importlib; print({expression})"
    return subprocess.check_output([built.python, "-c", script], text=True).strip()


@pytest.mark.needs("chromium")
def test_a_plan_sets_versions_side_by_side(index, tmp_path, browser):
    (tmp_path / "p.yaml").write_text(
        "notebooks:\n- notebook: n\n  toolchain: {kit: [1.0, 1.3, latest]}"
    )
    done = explore(tmp_path, "run", "-f", "p.yaml")
    old, too_new, latest = stored(tmp_path).values()
    assert (done.returncode, too_new["status"]) == (1, "error")
    assert "needs another Python" in too_new["failure"]["message"]
    assert [each["versions"]["kit"] for each in (old, latest)] == ["1.0", "1.6"]
    assert latest["versions"]["numpy"] == importlib.metadata.version("numpy")
    assert old["command"] == "explore run n.ipynb --toolchain kit==1.0"
    assert not packages.find("kit")
    assert [each.label for each in cached()] == ["kit==1.0", "kit==1.6"]

    text = (tmp_path / "reports/summary.md").read_text()
    assert "| case | kit 1.0 | kit 1.3 | kit latest (1.6) |" in text
    assert "| kit/ops op=sum | pass | not recorded | wrong |" in text
    assert "in 1 of 2 cases" in text
    page, _ = open_page(browser, tmp_path / "reports/index.html", 375)
    assert not overflows(page)
    page.locator(".versions").first.get_by_text("wrong").click()
    assert "n-kit_latest.html#case-" in page.url
    assert "op=sum" in page.inner_text(".live .case[open]")


@pytest.mark.slow
def test_a_trial_of_another_release_is_compared_with_the_last_plain_run(index, tmp_path):
    write_notebook(tmp_path / "n.ipynb", RECORDS)
    (tmp_path / "kit.py").write_text("VERDICT = 'pass'")
    explore(tmp_path, "run", "n")
    (tmp_path / "kit.py").unlink()
    assert "1 newly wrong" in explore(tmp_path, "run", "n", "--toolchain", "kit==1.6").stdout
    explore(tmp_path, "run", "n", "--toolchain", "kit==1.0")
    assert "No change" in (tmp_path / "reports/summary.md").read_text()


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        (["kit==9"], "Cannot install kit==9"),
        (["kit==1.3"], "needs another Python"),
        (["kit>7"], "newest release of kit for this Python is 1.6"),
        (["xla-gpo==1"], "Did you mean 'xla-gpu'"),
        (["needy==1"], "absent-part"),
        (["needy==2", "kit==1.0"], r"requested kit==1.0; needy 2 depends on kit>=1.4"),
    ],
)
def test_what_cannot_be_installed_says_why_and_leaves_nothing(index, typed, said):
    write_wheel(index, "needy", "1", needs=["absent-part"])
    write_wheel(index, "needy", "2", needs=["kit>=1.4"])
    with pytest.raises(InputError, match=said), build(*typed):
        pass
    assert cached() == []


def test_on_the_command_line_that_is_bad_input_and_starts_no_run(index, tmp_path):
    done = explore(tmp_path, "run", "n", "--toolchain", "kit==9")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert not (tmp_path / "reports").exists()


def test_only_what_the_main_environment_lacks_is_installed(index):
    needs = ["numpy>=1", "kit<1.2", "toolz>=99", "absent-part; extra == 'docs'"]
    write_wheel(index, "needy", "1", needs=needs)
    write_wheel(index, "toolz", "99")
    with build("needy==1") as built:
        assert packages.in_folder(built.path[0]) == {"needy": "1", "kit": "1.1", "toolz": "99"}
        assert ask(built, "importlib.import_module('toolz').__version__") == "99"
    assert importlib.metadata.version("toolz") != "99"


def test_a_cached_environment_takes_in_what_the_main_one_has_lost(index, tmp_path, monkeypatch):
    write_wheel(index, "needy", "1", needs=["kit"])
    shutil.unpack_archive(write_wheel(tmp_path, "kit", "0.5"), tmp_path / "site", "zip")
    sites = [*site.getsitepackages(), str(tmp_path / "site")]
    monkeypatch.setattr(site, "getsitepackages", lambda: sites)
    with build("needy==1") as built:
        assert packages.in_folder(built.path[0]) == {"needy": "1"}
    shutil.rmtree(tmp_path / "site")
    with build("needy==1") as built:
        assert packages.in_folder(built.path[0]) == {"needy": "1", "kit": "1.6"}


def test_tvm_gets_the_ffi_that_it_was_built_against_unless_another_is_named(index):
    write_wheel(index, "apache_tvm", "0.1", needs=["apache-tvm-ffi>=0.0.1"])
    for version in ("0.0.1", "0.0.2"):
        write_wheel(index, "apache_tvm_ffi", version)
    with build("tvm==0.1") as plain, build("tvm==0.1", "apache-tvm-ffi==0.0.2") as chosen:
        found = [packages.find("apache-tvm-ffi", built.path).version for built in (plain, chosen)]
    assert found == ["0.0.1", "0.0.2"]


def test_no_other_copy_passes_for_the_release_that_was_asked_for(index, tmp_path, monkeypatch):
    (tmp_path / "build").mkdir()
    (tmp_path / "build/kit.py").write_text("__version__, VERDICT = '0.dev', 'pass'")
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path / "build"), *sys.path]))
    pip = "assert 'toolchains' in (where := get_ipython().getoutput('command -v pip'))[0], where"
    write_notebook(tmp_path / "n.ipynb", RECORDS, pip)
    write_notebook(tmp_path / "hides.ipynb", "import sys; sys.path.insert(0, 'build')", RECORDS)
    explore(tmp_path, "run", "n", "hides", "--toolchain", "kit==1.6")
    plain, hides = stored(tmp_path).values()
    assert (plain["status"], plain["results"][0]["verdict"]) == ("finished", "wrong")
    assert (hides["status"], hides["results"]) == ("error", [])
    assert "kit 1.6, but the kernel had 0.dev" in hides["failure"]["message"]


def test_a_wheel_brings_its_torch_and_the_dependencies_that_it_links_to(index, tmp_path):
    linked = write_wheel(tmp_path / "elsewhere", "kit", "9")
    write_wheel(index, "torch", "0.8.3")
    fix = write_wheel(tmp_path, "torch_xla", "0.8.0+fix", needs=[f"kit @ {linked.as_uri()}"])
    with build(fix.as_uri()) as built:
        assert packages.in_folder(built.path[0]) == {
            "torch-xla": "0.8.0+fix",
            "torch": "0.8.3",
            "kit": "9",
        }


@pytest.mark.parametrize("typed", ["latest", "0.10.2", "src", "./absent", "kit==1; os_name=='a'"])
def test_what_is_not_meant_as_a_package_never_reaches_an_index(tmp_path, typed):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/pyproject.toml").touch()
    with pytest.raises(InputError):
        spec.parse(typed, tmp_path)


@pytest.mark.parametrize(
    ("lines", "variants"),
    [
        ("toolchain: [installed, kit==1]", ["installed", "kit==1"]),
        ("toolchain: {kit: [Installed, 1]}", ["installed", "kit==1"]),
        ("toolchain: null", [""]),
        ("toolchain:", [""]),
        ("matrix: {toolchain: [kit==1, base==3]}", ["base==2 + kit==1", "base==3"]),
    ],
)
def test_an_entrys_toolchains_over_the_plans(tmp_path, lines, variants):
    write_notebook(tmp_path / "n.ipynb")
    (tmp_path / "p.yaml").write_text(f"toolchain: base==2\nnotebooks:\n- notebook: n\n  {lines}")
    entries = read_plan(tmp_path / "p.yaml", (), Options()).entries
    assert [entry.variant for entry in entries] == variants
    assert (
        read_plan(tmp_path / "p.yaml", [entries[-1].name], Options()).entries[0].variant
        == variants[-1]
    )
    (replaced,) = read_plan(tmp_path / "p.yaml", (), Options(toolchains=["kit==7"])).entries
    assert (replaced.name, replaced.variant) == ("n", "kit==7")


def test_a_wheel_rebuilt_under_the_same_name_is_installed_again(index, tmp_path):
    for verdict in ("wrong", "pass"):
        wheel = write_wheel(tmp_path / "my fix", "kit", "1.6", f"VERDICT = {verdict!r}")
        with build(str(wheel)) as built:
            assert ask(built, "importlib.import_module('kit').VERDICT") == verdict
    wheel.write_bytes(wheel.read_bytes()[:100])
    with pytest.raises(InputError, match="damaged or incomplete"), build(str(wheel)):
        pass


def test_the_cache_works_offline_mends_itself_and_spares_what_is_in_use(
    index, tmp_path, monkeypatch
):
    with build("kit==1.0"), build("kit==1.1"):
        pass
    first, second = cached()
    (second.folder / "toolchain.json").unlink()  # as after a kill half way
    (second.folder / "bin/python").unlink()
    with build("kit==1.1") as built:
        assert ask(built, "importlib.import_module('kit').__version__") == "1.1"

    monkeypatch.setattr(installers, "_pip", None)
    with build("kit==1.0"):
        assert "kit==1.1" in explore(tmp_path, "cache").stdout
        assert "In use, so kept: kit==1.0" in explore(tmp_path, "cache", "clear").stderr
        assert [each.folder for each in cached()] == [first.folder]
    with pytest.raises(InputError, match=r"Did you mean 'kit==1\.0'"):
        cached(["kit=1.0"])
    assert explore(tmp_path, "cache", "clear", "kit").stdout == "Removed kit==1.0.\n"
    assert cached() == []


def test_nvccs_output_is_listed_and_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPLORE_CACHE", str(tmp_path))
    (tmp_path / "ptx").mkdir()
    (tmp_path / "ptx/0.json").write_bytes(bytes(3 * 2**20))
    assert CliRunner().invoke(cli.main, "cache").stdout.split()[-5:-2] == ["nvcc", "3", "MiB"]
    assert CliRunner().invoke(cli.main, "cache clear").stdout == "Removed nvcc.\n"
    assert not (tmp_path / "ptx").exists()


def test_the_versions_are_those_that_the_kernel_imported(tmp_path):
    (tmp_path / "build").mkdir()
    (tmp_path / "build/toolz.py").write_text("__version__ = '7.dev'")
    shutil.unpack_archive(write_wheel(tmp_path, "zict", "88"), tmp_path / "site", "zip")
    imports = "import sys; sys.path[:0] = ['build', 'site']\nimport toolz, zict\ndel sys.path[:2]"
    write_notebook(tmp_path / "n.ipynb", imports, "import os; os.abort()")
    explore(tmp_path, "run", "n")
    versions = stored(tmp_path)["n"]["versions"]
    assert (versions["toolz"], versions["zict"]) == (f"7.dev (from {tmp_path / 'build'})", "88")


@pytest.mark.slow
def test_bisect_counts_unsupported_and_passes_over_what_cannot_run(index, tmp_path):
    def bisect(good, bad, *more):
        ends = ["--toolchain", "kit", "--good", good, "--bad", bad]
        return explore(tmp_path, "bisect", "n", *ends, "--check", "kit/*", *more)

    done = bisect("1.0", "latest")
    assert done.returncode == 0, done.stderr
    assert "The first release that differs is kit 1.5." in done.stdout
    assert "(op=sum): pass → unsupported" in done.stdout
    assert "1.3  passed over: Cannot install" in done.stdout
    names = list(stored(tmp_path))
    assert names == sorted(names)
    assert "n, version by version" in (newest_run(tmp_path) / "index.html").read_text()

    done = bisect("1.0", "1.6", "--case", "op=max")
    assert (done.returncode, "No difference" in done.stdout) == (1, True)
    done = bisect("1.0", "1.6", "--case", "op=min")
    assert (done.returncode, "no case fits" in done.stderr) == (2, True)


def test_each_toolchain_names_the_packages_that_move_together():
    def brings(name, release):
        return spec.parse(name).toolchain.requirements(Version(release))

    assert brings("xla-gpu", "0.10.2")[:3] == [
        "jaxlib==0.10.2",
        "jax==0.10.2",
        "jax-cuda12-pjrt==0.10.2",
    ]
    assert brings("TVM", "0.26.0") == ["apache-tvm==0.26.0"]
    assert brings("torch_xla", "2.8.1") == ["torch-xla==2.8.1", "torch==2.8.*"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" XLA_GPU == 0.10.2 ", "xla-gpu==0.10.2"),
        ("xla-gpu=0.10.2", "xla-gpu==0.10.2"),
        ("xla-gpu@Latest", "xla-gpu==latest"),
        ("tvm", "tvm==latest"),
        ("jax[cuda12]>=0.11", "jax[cuda12]>=0.11"),
        (
            "kit @ https://me:secret@example.invalid/k.whl?token=secret",
            "https://example.invalid/k.whl",
        ),
    ],
)
def test_spellings(typed, meant):
    assert str(spec.parse(typed)) == meant


@given(st.text("kit=<>@[]., 1/-~;*\n:lates", max_size=16) | st.text(max_size=8))
def test_any_text_is_a_request_that_reads_back_or_is_refused(text):
    try:
        wish = spec.parse(text)
    except InputError:
        return
    assert wish.source or spec.parse(str(wish)) == wish


def test_one_name_twice_is_a_comparison_and_two_names_are_one_environment(
    index, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    plan = make_plan(["n"], Options(toolchains=["kit==1.0", "toolz==1", "kit==1.1"]))
    assert [entry.variant for entry in plan.entries] == [
        "kit==1.0 + toolz==1",
        "kit==1.1 + toolz==1",
    ]
    assert shlex.split(plan.entries[1].command)[3::2] == ["--toolchain"] * 2

    fix = write_wheel(tmp_path / "plans/fix", "kit", "1.7")
    (tmp_path / "plans/p.yaml").write_text(
        "notebooks:\n- notebook: ../n\n  matrix:\n"
        f"    toolchain: [installed, kit==1.10, [toolz==1, fix/{fix.name}]]"
    )
    entries = read_plan(Path("plans/p.yaml"), (), Options()).entries
    assert [entry.name for entry in entries[:2]] == ["n-installed", "n-kit_1.10"]
    assert entries[2].toolchain[1].source == fix
    (tmp_path / "plans/p.yaml").write_text("notebooks:\n- notebook: ../n\n  toolchain: gone.whl")
    with pytest.raises(InputError, match=r"line 3: There is no wheel"):
        read_plan(Path("plans/p.yaml"), (), Options())


def test_the_shipped_plan_sets_each_pinned_toolchain_beside_the_latest():
    plan = read_plan(Path(__file__).parents[2] / "reports/toolchains.yaml", (), Options())
    pins = {
        r.name: str(r.specifier)
        for r in map(Requirement, importlib.metadata.requires("accel-explore"))
    }
    assert {str(entry.toolchain[0]) for entry in plan.entries} == {
        f"{name}{version}"
        for name, toolchain in spec.TOOLCHAINS.items()
        for version in (pins[toolchain.lead], "==latest")
    }
    assert plan.known
    assert all(mark.borrowed for mark in plan.known)
