"""Each kind of finding has a script, and the script fails."""

import ast
import functools
import runpy
import subprocess
import sys
from dataclasses import replace

import pytest
from coloring_samples import NEEDS_COMPILER, NVSHMEM, SAMPLES, compiled_program, copied
from hypothesis import given
from hypothesis import strategies as st

from explore.results import Case
from explore.topics import coloring
from explore.topics.coloring import checks, experiments, hardware

pytestmark = [*NEEDS_COMPILER, pytest.mark.needs("jax")]
KERNEL = coloring.PROGRAMS["mosaic_kernel"]


def run(result):
    exec(result.artifacts["reproducer"], {})


def test_a_hazard_in_a_jax_function_shows_in_a_new_process_with_its_source(tmp_path):
    import jax

    def bare(x):
        return jax.lax.psum(x, "x")

    spec = jax.sharding.PartitionSpec("x")
    sharded = jax.shard_map(bare, in_specs=spec, out_specs=spec, check_vma=False)
    compiled = coloring.compile_jax(sharded, (4096,), mesh={"x": 4}, flags=NVSHMEM)
    (hazard,) = coloring.audit(compiled).where(verdict="hazard")
    script = hazard.artifacts["reproducer"]
    assert "# def bare(x):" in script and f"jaxlib {jax.lib.__version__}" in script
    assert __file__ in compiled.hlo and __file__ not in "".join(hazard.artifacts.values())
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "AssertionError: Parameter 0 (4,096 bytes) is colored 1" in done.stderr
    exec(script.replace(coloring.NVSHMEM, coloring.USER_BUFFERS), {})  # which cures it


def test_a_hazard_on_another_gpu_and_one_in_a_dump(tmp_path):
    hopper = replace(coloring.TARGETS["H100"], name="H200")
    with pytest.raises(AssertionError, match="an operand of kernel"):
        run(coloring.check(KERNEL, target=hopper)[0])
    folder = copied("0.10.0", tmp_path / "it's here")
    hazard = coloring.audit(coloring.load_dump(folder))[1]
    assert str(tmp_path) not in hazard.artifacts["reproducer"]
    with pytest.raises(AssertionError, match="Constant"):
        runpy.run_path(hazard.save_reproducer(tmp_path / "bug.py"))
    clean = coloring.audit(coloring.load_dump(SAMPLES / "0.12.1"))
    assert not any(result.artifacts for result in clean)


def test_a_refusal_and_a_hang():
    with pytest.raises(coloring.XlaError, match="does not exist: z"):
        run(coloring.check(KERNEL.replace("(input)", "(z)"))[0])
    with pytest.raises(coloring.XlaError, match=r"stopped after 0\.01 s"):
        run(coloring.check(KERNEL, timeout=0.01)[0])


def test_a_damaged_rank(tmp_path):
    for rank in "01":
        copied("0.12.1", tmp_path / "job" / rank)
    for path in (tmp_path / "job/1").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    with pytest.warns(UserWarning, match="truncated"):
        (error,) = coloring.audit(coloring.load_dump(tmp_path / "job")).where(verdict="error")
        script = error.save_reproducer(tmp_path / "bug.py")
        with pytest.raises(AssertionError, match="is truncated"):
            runpy.run_path(script)
    copied("0.12.1", tmp_path / "job/1")
    runpy.run_path(script)


def test_a_large_constant_is_only_in_the_file_beside_the_script(tmp_path):
    values = ", ".join(f"{n}.8125" for n in range(300))
    text = KERNEL.replace("s32[1,4] parameter(0)", f"f32[300] constant({{{values}}})")
    (hazard,) = coloring.check(text).where(verdict="hazard")
    assert ".8125" not in "".join(hazard.artifacts.values())
    assert "custom-call(input)" in hazard.artifacts["reproducer"]
    with pytest.raises(AssertionError, match=r"an operand of kernel.*1,200 bytes"):
        runpy.run_path(hazard.save_reproducer(tmp_path / "bug.py"))


def test_a_wrong_color_and_a_surveyed_hazard(monkeypatch):
    """The fault is planted: whatever the flags, XLA gives what it compiled without them."""
    plain = compiled_program("nvshmem_all_reduce")
    monkeypatch.setattr(experiments, "compile_all", lambda requests: [plain] * len(requests))
    with pytest.raises(AssertionError, match="Expected collective memory"):
        run(coloring.compile_originals().where(verdict="wrong")[0])
    with pytest.raises(AssertionError, match="is in space 0"):
        run(coloring.survey("all-gather")[0])


def test_a_wrong_sum(monkeypatch):
    ranks = [hardware.Rank("cpu", [7], ["device"], None)] * 2
    monkeypatch.setattr(hardware, "execute", lambda *arguments, **options: ranks)
    with pytest.raises(AssertionError, match=r"The ranks got \[7, 7\]"):
        run(coloring.execute_originals([2], device="cpu")[1])


@given(st.text(st.sampled_from("a\\'\"\n\r\t{}é\0 ")))
def test_the_modules_text_stays_text(text):
    recipe = functools.partial(coloring.compile_hlo, text)
    error = checks.with_reproducer(Case("c", {}, "xla").result("error"), recipe)
    (call,) = [
        n for n in ast.parse(error.artifacts["reproducer"]).body if isinstance(n, ast.Assign)
    ]
    assert call.value.args[0].value == text
