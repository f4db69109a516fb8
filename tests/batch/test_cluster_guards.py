"""What is decided before anything is sent. No test here opens a connection."""

import ipaddress
import subprocess
import sys
from unittest import mock

import pytest
from driving import RECORD_ONE, parameters, write_notebook
from hypothesis import given
from hypothesis import strategies as st

from explore import host, packages
from explore.batch import runner
from explore.batch.cluster import connection, dispatch, worker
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
    path = write_notebook(tmp_path / "work/n.ipynb", *cells, **metadata)
    (entry,) = make_plan([str(path)], Options(settings)).entries
    return {str(each.relative_to(tmp_path)) for each in worker.inputs_of(entry) if each.is_file()}


@pytest.mark.parametrize(
    ("cell", "wanted"),
    [
        ("open('data/x.bin'); 'data', 'private', '..', glob('*/*')", set()),
        ("label = 'private'", set()),
        ("dump = Path('data')", {"work/data/x.bin"}),
        ("%%time\nimport pkg.part", {"work/pkg/__init__.py", "work/pkg/a.cu", "work/beside.py"}),
        ("import private", {"work/private/tool.py"}),
        ("import up\nsys.path.insert(0, '..')", {"up.py"}),
        ("not python(", set()),
    ],
)
def test_only_path_parameters_and_imported_modules_are_sent(tmp_path, cell, wanted):
    names = "data/x.bin private/keys.txt private/tool.py pkg/__init__.py pkg/a.cu pkg/.token"
    for name in [*names.split(), "beside.py", "../up.py"]:
        (tmp_path / "work" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "work" / name).write_text("import beside" * name.endswith("__init__.py"))
    assert sent(tmp_path, parameters(cell) if " = " in cell else cell) == wanted


def test_declared_inputs_are_sent_and_must_exist(tmp_path):
    (tmp_path / "work/listed").mkdir(parents=True)
    (tmp_path / "work/listed/a").touch()
    assert sent(tmp_path, explore={"inputs": ["list*/*"]}) == {"work/listed/a"}
    with pytest.raises(InputError, match="'absent' fits no file"):
        sent(tmp_path, explore={"inputs": ["absent"]})


def test_auto_means_the_best_device_that_a_worker_has(tmp_path):
    path = write_notebook(tmp_path / "n.ipynb", parameters("device = 'auto'"))
    assert (
        make_plan([str(path)], Options(workers_devices=["tpu", "cpu"])).entries[0].device == "tpu"
    )


def test_losing_the_one_worker_with_the_packages_is_no_skip(tmp_path, monkeypatch):
    present = {name: connection.Worker(name, name, 1, 0, {}) for name in ("bare", "stocked")}
    monkeypatch.setattr(connection, "connect", lambda access: mock.Mock())
    monkeypatch.setattr(connection, "workers", lambda client: list(present.values()))
    has = {"bare": packages.versions(), "stocked": packages.versions() | {"kit": "1"}}
    monkeypatch.setattr(
        connection, "ask", lambda _, worker, function, *given: {} if given else has[worker.name]
    )
    monkeypatch.setattr(dispatch, "_GRACE_SECONDS", 0)
    path = write_notebook(tmp_path / "n.ipynb", explore={"requires": ["kit"]})
    (entry,), reports = make_plan([str(path)], Options()).entries, []
    cluster = dispatch.Cluster(None, None, pytest.fail)
    (pending,) = cluster.expect([entry], [runner.pending_execution(entry)])
    del present["stocked"]
    cluster.execute([(entry, pending)], lambda executed: reports.append(executed.execution))
    assert [(each.status, "is left" in each.failure.message) for each in reports] == [
        ("error", True)
    ]


def test_a_mock_workers_device_that_cannot_be_used_is_not_offered(monkeypatch):
    declared = {"cuda": ("GPU", 1), "tpu": ("tpu", 1)}
    present = {"a": connection.Worker("a", "a", 1, 0, declared)}
    monkeypatch.setattr(connection, "connect", lambda access: mock.Mock())
    monkeypatch.setattr(connection, "workers", lambda client: list(present.values()))
    monkeypatch.setattr(connection, "ask", lambda _, worker, function, *given: function(*given))
    monkeypatch.setattr(host, "devices", lambda: {"cuda": "H100", "tpu": "v4", "cpu": "any"})
    monkeypatch.setattr(
        host, "obstacle", lambda kind, library="torch": "No libtpu." if kind == "tpu" else None
    )
    notes = []
    assert dispatch.Cluster(None, None, notes.append).devices == ["cuda", "cpu"]
    assert notes == ["The tpu device of worker a is not used. No libtpu."]


def test_too_much_is_refused(tmp_path):
    with (tmp_path / "big.bin").open("wb") as file:
        file.truncate(worker.MAX_BYTES + 1)
    with pytest.raises(InputError, match="over 512 MiB"):
        sent(tmp_path, parameters("data = Path('../big.bin')"))


def test_without_a_scheduler_nothing_of_dask_is_needed(tmp_path):
    write_notebook(tmp_path / "n.ipynb", RECORD_ONE)
    absent = "import sys; sys.modules.update(dict.fromkeys(['dask', 'distributed']))"
    script = f"{absent}; from explore.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, "run", "n"], cwd=tmp_path, check=True)
