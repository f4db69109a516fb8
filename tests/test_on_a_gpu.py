"""What only a real NVIDIA GPU can show, beyond the hardware bundle's own checks."""

import numpy as np
import pytest
import torch

from explore import cuda, host, race
from explore.topics import rotary

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs an NVIDIA GPU, and the cuda extra"
)

SCALE = "__global__ void scale(float* x, int step, float by) { x[threadIdx.x * step] *= by; }"


def test_auto_picks_the_gpu_and_nothing_is_idle():
    assert host.pick_device() == host.pick_device(library="cupy") == "cuda"
    assert "idle" not in host.description()


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_repeated_rotary_call_reads_new_values_and_is_still_checked(interleaved):
    x = torch.empty(2, 16, 4, 64, device="cuda")
    x1, x2 = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    cos, sin = (table[:, None].cuda() for table in rotary.cos_sin(range(16), 64))
    for conj, stream in [(False, None), (False, None), (True, None), (False, torch.cuda.Stream())]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            x.normal_()
            expected = torch.complex(x1, x2) * torch.complex(cos, -sin if conj else sin)
            version = x._version
            rotary.apply_rotary(x1, x2, cos, sin, x1, x2, conj)
            torch.testing.assert_close(torch.complex(x1, x2), expected)
            assert x._version > version
    with pytest.raises(ValueError, match="requires a gradient"):
        rotary.apply_rotary(x1, x2, cos.requires_grad_(), sin, x1, x2, False)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_kernel_writes_through_views_that_live_on_the_gpu(device):
    import cupy

    for x in (torch.ones(8, device="cuda"), cupy.ones(8, "float32"), np.ones(8, "float32")):
        run = cuda.launch(cuda.compile(SCALE), x[1::2], 2, 3.0, grid=1, block=4, device=device)
        assert x.tolist() == [1, 3] * 4
        assert run.evidence == ("accelerator" if device == "cuda" else "simulated")


def test_check_takes_values_from_the_gpu_and_hazards_from_the_simulator():
    x, kernel = np.ones(4, "float32"), cuda.compile(SCALE)
    for by, verdict in ((3.0, "pass"), (2.0, "wrong")):
        values, hazards = cuda.check(kernel, x, 1, by, grid=1, block=4, expected={0: 3 * x})
        assert (values.verdict, values.evidence) == (verdict, "accelerator")
        assert (hazards.verdict, hazards.evidence) == ("pass", "simulated")


def test_race_gives_each_contestant_the_clock_that_suits_it():
    x, on_cpu = torch.ones(2**22, device="cuda"), torch.ones(2**16)
    contestants = {
        "kernel": x.neg_,
        "no output": lambda: (x.neg_(), None)[1],
        "waits": lambda: x.sum().item(),
        "cpu": on_cpu.neg_,
    }
    timed_on_gpu = ["launch" in result.metrics for result in race(contestants)]
    assert timed_on_gpu == [True, True, False, False]
