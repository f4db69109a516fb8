import contextlib
import unicodedata
from pathlib import Path

import pytest
import yaml
from driving import parameters, write_notebook
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from explore import host
from explore.batch.plans import notebooks
from explore.batch.plans.plan import Options
from explore.batch.plans.plan_file import read_plan
from explore.errors import InputError

CLEAN = """\
timeout: 600
notebooks:
  - notebook: mes études/é.ipynb
    device: cpu
    parameters:
      tol: 0.00001
      fast: true
      sizes: [4, 8]
      dump: dumps/a
    matrix:
      seq: [128, 512]
known:
  - check: demo/a
    note: Reported.
    expires: 2027-03-01
"""
CELL = (
    "tol: float = 1\nfast = False\nsizes = [1]\nseq = 1\nlabel = ''\n"
    "dump: Path | None = None\nextra = None\ndevice = 'auto'"
)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "devices", lambda: {"cuda": "a GPU", "cpu": "a CPU"})
    monkeypatch.setattr(host, "_trial", lambda library, kind: None)
    for name in ("mes études/é.ipynb", "n.ipynb"):
        write_notebook(tmp_path / name, parameters(CELL))

    def read(content, *only, **options):
        raw = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "weekly.yaml").write_bytes(raw)
        return read_plan(tmp_path / "weekly.yaml", only, Options(**options))

    return read


def meaning(plan):
    return [
        (e.name, e.variant, repr(e.parameters), e.device, e.timeout) for e in plan.entries
    ], plan.known


def test_a_matrix_is_one_entry_for_each_setting(read, tmp_path):
    plan = read(CLEAN)
    assert [(e.name, e.variant) for e in plan.entries] == [
        ("é-seq_128", "seq=128"),
        ("é-seq_512", "seq=512"),
    ]
    last = plan.entries[-1]
    assert last.injected == {
        "tol": 1e-5,
        "fast": True,
        "sizes": [4, 8],
        "seq": 512,
        "device": "cpu",
        "dump": tmp_path / "dumps/a",
    }
    assert (last.timeout, plan.series.name, plan.series.one_off) == (600, "weekly", False)
    assert f"dump={tmp_path}/dumps/a" in last.command


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        unicodedata.normalize("NFD", CLEAN),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("notebooks", "Notebooks").replace("device: cpu", "DEVICE: CPU"),
        CLEAN.replace("tol:", "Tol:").replace("seq:", "SEQ:"),
        CLEAN.replace("0.00001", "1e-5").replace("true", "yes"),
        CLEAN.replace("0.00001", "'1E-05'").replace("true", '"On"').replace("600", '"600"'),
        CLEAN.replace("[128, 512]", "['128', \"512\"]").replace("[4, 8]", '["4", "8"]'),
        CLEAN.replace("[4, 8]", "\n        - 4\n        - 8").replace("600", "10 min"),
        CLEAN.replace("[4, 8]", "4, 8").replace("2027-03-01", "'2027/3/1'"),
        CLEAN.replace(": ", ":\t").replace("\n", " \t\n"),
        CLEAN.replace(": ", ":\xa0"),
        CLEAN.replace("tol: 0.00001", "<<: {tol: 0.00001, fast: no}"),
    ],
)
def test_as_people_type_it(read, typed):
    assert meaning(read(typed)) == meaning(read(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "line", "said"),
    [
        ("timeout: 600", "timout: 600", 1, "Did you mean 'timeout'"),
        ("matrix:", "matirx:", 10, "Did you mean 'matrix'"),
        ("known:", "---\nknown:", 13, "a second document"),
        ("fast: true", "<<: x", 5, "takes an alias"),
        ("fast: true", "label: [a]", 7, "takes text"),
        ("Reported.", "x\n    notebook: gone", 15, "no entry 'gone'"),
        ("600", "-1", 1, "above zero"),
        ("é.ipynb", "e.ipynb", 3, "no notebook"),
        ("cpu", "gpu", 4, "Unknown device"),
        ("cpu", "tpu", 3, "no tpu device"),
        ("tol:", "toll:", 6, "Did you mean 'tol'"),
        ("0.00001", "0,00001", 6, "does not fit its type"),
        ("0.00001", "", 6, "has no value"),
        ("fast: true", "tol: 2", 7, "given twice"),
        ("fast: true", "TOL: 2", 7, "given twice"),
        ("device: cpu", "device: cpu\n    Device: cuda", 5, "given twice"),
        ("Reported.", "a\x00", 14, "control character"),
        ("fast: true", "label: \u201cx\u201d", 7, "curly quotes"),
        ("      fast", "\tfast", 7, "a tab"),
        ("[128, 512]", "[128, many]", 11, "seq=many"),
        ("[128, 512]", "[]", 11, "seq: list from 1 to 200"),
        ("[128, 512]", "[128, '128']", 3, "its own 'name'"),
        ("seq:", "tol:", 11, "given twice"),
        ("check: demo/a", "notebook: é", 13, "'check' or a 'cause'"),
        ("check: demo/a", "{check: a}\n  - cause: b", 13, "note: the entry needs"),
        ("2027-03-01", "01/03/2027", 15, "YYYY-MM-DD"),
        ("Reported.", "x\n    link: javascript:alert(1)", 15, "link: .*starts with https://"),
        ("notebooks:", "notebook:", 2, "Did you mean 'notebooks'"),
        ("seq: [128, 512]", "seq:128", 10, "matrix: .*'name: value', with the space"),
        ("device: cpu", "seq: 4", 4, "no such key. Known: .*parameters"),
    ],
)
def test_a_mistake_gives_its_line(read, old, new, line, said):
    with pytest.raises(InputError, match=rf"weekly.yaml, line {line}: .*{said}"):
        read(CLEAN.replace(old, new))


def test_broken_yaml_gives_the_line_where_it_opens_and_where_it_fails(read):
    with pytest.raises(InputError, match=r'(?s)"weekly.yaml", line 8.*"weekly.yaml", line 9'):
        read(CLEAN.replace("[4, 8]", "[4, 8"))


def test_another_encoding_is_named(read):
    with pytest.raises(InputError, match=r"line 3: this is not UTF-8"):
        read(CLEAN.encode("cp1252"))


def test_text_stays_text_and_untyped_values_get_their_natural_type(read):
    (entry,) = read("notebooks:\n- {notebook: n, parameters: {label: no, extra: no}}").entries
    assert entry.injected == {"label": "no", "extra": False}


def test_devices_can_be_a_matrix_axis(read):
    entries = read("notebooks:\n- {notebook: n, matrix: {device: [cpu, cuda]}}").entries
    assert [(e.name, e.device) for e in entries] == [
        ("n-device_cpu", "cpu"),
        ("n-device_cuda", "cuda"),
    ]


def test_the_command_line_picks_entries_and_overrides_them(read):
    plan = read(CLEAN, "é-seq_512", settings=["tol=2"], device="cuda", timeout="5")
    (entry,) = plan.entries
    assert (entry.injected["tol"], entry.device, entry.timeout) == (2, "cuda", 5)
    assert plan.series.one_off
    with pytest.raises(InputError, match="no entry 'é-seq_5'"):
        read(CLEAN, "é-seq_5")


def test_an_override_cannot_make_a_matrix_label_false(read):
    with pytest.raises(InputError, match="seq is an axis of the matrix"):
        read(CLEAN, settings=["seq=3"])
    with pytest.raises(InputError, match="device is an axis of the matrix"):
        read("notebooks:\n- {notebook: n, matrix: {device: [cpu, cuda]}}", device="cpu")


def test_a_matrix_of_paths_under_its_own_name(read):
    plan = read(
        "notebooks:\n- n\n- {notebook: n.ipynb, name: big, matrix: {dump: [v1/a, v2/a]}}\n"
        "known:\n- {notebook: big, check: a, note: b, expires: 2027-01-01}",
        "big",
    )
    assert (
        [e.name for e in plan.entries]
        == plan.known[0].entries
        == ["big-dump_v1_a", "big-dump_v2_a"]
    )


FULL, WIDE = str(list(range(200))), str(list(range(1000)))
MANY = "notebooks:\n" + "".join(f"- {{notebook: n, name: n{i}}}\n" for i in range(201))
BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(15)
)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("#" * 300_000, "256 KiB"),
        (MANY, "line 202: .*at most 200 notebook runs"),
        (
            f"notebooks:\n- {{notebook: n, matrix: {{seq: {FULL}, tol: {FULL}}}}}",
            "at most 200 note",
        ),
        (f"notebooks:\n- {{notebook: n, matrix: {{seq: {WIDE}, tol: {WIDE}}}}}", "1 to 200"),
        (BOMB, "50,000 values or 20 levels"),
        ("a: &a [*a]", "20 levels"),
        ("[" * 100_000, "Cannot read .*recursion"),
        ("", "lists no notebooks"),
    ],
    ids=range(8),
)
def test_limits(read, content, said):
    with pytest.raises(InputError, match=said):
        read(content)


words = (
    st.text(
        st.characters(categories=["L", "N", "P", "Zs"], exclude_characters="\xa0\u201c\u2018"),
        min_size=1,
    )
    .map(str.strip)
    .filter(bool)
)
trees = st.recursive(
    words, lambda t: st.lists(t) | st.dictionaries(words.filter("<<".__ne__), t), max_leaves=8
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=50)
@given(st.lists(trees, max_size=3), st.booleans(), st.sampled_from("'\""))
def test_a_nested_value_arrives_as_yaml_wrote_it(read, tree, flow, quotes):
    plan = {"notebooks": [{"notebook": "n", "parameters": {"extra": tree}}]}
    text = yaml.safe_dump(plan, allow_unicode=True, default_flow_style=flow, default_style=quotes)
    assert read(text).entries[0].injected == {"extra": tree}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 12),
    st.text(":-[]{}&*!|>'\"#~?\n \x00x1", max_size=4),
)
def test_any_slip_of_the_hand_is_a_plan_or_a_clear_error(read, at, cut, typed):
    with contextlib.suppress(InputError):
        assert read(CLEAN[:at] + typed + CLEAN[at + cut :]).entries


def test_the_shipped_plan_has_every_shipped_notebook():
    plan = read_plan(Path(__file__).parents[2] / "reports/weekly.yaml", (), Options())
    assert {entry.notebook.name for entry in plan.entries} == set(notebooks.shipped())
