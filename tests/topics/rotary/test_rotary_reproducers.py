"""Each finding's script shows it again, and stops doing so when the kernel is right."""

import functools
import os
import runpy
import subprocess
import sys
import time

import pytest
import torch
from driving import isolated
from rotary_faults import FAULTS, naive, squares

from explore import Results
from explore.results import FINDINGS
from explore.topics import rotary
from explore.topics.rotary import hardware

QUICK = {"device": "cpu", "dtypes": "float32"}
SMALL = {"shapes": [(2, 3, 2, 8)]}


@pytest.fixture
def run(tmp_path):
    def run(text, **names):
        (tmp_path / "script.py").write_text(text, encoding="utf-8")
        return runpy.run_path(str(tmp_path / "script.py"), names)

    return run


def scripts(results):
    found = [result.artifacts["reproducer"] for result in results if result.verdict in FINDINGS]
    assert found
    assert not any("INCOMPLETE" in text for text in found)
    return found


def with_kernel(text, name):
    return f"{text.rpartition('reproduce(')[0]}reproduce({name})"


def test_in_a_new_process_with_torch_alone(tmp_path):
    text = scripts(rotary.check(squares, layouts="halves", **SMALL, **QUICK))[0]
    assert f"torch {torch.__version__}" in text
    (tmp_path / "bug.py").write_text(f"import sys; sys.modules['explore'] = None\n{text}")
    done = subprocess.run([sys.executable, "bug.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "AssertionError: out1 is off by up to" in done.stderr


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_it_fails_for_the_faulty_kernel_and_passes_for_a_right_one(fault, run):
    found = scripts(rotary.check(fault, layouts=["contiguous", "halves"], **SMALL, **QUICK))
    for text in (found[0], found[-1]):
        with pytest.raises(AssertionError):
            run(text)
        run(with_kernel(text, "right"), right=naive)


def refuses(*call):
    raise KeyError("no")


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_the_kernel_gets_the_very_tensors_that_check_gave_it(dtype, run):
    seen = []

    def spy(*call):
        layouts = [(t.shape, t.stride(), t.storage_offset(), t.dtype) for t in call[:6]]
        values = [t.nan_to_num(9).tolist() for t in call[:6]]
        seen.append((layouts, values, call[4] is call[0], call[6]))
        refuses()

    layouts = [name for name in rotary.checks.LAYOUTS if "2^31" not in name]
    results = rotary.check(spy, device="cpu", dtypes=dtype, layouts=layouts, seed=5, **SMALL)
    given = seen[::2]  # each failure is tried again, in case it is for want of a GPU
    assert given == seen[1::2]
    seen.clear()
    for result in results:
        text = result.artifacts["reproducer"]
        with pytest.raises(KeyError):
            run(with_kernel(text[text.index("@torch.no_grad") :], "spy"), spy=spy, torch=torch)
    assert seen == given


@pytest.mark.parametrize(
    ("kernel", "options", "verdict", "shown"),
    [
        (lambda *_: os.kill(os.getpid(), 11), {"isolate": True}, "crash", "Segmentation fault"),
        (lambda *_: time.sleep(600), {"timeout": 0.1}, "timeout", "Timeout"),
    ],
)
def test_a_crash_and_a_hang(kernel, options, verdict, shown, tmp_path):
    results = rotary.check(kernel, layouts="contiguous", **options, **SMALL, **QUICK)
    assert results.counts() == {verdict: 4}
    (tmp_path / "bug.py").write_text(scripts(results)[0])
    call = functools.partial(runpy.run_path, str(tmp_path / "bug.py"))
    reply = isolated(call, preload=["torch"], timeout=60)
    assert (reply.ending, shown in reply.log) == ("crash", True)


LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


class Config:
    def to_dict(self):
        return {"rope_scaling": LLAMA3, "rope_theta": 5e5, "max_position_embeddings": 512}


def unscaled(x, positions):
    return rotary.rotate(x, *rotary.cos_sin(positions, 16, base=5e5))


class Rope(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.width, self.after = 64, torch.nn.Dropout().eval()
        self.register_buffer("frequencies", base ** -(torch.arange(32) / 32))

    def forward(self, x, positions):
        angles = positions[:, None] * self.frequencies[: self.width // 2]
        return self.after(rotary.rotate(x, angles.cos(), angles.sin()))


@pytest.mark.parametrize(
    "find",
    [
        lambda: rotary.diagnose(Rope(500), context=64, **QUICK),
        lambda: rotary.diagnose(unscaled, 32, rotary_dim=16, scaling=Config(), seed=3, **QUICK),
        lambda: rotary.diagnose(
            lambda x, offset: unscaled(x, offset[:, None] + torch.arange(x.shape[1])),
            16,
            scaling={
                "full_attention": {"rope_theta": 5e5},
                "sliding_attention": {"rope_theta": 1e4},
            },
            layer_type="sliding_attention",
            batched=True,
            **QUICK,
        ),
        lambda: rotary.check(squares, layouts="offsets past 2^31", **QUICK),
        lambda: rotary.time_workload("base", squares, layout="halves", device="cpu"),
    ],
)
def test_the_other_checks_are_called_again(find, run):
    results = find()
    with pytest.raises(AssertionError) as shown:
        run(scripts(results)[0])
    assert str(shown.value) == results[0].detail


@pytest.mark.needs("triton")
def test_a_finding_of_the_triton_kernel(monkeypatch, run):
    def crashing(label, jobs, *_, **__):
        return Results(job.case.result("crash", str(job.case.values["dtype"])[6:]) for job in jobs)

    monkeypatch.setattr(hardware, "run_jobs", crashing)
    text = scripts(rotary.check_triton())[1]
    with pytest.raises(AssertionError, match=r"^float16$"):
        run(text)


BENCHMARK = """\
# coding: latin-1
import torch
from kernels.benchmark import Benchmark

class Gr\xf6sse(Benchmark):
    def benchmark_one(self):
        self.kernel.apply_rotary(*torch.full((6, 4), 0.5), False)
"""


@pytest.mark.needs("kernels")
def test_a_benchmark_file_is_run_again(tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b.py").write_text(BENCHMARK, encoding="latin-1")
    (text,) = scripts(rotary.run_benchmark(tmp_path / "b.py", squares, device="cpu"))
    with pytest.raises(AssertionError, match="values differ"):
        run(text)


def test_a_rope_that_calls_transformers_is_reproduced(run):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    apply = llama.apply_rotary_pos_emb  # with `kernels` installed, this is a module

    def backwards(x, positions):
        angles = (positions[:, None] * 1e4 ** (-torch.arange(4) / 4)).repeat(1, 2)[None]
        return apply(x, x, angles.cos(), -angles.sin(), unsqueeze_dim=2)[0]

    (text,) = scripts(rotary.diagnose(backwards, 8, context=64, **QUICK))
    with pytest.raises(AssertionError, match="It rotates the other way"):
        run(text)
