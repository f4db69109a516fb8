import functools
import re

import pytest
import torch

import explore
from explore import cuda
from explore.results import Results
from explore.topics import rotary
from explore.topics.rotary import hardware

pytestmark = pytest.mark.needs("triton")


def test_our_kernel_is_right_on_the_simulator_and_compiles(monkeypatch):
    few = functools.partial(rotary.check, layouts="interleaved", shapes=[(2, 5, 3, 8)])
    monkeypatch.setattr(hardware, "check", few)
    results = Results(hardware._simulate(0, torch.bfloat16))
    assert {(r.verdict, r.evidence) for r in results} == {("pass", "simulated")}
    compiled = hardware._compile(torch.bfloat16)
    assert ".target sm_90" in compiled.artifacts["PTX"]
    stores = re.findall(r"st\.global(?:\.v(\d))?\.[a-z](\d+)", compiled.artifacts["PTX"])
    assert {int(lanes or 1) * int(bits) for lanes, bits in stores} == {128}


def test_our_kernel_has_the_bits_of_the_cpu_kernel():
    every_bf16 = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    six_axes = torch.randn([3] * 6)[:2, :2, :2, :2, :2, :2]
    for x1 in (every_bf16, six_axes, torch.randn(2500).half(), torch.tensor(2.0)):
        # Products by powers of two are exact, so it does not matter that a GPU fuses them.
        inputs = x1, *(torch.full(x1.shape, value, dtype=x1.dtype) for value in (0.3, 0.5, 0.25))
        ours, theirs = torch.zeros(2, 2, *x1.shape, dtype=x1.dtype)
        with cuda.capture() as captured:
            rotary.apply_rotary(*inputs, *theirs, True)
        rotary.apply_rotary(*inputs, *ours, True)
        assert set(captured.results.counts()) == {"pass"}
        assert explore.compare(theirs, ours, rtol=0, atol=0).mismatches == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_our_kernel_on_a_gpu():
    results = rotary.check(rotary.apply_rotary, device="cuda")
    ran = [result for result in results if result.verdict != "skipped"]
    assert {(result.verdict, result.evidence) for result in ran} == {("pass", "accelerator")}
