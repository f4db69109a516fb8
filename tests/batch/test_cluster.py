"""A real scheduler and real workers on loopback, with TLS, started as a user starts them."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from driving import (
    COMMAND,
    RECORD_ONE,
    explore,
    is_gone,
    newest_run,
    parameters,
    stored,
    wait_for,
    write_notebook,
)
from wheels import write_wheel

pytestmark = pytest.mark.needs("distributed")
WHO = "import os\nwho = os.environ['WORKER']"


class Cluster:
    def __init__(self, folder, stack):
        from distributed import Security

        self.folder, self.stack, self.workers = folder, stack, {}
        pair = Security.temporary()
        (folder / "cert.pem").write_text(pair.tls_ca_file)
        (folder / "key.pem").write_text(pair.tls_client_key)
        cert, key = str(folder / "cert.pem"), str(folder / "key.pem")
        self.tls = ["--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key]
        self.file = folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "scheduler", "--port", "0")
        wait_for(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]
        self.flags = ["--scheduler", self.address, *self.tls]

    def _start(self, name, *arguments):
        (self.folder / name).mkdir()
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask", *arguments, *local, *self.tls]
        process = subprocess.Popen(
            [*command, "--protocol", "tls", "--scheduler-file", self.file],
            cwd=self.folder / name,
            env=os.environ | {"WORKER": name, "EXPLORE_CACHE": str(self.folder / "cache")},
            stderr=self.stack.enter_context((self.folder / f"{name}.log").open("w")),
        )
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process

    def add(self, **resources):
        for name, declared in resources.items():
            flags = ["--name", name, "--nthreads", "1", "--no-nanny", "--resources", declared]
            self.workers[name] = self._start(name, "worker", *flags)
        for name in resources:
            log = self.folder / f"{name}.log"
            wait_for(lambda log=log: "Registered to" in log.read_text())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        started = Cluster(tmp_path_factory.mktemp("cluster"), stack)
        started.add(plain="cpu=1", card="GPU=1")
        yield started


def test_the_verdicts_are_a_local_runs_and_the_inputs_travel(cluster, tmp_path):
    home = tmp_path / "my work"
    reads = (
        "from helper import SCALE\n"
        "import explore\n"
        "def case(path): return explore.compare(int(open(path).read()) * SCALE, 6)\n"
        "paths = [str(given), 'data/two.txt', '../up.txt', f'parts/p{1}']\n"
        "explore.record(explore.sweep(case, explore.grid(path=paths), check='demo/files'))\n"
        "open('written', 'w')"
    )
    cell = parameters("from pathlib import Path\ngiven: Path | None = None")
    write_notebook(home / "reads.ipynb", cell, reads, explore={"inputs": ["*/*", "../up.txt"]})
    write_notebook(home / "dies.ipynb", RECORD_ONE, "import os; os.abort()")
    contents = {"helper.py": "from deeper import SCALE", "deeper.py": "SCALE = 3"}
    contents |= {"data/two.txt": "2", "../up.txt": "5", "parts/p1": "2", "../given.txt": "2"}
    for name, text in contents.items():
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(text)
    arguments = ["run", home / "reads", home / "dies", "-p", "given=given.txt"]

    done = explore(tmp_path, *arguments, *cluster.flags)
    remote = stored(tmp_path)
    assert done.stderr.count("dies: running") == 1
    assert not (home / "written").exists()
    assert "os.abort()" in (newest_run(tmp_path) / "dies.ipynb").read_text()
    assert "(worker plain)" in (tmp_path / "reports/index.html").read_text()
    assert [r["verdict"] for r in remote["reads"]["results"]] == ["pass", "pass", "wrong", "pass"]
    assert explore(tmp_path, *arguments).returncode == done.returncode == 1
    for name, local in stored(tmp_path).items():
        for field in ("status", "results", "parameters", "versions", "command"):
            assert remote[name][field] == local[field]


def test_each_notebook_goes_to_its_device_with_its_toolchain(cluster, tmp_path):
    tells = "import explore, kit\nexplore.record([], headline=f'{who} {kit.__version__}')"
    write_notebook(tmp_path / "n.ipynb", WHO, tells)
    wheel = write_wheel(tmp_path, "kit", "3")
    plan = f"toolchain: {wheel.name}\nnotebooks:\n- notebook: n\n  matrix: {{device: [cuda, cpu]}}"
    (tmp_path / "p.yaml").write_text(plan)
    flags = ["--scheduler", cluster.file, *cluster.tls, "--wait-for-workers", 2]
    done = explore(tmp_path, "run", "-f", "p.yaml", *flags)
    seen = [
        (e["headlines"], e["host"]["worker"], e["versions"]["kit"])
        for e in stored(tmp_path).values()
    ]
    assert seen == [(["card 3"], "card", "3"), (["plain 3"], "plain", "3")], done.stderr


def test_what_cannot_work_is_refused_before_any_run(cluster, tmp_path):
    write_notebook(tmp_path / "n.ipynb", RECORD_ONE)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        attempts = {
            "There is no tpu device among the workers": ["--device", "tpu", *cluster.flags],
            "needs --tls-ca-file": ["--scheduler", cluster.address],
            "No scheduler answers": ["--scheduler", f"127.0.0.1:{closed.getsockname()[1]}"],
        }
        for said, flags in attempts.items():
            done = explore(tmp_path, "run", "n", *flags)
            assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
            assert said in done.stderr
    assert not (tmp_path / "reports").exists()


def waits_on(names, tmp_path):
    """A notebook that, on these workers, leaves its process id and never ends."""
    stays = (
        f"import time\nif who in {names!r}:\n"
        f"    open({str(tmp_path)!r} + f'/{{who}}.new', 'w').write(str(os.getpid()))\n"
        f"    os.rename({str(tmp_path)!r} + f'/{{who}}.new', {str(tmp_path)!r} + f'/{{who}}')\n"
        "    time.sleep(600)"
    )
    write_notebook(tmp_path / "n.ipynb", WHO, RECORD_ONE, stays)


@pytest.mark.slow
def test_a_lost_workers_notebook_runs_once_more_and_only_once(cluster, tmp_path):
    cluster.add(a="tpu=1", b="tpu=1", c="tpu=1", d="tpu=1")
    command = [*COMMAND, "run", "n", "--device", "tpu", *cluster.flags]

    def run_and_kill(count):
        alive = [name for name in "abcd" if cluster.workers[name].poll() is None]
        waits_on(alive[:count], tmp_path)
        runner = subprocess.Popen(command, cwd=tmp_path)
        for name in alive[:count]:
            wait_for((tmp_path / name).exists)
            cluster.workers[name].kill()
            wait_for(lambda name=name: is_gone((tmp_path / name).read_text()))
        return runner.wait(120), stored(tmp_path)["n"]

    status, entry = run_and_kill(1)
    assert (status, entry["status"], len(entry["results"])) == (0, "finished", 1)
    assert (entry["host"]["lost"], entry["host"]["worker"]) == (["a"], "b")
    status, entry = run_and_kill(2)
    assert (status, entry["status"], entry["host"]["lost"]) == (1, "crash", ["b", "c"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_runner_that_is_stopped_leaves_no_kernel(cluster, tmp_path, number):
    waits_on(["plain"], tmp_path)
    runner = subprocess.Popen([*COMMAND, "run", "n", *cluster.flags], cwd=tmp_path)
    wait_for((tmp_path / "plain").exists)
    runner.send_signal(number)
    runner.wait(60)
    wait_for(lambda: is_gone((tmp_path / "plain").read_text()))
    entry = stored(tmp_path)["n"]
    kept = ("interrupted", 1) if number == signal.SIGINT else ("pending", 0)
    assert (entry["status"], len(entry["results"])) == kept


@pytest.mark.slow
def test_a_lost_scheduler_ends_the_run_and_its_kernels(tmp_path):
    waits_on(["only"], tmp_path)
    (tmp_path / "cluster").mkdir()
    with contextlib.ExitStack() as stack:
        own = Cluster(tmp_path / "cluster", stack)
        own.add(only="cpu=1")
        runner = subprocess.Popen([*COMMAND, "run", "n", *own.flags], cwd=tmp_path)
        stack.callback(runner.kill)
        wait_for((tmp_path / "only").exists)
        own.scheduler.kill()
        wait_for(lambda: is_gone((tmp_path / "only").read_text()))
        assert runner.wait(120) == 1
    assert "The scheduler was lost" in stored(tmp_path)["n"]["failure"]["message"]
