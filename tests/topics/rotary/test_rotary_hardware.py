"""`hardware.checks`, with no accelerator and with stand-ins for one."""

import subprocess
import sys

import pytest
import torch

from explore import Results, host
from explore.errors import InputError
from explore.topics import rotary
from explore.topics.rotary import hardware

# The CPU stands in for a GPU that has only the packages of a bare host.
ON_A_BARE_HOST = """
import sys
sys.modules.update(dict.fromkeys(
    "tvm pycparser cloudpickle matplotlib IPython pydantic click safetensors".split()
))
import explore
from explore.topics.rotary import hardware
print(*{(r.check, r.verdict, r.evidence) for r in hardware._on_gpu("cpu")})
"""


def test_a_bare_host_has_all_that_it_needs():
    done = subprocess.run([sys.executable, "-c", ON_A_BARE_HOST], capture_output=True, text=True)
    assert done.stdout.count("(") == 2, done.stdout + done.stderr
    assert "('rotary/apply_rotary', 'pass', 'cpu')" in done.stdout
    assert "('rotary/rotate', 'pass', 'cpu')" in done.stdout


def test_without_an_accelerator_each_path_is_a_skip(monkeypatch):
    monkeypatch.setattr(host, "devices", lambda: {"cpu": ""})
    results = Results(hardware.checks())
    backends = ["torch:cuda", "torch:mps", "torch-xla:TPU", "torch-xla:NEURON"]
    assert [result.backend for result in results] == backends
    assert {(result.verdict, result.evidence) for result in results} == {("skipped", "none")}


@pytest.mark.needs("triton")
def test_a_gpu_that_torch_cannot_use_is_explained_and_is_no_finding(monkeypatch):
    monkeypatch.setattr(host, "devices", lambda: {"cuda": "Mock GPU", "cpu": ""})
    monkeypatch.setattr(host, "_trial", lambda library, kind: "it is a CPU build")
    monkeypatch.delenv(host.DEVICE_VARIABLE, raising=False)
    skip = next(hardware.checks())
    assert (skip.verdict, skip.detail) == ("skipped", host.obstacle("cuda"))
    with pytest.raises(InputError, match=r"(?s)cannot use the Mock GPU.*choose the device cpu"):
        rotary.check(rotary.apply_rotary, device="cuda")
    checked = rotary.check(rotary.apply_rotary, layouts="halves", dtypes="float32")
    assert {(result.verdict, result.evidence) for result in checked} == {("pass", "cpu")}
    assert rotary.diagnose(hardware._rope, device=torch.device("cpu")).counts() == {"pass": 3}
