"""What is decided before anything is sent. No test here opens a connection."""

import ipaddress
import subprocess
import sys
from unittest import mock

import pytest
from driving import RECORD_ONE, parameters, write_notebook
from hypothesis import given
from hypothesis import strategies as st

from explore import host
from explore.batch import runner
from explore.batch.cluster import connection, dispatch, file_references, inputs
from explore.batch.cluster.connection import checked
from explore.batch.plans.plan import Options, make_plan
from explore.errors import InputError


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("localhost", "tcp://localhost:8786"),
        (" TCP://127.0.0.1:9000/ ", "tcp://127.0.0.1:9000"),
        ("[::1]:8786", "tcp://[::1]:8786"),
        ("tls://head.example.invalid:8786", "tls://head.example.invalid:8786"),
    ],
)
def test_loopback_and_tls_pass(typed, meant):
    assert checked(typed) == meant


@pytest.mark.parametrize(
    "host",
    ["192.0.2.7", "0.0.0.0", "[::]", "head", "localhost.example.invalid", "127.0.0.1.invalid"],
)
def test_anything_else_needs_tls_or_the_flag(host):
    with pytest.raises(InputError, match="--allow-insecure"):
        checked(f"tcp://{host}:8786")
    assert checked(host, allow_insecure=True) == f"tcp://{host}:8786"
    assert checked(host, has_certificates=True) == f"tls://{host}:8786"


@pytest.mark.parametrize(
    "typed",
    ["", "ws://localhost", "http://localhost:8787", "localhost:0", "localhost@head:1", "no.json"],
)
def test_what_is_no_address_is_refused_even_with_the_flag(typed):
    with pytest.raises(InputError):
        checked(typed, allow_insecure=True)


def test_certificates_are_not_silently_left_unused():
    with pytest.raises(InputError, match="Write tls://"):
        checked("tcp://localhost:8786", has_certificates=True)


@given(st.ip_addresses(v=4) | st.ip_addresses(network="127.0.0.0/8"), st.integers(1, 65535))
def test_of_the_numeric_addresses_only_loopback_passes(address, port):
    try:
        passed = checked(f"{address}:{port}") == f"tcp://{address}:{port}"
    except InputError:
        passed = False
    assert passed == (address in ipaddress.ip_network("127.0.0.0/8"))


def sent(tmp_path, *cells, settings=(), **metadata):
    path = write_notebook(tmp_path / "n.ipynb", *cells, **metadata)
    (entry,) = make_plan([str(path)], Options(settings)).entries
    notes = []
    found = inputs.find(entry, notes.append)
    return {str(each.relative_to(tmp_path)) for each in found if each.is_file()}, notes


def test_only_what_the_notebook_names_is_sent(tmp_path):
    wanted = {"set up.py", "a.cu", "timed.npy", "x1.bin", "pkg/__init__.py", "deep.txt", "listed/a"}
    for name in [*wanted, ".env", "unrelated.txt", "pkg/.token"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("open('deep.txt')" if name.endswith("__init__.py") else "")
    cells = [
        "%run 'set up.py'\n!nvcc a.cu",
        "%%time\nload('timed.npy')",
        "import pkg.part\nglob('x*.bin'); open('.env'); listdir('.'), '..', '/', '*', 'a/b'",
        "not python(",
    ]
    assert sent(tmp_path, *cells, explore={"inputs": ["list*/*"]}) == (wanted, [])
    with pytest.raises(InputError, match="'absent' fits no file"):
        sent(tmp_path, explore={"inputs": ["absent"]})


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        ("glob.glob('**/*.csv', recursive=True)", {"work/part_1.csv", "work/deep/a.csv"}),
        ("Path().rglob('a.*')", {"work/deep/a.csv"}),
        ("open(f'part_{i}{j}.csv'); print(f'{i}/{j}', a + b, a / b)", {"work/part_1.csv"}),
        ("Path('..') / 'data' / 'x.bin'", {"data/x.bin"}),
        ("os.path.join('..', 'data', name)", {"data/x.bin"}),
        ("sys.path.append('..')\nimport up", {"up.py"}),
        ("import h\nsys.path.append('lib')", {"work/lib/h.py", "work/cfg.json"}),
        ("%run common.ipynb", {"work/common.ipynb", "work/beside.py"}),
        ("cuda_home = '/usr'; '\\0'; 'x' * 999", set()),
    ],
)
def test_paths_as_people_write_them(tmp_path, code, wanted):
    write_notebook(tmp_path / "work/common.ipynb", "import beside")
    others = ["work/part_1.csv", "work/deep/a.csv", "data/x.bin", "up.py", "work/beside.py"]
    for name in [*others, "work/cfg.json", "work/lib/h.py"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("open('cfg.json')" if name.endswith("/h.py") else "")
    path = write_notebook(tmp_path / "work/n.ipynb", parameters(code) if "=" in code[:12] else code)
    found = inputs.find(make_plan([str(path)], Options()).entries[0], pytest.fail)
    assert {str(each.relative_to(tmp_path)) for each in found if each.is_file()} == wanted


@given(st.text("fab'\"{}()/+*.%! \n=", max_size=20))
def test_any_cell_can_be_searched_for_names(source):
    paths, modules = file_references.in_source(source)
    assert all(isinstance(name, str) for name in (*paths, *modules))


def test_auto_means_the_best_device_that_a_worker_has(tmp_path):
    path = write_notebook(tmp_path / "n.ipynb", parameters("device = 'auto'"))
    assert (
        make_plan([str(path)], Options(workers_devices=["tpu", "cpu"])).entries[0].device == "tpu"
    )


def test_losing_the_one_worker_with_the_packages_is_no_skip(tmp_path, monkeypatch):
    present = {name: connection.Worker(name, name, 1, 0, {}) for name in ("bare", "stocked")}
    monkeypatch.setattr(connection, "connect", lambda access: mock.Mock())
    monkeypatch.setattr(connection, "workers", lambda client: dict(present))
    monkeypatch.setattr(
        connection, "survey", lambda _, place, names: set(names * (place != "bare"))
    )
    monkeypatch.setattr(dispatch, "_GRACE_SECONDS", 0)
    path = write_notebook(tmp_path / "n.ipynb", explore={"requires": ["kit"]})
    (entry,), reports = make_plan([str(path)], Options()).entries, []
    cluster = dispatch.Cluster(None, None, pytest.fail)
    (pending,) = cluster.expect([entry], [runner.pending_execution(entry)])
    del present["stocked"]
    cluster.execute([(entry, pending, tmp_path / "out.ipynb")], reports.append)
    assert [(each.status, "is left" in each.failure.message) for each in reports] == [
        ("error", True)
    ]


def test_a_mock_workers_device_that_cannot_be_used_is_not_offered(monkeypatch):
    declared = {"cuda": ("GPU", 1), "tpu": ("tpu", 1)}
    present = {"a": connection.Worker("a", "a", 1, 0, declared)}
    monkeypatch.setattr(connection, "connect", lambda access: mock.Mock())
    monkeypatch.setattr(connection, "workers", lambda client: dict(present))
    monkeypatch.setattr(connection, "ask", lambda _, place, function, given: function(given))
    monkeypatch.setattr(host, "devices", lambda: {"cuda": "H100", "tpu": "v4", "cpu": "any"})
    monkeypatch.setattr(
        host, "obstacle", lambda kind, library="torch": "No libtpu." if kind == "tpu" else None
    )
    notes = []
    assert dispatch.Cluster(None, None, notes.append).devices == ["cuda", "cpu"]
    assert notes == ["The tpu device of worker a is not used. No libtpu."]


def test_too_much_is_refused_if_it_was_given_and_noted_if_it_was_guessed(tmp_path):
    with (tmp_path / "big.bin").open("wb") as file:
        file.truncate(inputs.MAX_BYTES + 1)
    files, (note,) = sent(tmp_path, "'big.bin'")
    assert (files, "big.bin, which is not sent" in note) == (set(), True)
    with pytest.raises(InputError, match="over 512 MiB"):
        sent(tmp_path, parameters("data = Path('big.bin')"))


def test_a_pattern_travels_whole_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_FILES", 3)
    for name in ("a.txt", *(f"{n}.csv" for n in range(9))):
        (tmp_path / name).touch()
    files, (note,) = sent(tmp_path, "glob('*.csv'), open('a.txt')")
    assert (files, "*.csv, which is not sent" in note) == ({"a.txt"}, True)


@pytest.mark.parametrize("uncounted", ["dangling.csv", "0.csv", "."])
def test_a_match_that_is_not_counted_hides_no_other(tmp_path, monkeypatch, uncounted):
    names = [f"{n}.csv" for n in range(4)]
    for name in names:
        (tmp_path / name).touch()
    (tmp_path / "dangling.csv").symlink_to("gone")
    monkeypatch.setattr(inputs, "MAX_FILES", 3)
    monkeypatch.setattr(inputs.glob, "iglob", lambda *_, **__: iter([uncounted, *names]))
    files, notes = sent(tmp_path, "glob('*.csv')")
    assert (files, len(notes)) == (set(), 1)


def test_without_a_scheduler_nothing_of_dask_is_needed(tmp_path):
    write_notebook(tmp_path / "n.ipynb", RECORD_ONE)
    absent = "import sys; sys.modules.update(dict.fromkeys(['dask', 'distributed']))"
    script = f"{absent}; from explore.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, "run", "n"], cwd=tmp_path, check=True)
