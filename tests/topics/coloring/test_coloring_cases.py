"""The original cases, compiled and executed; the survey; and the search for the size limit."""

import functools
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
from coloring_samples import NEEDS_COMPILER, compiled_program
from hypothesis import given
from hypothesis import strategies as st

from explore import host
from explore.errors import InputError
from explore.results import Case
from explore.topics import coloring
from explore.topics.coloring import experiments, hardware

pytestmark = [*NEEDS_COMPILER, pytest.mark.needs("jax")]


def spaces(results, **case):
    return [result.metrics["space"].value for result in results.where(**case)]


def test_the_original_cases_under_each_setting():
    results = coloring.compile_originals()
    assert results.counts() == {"pass": 12}
    assert {result.evidence for result in results} == {"compiled"}
    assert spaces(results, nvshmem=True) == [1] * 6
    assert spaces(results, nvshmem=False, user_buffers=False) == [0, 0, 0]
    assert spaces(results, nvshmem=False, user_buffers=True) == [0, 1, 1]
    assert coloring.show_spaces(results).html().count("S(1)") == 8


@pytest.mark.parametrize("name", experiments.ORIGINALS[:2])
def test_the_judge_catches_a_wrong_color(name):
    on = Case("coloring/original", {"program": name, "nvshmem": True, "user_buffers": False}, "xla")
    colored, plain = compiled_program(name, coloring.NVSHMEM), compiled_program(name)
    assert experiments.judge(on, plain).verdict == "wrong"
    assert experiments.judge(on.having(nvshmem=False), colored).verdict == "wrong"
    on_host = replace(colored, output_memory_kinds=("pinned_host",))
    assert experiments.judge(on, on_host).verdict == "wrong"


def test_the_survey():
    results = coloring.survey(["collective-permute", "all-gather"])
    assert results.counts() == {"pass": 10}
    assert spaces(results, collective="collective-permute") == [0, 1, 1, 1, 1]
    assert spaces(results, collective="all-gather") == [0, 0, 1, 1, 1]
    with pytest.raises(InputError, match="Did you mean 'all-gather'"):
        coloring.survey("all_gather")
    assert not coloring.survey([])


def test_all_reduce_leaves_nvshmem_at_16_mib():
    result = coloring.find_nvshmem_limit("bf16")
    assert result.metrics["limit"].value == 16 * 2**20
    assert "16,777,214 bytes: NVSHMEM" in result.artifacts["the search"]


@given(st.integers(1, 2**12 + 9))
def test_the_search_finds_any_boundary(limit):
    assert experiments.first_refused(lambda n: n < limit, 12) == (limit if limit <= 2**12 else None)


def test_ranks_get_1_and_6():
    kernel, two, four = coloring.execute_originals(device="cpu")
    assert (kernel.verdict, kernel.evidence) == ("skipped", "none") and "GPU" in kernel.detail
    for result, got in ((two, [1, 1]), (four, [6, 6, 6, 6])):
        assert (result.verdict, result.evidence, result.backend) == ("pass", "cpu", "xla:CPU")
        assert str(got) in result.detail and "CPU over loopback" in result.detail


def test_the_kernels_handler_really_runs():
    result = hardware.execute_original("mosaic_kernel", 1, "cpu", 60)
    assert (result.verdict, result.evidence) == ("pass", "cpu"), result.detail


@pytest.mark.skipif("cuda" not in host.devices(), reason="needs an NVIDIA GPU, and jax[cuda12]")
def test_the_kernel_on_a_gpu():
    kernel = coloring.execute_originals([], device="cuda")[0]
    if kernel.verdict == "skipped":
        pytest.skip(kernel.detail)
    assert (kernel.verdict, kernel.evidence, kernel.metrics["space"].value) == (
        "pass",
        "accelerator",
        1,
    )


@pytest.fixture
def two_gpus(monkeypatch):
    """A mock: what a rank on a GPU would report, with a real assignment."""

    def execute(program, ranks, platform, flags, timeout):
        text = coloring.PROGRAMS[program]
        compiled = coloring.compile_hlo(text, flags=flags) if platform == "cuda" else None
        kind = "gpu" if compiled else "cpu"
        return [hardware.Rank(kind, [1], ["device"], compiled)] * ranks

    monkeypatch.setattr(hardware, "usable_gpus", lambda device: (2, ""))
    monkeypatch.setattr(hardware, "execute", execute)


def test_gpus_are_used_where_there_are_enough(two_gpus):
    results = coloring.execute_originals()
    assert [(r.backend, r.evidence, r.verdict) for r in results] == [
        ("xla:CUDA", "accelerator", "pass"),
        ("xla:CUDA", "accelerator", "pass"),
        ("xla:CPU", "cpu", "wrong"),  # the mock's four ranks got 1
    ]
    assert spaces(results, backend="xla:CUDA") == [1, 1]


def test_the_hardware_checks_never_fall_back_to_the_cpu(two_gpus, monkeypatch):
    monkeypatch.setattr(hardware, "compile_originals", list)
    results = list(hardware.checks())
    assert [(r.case["ranks"], r.backend, r.evidence, r.verdict) for r in results] == [
        (1, "xla:CUDA", "accelerator", "pass"),
        (2, "xla:CUDA", "accelerator", "pass"),
        (4, "xla:CUDA", "none", "skipped"),
    ]
    assert "2 of the 4 GPUs" in results[2].detail


def test_the_hardware_checks_on_a_gpu_host_with_few_packages():
    script = """
import importlib.metadata, sys
absent = "jax jaxlib google cloudpickle IPython matplotlib pydantic click"
sys.modules.update(dict.fromkeys(absent.split()))
importlib.metadata.distributions = lambda **query: []
from explore import host
host.devices = lambda: {"cuda": "a GPU", "cpu": "a CPU"}
from explore.topics.coloring import hardware
print(*{(r.verdict, "[coloring]" in r.detail) for r in hardware.checks()})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "('skipped', True)\n", done.stderr


def join_and_wait(folder, address, dies, rank):
    hardware._join(address, 3, rank, "cpu")
    connections = psutil.Process().net_connections()
    ends = {end.ip for each in connections for end in (each.laddr, each.raddr) if end}
    (folder / f"{rank}.tmp").write_text(" ".join([str(os.getpid()), *ends]))
    (folder / f"{rank}.tmp").rename(folder / f"{rank}.seen")
    while rank != dies or len(list(folder.glob("*.seen"))) < 3:
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_dead_rank_ends_the_case_and_all_stayed_on_loopback(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with pytest.raises(coloring.XlaError, match=r"Rank 1 of 3 crashed.*SIGKILL") as caught:
        hardware.run_ranks(functools.partial(join_and_wait, tmp_path, address, 1), 3, "cpu", 90)
    assert caught.value.verdict == "crash"

    seen = [path.read_text().split() for path in tmp_path.glob("*.seen")]
    assert {ip.removeprefix("::ffff:") for _, *ips in seen for ip in ips} == {"127.0.0.1"}
    deadline = time.monotonic() + 10  # the others would wait for ever
    while (alive := [pid for pid, *_ in seen if psutil.pid_exists(int(pid))]) and (
        time.monotonic() < deadline
    ):
        time.sleep(0.05)
    assert len({pid for pid, *_ in seen}) == 3 and alive == []


@pytest.mark.parametrize("ranks", [0, 17, [2, 2.5]])
def test_bad_ranks_are_refused(ranks):
    with pytest.raises(InputError, match="ranks must be"):
        coloring.execute_originals(ranks)
