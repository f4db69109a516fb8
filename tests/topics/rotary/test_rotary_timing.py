import codecs
from types import SimpleNamespace

import pytest
import torch

from explore.errors import InputError
from explore.topics import rotary

FILE = """\
import torch
from kernels.benchmark import Benchmark


class Turning(Benchmark):
    seed = 42

    def setup(self, seq=4, dtype=torch.float32):
        self.x = torch.randn(2, seq, 2, 16, device=self.device).to(dtype)
        self.cos, self.sin = torch.randn(2, seq, 1, 8, device=self.device).to(dtype)
        self.out = self.x.clone()

    def benchmark_copying(self):
        self.out.copy_(self.x)
        self.benchmark_bare()

    def verify_copying(self):
        a, b = self.x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, a * self.sin + b * self.cos], -1)

    def setup_narrow(self):
        self.setup(64, torch.bfloat16)

    benchmark_narrow, verify_narrow = benchmark_copying, verify_copying

    def benchmark_bare(self):
        a, b = self.out.chunk(2, -1)
        self.kernel.apply_rotary(a, b, self.cos, self.sin, a, b, conj=False)
"""
QUICK = {"device": "cpu", "rounds": 8}
needs_kernels = pytest.mark.needs("kernels")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "benchmark.py").write_text(FILE)
    return tmp_path / "benchmark.py"


def slightly_off(x1, x2, cos, sin, out1, out2, conj):
    rotary.apply_rotary(x1, x2, cos, sin, out1, out2, conj)
    out2 += 1e-3


@needs_kernels
def test_each_workload_is_verified_and_timed(path):
    state = torch.get_rng_state()
    results = rotary.run_benchmark(path, **QUICK)
    assert results.counts() == {"measured": 11, "pass": 5}
    steps = [(r.case["step"], r.case.get("contestant")) for r in results.where(workload="narrow")]
    assert steps == [
        ("verify", None),
        ("fp64", None),
        ("method", "verify"),
        ("method", "benchmark"),
        ("kernel", "eager"),
        ("kernel", "kernel"),
    ]
    assert all(r.metrics["ratio"].interval for r in results.where(verdict="measured"))
    after = torch.get_rng_state()
    torch.set_rng_state(state)
    torch.randint(2**31, ())  # like a sweep, it takes one draw, and leaves no seed of its own
    assert torch.equal(torch.get_rng_state(), after)
    assert [child.name for child in path.parent.iterdir()] == ["benchmark.py"]


@needs_kernels
def test_every_timed_call_gets_the_same_seeded_input(path):
    seen = set()

    def spy(*args, **kwargs):
        if args[0].dtype == torch.float32:
            seen.add(float(args[0][0, 0, 0, 0]))
        rotary.apply_rotary(*args, **kwargs)

    results = rotary.run_benchmark(path, SimpleNamespace(apply_rotary=spy), **QUICK)
    assert set(results.counts()) == {"measured", "pass"}
    first = torch.randn(2, 4, 2, 16, generator=torch.Generator().manual_seed(42))[0, 0, 0, 0]
    assert seen == {float(first)}


@needs_kernels
def test_a_function_need_not_use_the_same_argument_names(path):
    def renamed(a, b, c, s, p, q, backwards):
        rotary.apply_rotary(a, b, c, s, p, q, backwards)

    assert set(rotary.run_benchmark(path, renamed, **QUICK).counts()) == {"measured", "pass"}


@needs_kernels
def test_an_error_that_a_loose_tolerance_would_pass_is_wrong_and_not_timed(path):
    results = rotary.run_benchmark(path, slightly_off, **QUICK)
    assert results.where(workload="copying").counts() == {"wrong": 2}
    assert results.where(workload="bare").counts() == {"wrong": 1}


@needs_kernels
def test_verify_may_be_what_sets_the_output(path):
    source = FILE.replace("self.out", "self.work")
    path.write_text(
        source.replace("a, b = self.x.", "self.out = self.work\n        a, b = self.x.")
    )
    assert rotary.run_benchmark(path, **QUICK).counts() == {"measured": 11, "pass": 5}


@needs_kernels
def test_one_workload_that_raises_leaves_the_others(path):
    path.write_text(FILE.replace("self.setup(64, torch.bfloat16)", "raise KeyError('no')"))
    results = rotary.run_benchmark(path, **QUICK)
    assert results.where(workload="narrow").counts() == {"error": 1}
    assert results.where(workload="copying").counts() == {"measured": 4, "pass": 2}


@needs_kernels
def test_a_file_as_windows_saves_it_may_import_its_neighbour(tmp_path):
    (tmp_path / "bench_shapes.py").write_text("HEADS = 2")
    path = tmp_path / "my bench (2).py"
    path.write_bytes(
        codecs.BOM_UTF8 + f"# größer\nimport bench_shapes\n{FILE}".replace("\n", "\r\n").encode()
    )
    assert rotary.run_benchmark(str(path), **QUICK).counts()["pass"] == 5


@needs_kernels
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "is not a file"),
        ("x = 1", "defines no subclass"),
        ("def (", "SyntaxError.*line 1"),
        ("\nimport absent_module", "line 2 cannot be loaded: ModuleNotFoundError"),
    ],
)
def test_a_file_that_is_no_benchmark(tmp_path, text, message):
    if text:
        (tmp_path / "b.py").write_text(text)
    with pytest.raises(InputError, match=message):
        rotary.run_benchmark(tmp_path / "b.py")


@pytest.mark.parametrize(("layout", "dtype"), [("contiguous", "float32"), ("halves", "bfloat16")])
def test_bandwidth_counts_one_read_and_one_write(layout, dtype):
    verified, *timed = results = rotary.time_workload("base", layout=layout, dtype=dtype, **QUICK)
    assert verified.verdict == "pass"
    assert [r.case["contestant"] for r in timed] == ["memory floor", "kernel", "eager"]
    size = 2 * 128 * 8 * 64 * getattr(torch, dtype).itemsize
    for result in timed:
        moved = result.metrics["bandwidth"].value * 1e9 * result.metrics["time"].value
        assert moved == pytest.approx(2 * size)
    assert "base, kernel: " in rotary.show_speed(results).alt


def test_one_wrong_value_in_the_large_workload_stops_its_timing():
    def spoils_the_last(*call):
        rotary.apply_rotary(*call)
        call[5][-1, -1, -1, -1] += 1e-4

    (result,) = rotary.time_workload("large", spoils_the_last, **QUICK)
    assert result.verdict == "wrong"
    assert "out2[0, 31, 31, 63]" in result.detail
    assert "the block that starts at [7, 480, 0, 0]" in result.detail
