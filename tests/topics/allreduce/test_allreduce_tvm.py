"""What the real TVM generates: every one of the original shapes, and the bugs it once had."""

import functools
import re
import signal
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from allreduce_cases import on_pocl

from explore.errors import InputError
from explore.topics import allreduce
from explore.topics.allreduce import compiler, edits, simulation

pytestmark = pytest.mark.needs("tvm")


@functools.cache
def generated(target, ops=("sum", "max")):
    return allreduce.generate_all(ops=ops, targets=target)


planted = functools.cache(allreduce.planted_faults)


def shape_of(result):
    return result.case["d1"], result.case["d2"], result.case["d3"]


def test_cuda_is_right_everywhere_and_has_six_races_which_syncwarp_clears():
    kernels = generated("cuda")
    assert Counter(k.strategy for k in kernels) == {"warp": 162, "multi-warp": 62, "tree": 104}
    results = allreduce.check(kernels, executors="simulator")
    assert {result.evidence for result in results} == {"simulated"}
    assert results.where(check="allreduce/values").counts() == {"pass": 328}
    assert results.where(check="allreduce/hazards").counts() == {"hazard": 6, "pass": 322}
    racy = {(shape_of(r), r.case["op"]) for r in results.where(cause="cuda: a data race")}
    assert racy == {((1, 1, n), op) for n in (48, 100, 201) for op in ("sum", "max")}

    edited = [(k, mended) for k in kernels if (mended := allreduce.mend(k)) != k]
    assert {(kernel.shape, kernel.op) for kernel, _ in edited} == racy
    for kernel, mended in edited:
        assert "__syncwarp" not in kernel.source
        assert mended.source.count("__syncwarp") == kernel.ir.count('tvm_storage_sync("warp")')
        assert allreduce.mend(mended) == mended
    again = allreduce.check([mended for _, mended in edited], executors=["simulator", "nvrtc"])
    assert again.counts() == {"measured": 6, "pass": 12}


def test_metal_asks_for_a_lane_out_of_range_at_25_shapes():
    kernels = generated("metal", ("sum",))
    assert Counter(k.strategy for k in kernels) == {"warp": 65, "multi-warp": 63, "tree": 36}
    results = allreduce.check(kernels, executors="simulator")
    assert results.counts() == {"hazard": 25, "pass": 303}
    flagged = {shape_of(r) for r in results.where(cause="metal: a shuffle out of range")}
    # The broadcast names the row's first thread by its place in the block, not in the warp.
    assert flagged == {
        k.shape for k in kernels if k.strategy == "warp" and np.prod(k.shape) - k.shape[2] >= 32
    }
    mended = [allreduce.mend(kernel) for kernel in kernels if kernel.shape in flagged]
    assert allreduce.check(mended, executors="simulator").counts() == {"pass": 50}


def test_metal_loses_half_of_512_at_16_lanes_and_the_detail_gives_tvm_s_limit():
    results = allreduce.sweep([(1, 1, 256), (1, 1, 512)], ops="sum", targets="metal", lanes=16)
    (wrong,) = results.where(verdict="wrong")
    assert (shape_of(wrong), wrong.backend) == ((1, 1, 512), "simulator:16")
    assert "exceed the 256" in wrong.detail


@pytest.mark.needs("pyopencl")
@pytest.mark.usefixtures("opencl")
@pytest.mark.slow
def test_the_simulator_is_bit_identical_to_pocl_on_all_opencl_kernels():
    kernels, random = generated("opencl"), np.random.default_rng(5)
    assert Counter(kernel.strategy for kernel in kernels) == {"tree": 328}
    inputs = [random.standard_normal((1, *kernel.shape), np.float32) for kernel in kernels]
    unlike_numpy = 0
    for kernel, data, real in zip(kernels, inputs, on_pocl(kernels, inputs), strict=True):
        simulated = allreduce.simulate(kernel, data)
        assert simulated.hazards == ()
        assert simulated.output.tobytes() == real.tobytes(), kernel
        unlike_numpy += kernel.op == "sum" and (simulated.output != data.sum(-1)).any()
    assert unlike_numpy > 100  # so the order of the additions is really being compared


@pytest.mark.parametrize(
    ("fault", "values", "kind", "on_line"),
    [
        ("apache/tvm#17082", "pass", "mask", "__shfl_down_sync(mask_ptr_1"),
        ("apache/tvm#12274", "wrong", "undefined", ", 8, 32)"),
        ("is deleted", "pass", "race", "+ 64)]"),
        ("only the first thread", "pass", "barrier", "__syncthreads"),
        ("array of three", "wrong", "bounds", "red_buf_staging_ptr[(("),
        ("starts from 0", "wrong", None, None),
    ],
)
def test_a_planted_fault_is_caught_and_its_original_is_clean(fault, values, kind, on_line):
    (kernel,) = [k for about, k in planted().items() if fault in about]
    verdicts = [result.verdict for result in allreduce.check(kernel, executors="simulator")]
    assert verdicts == [values, "hazard" if kind else "pass"]
    if kind:
        first = allreduce.simulate(kernel).hazards[0]
        assert first.kind == kind
        assert on_line in kernel.source.split("\n")[first.line - 1]
    original = allreduce.generate(kernel.shape, kernel.op, "cuda")
    assert allreduce.check(original, executors="simulator").counts() == {"pass": 2}


@pytest.mark.parametrize("target", ["cuda", "metal"])
@pytest.mark.parametrize("lanes", [16, 32, 64])
def test_code_generated_for_a_warp_width_is_right_at_that_width(target, lanes):
    shapes = [(1, 1, lanes), (2, 1, 2 * lanes), (1, 1, 3 * lanes), (1, 1, 5), (1, 2, 100)]
    kernels = [allreduce.generate(shape, "sum", target, warp_size=lanes) for shape in shapes]
    assert kernels[0].strategy == "warp"
    kernels = [allreduce.mend(kernel, lanes=lanes) for kernel in kernels]
    results = allreduce.check(kernels, executors="simulator", lanes=lanes)
    assert results.counts() == {"pass": 10}


def test_shapes_off_the_grid_are_generated_and_simulated_even_past_the_thread_limit():
    results = allreduce.sweep([(3, 5, 1), [5, 7, 9], (1, 1, 1500)], executors="simulator")
    assert results.where(check="allreduce/values").counts() == {"pass": 18}
    assert list(results[0].case) == ["d1", "d2", "d3", "op", "target"]
    assert allreduce.generate((3, 5, 1), "max", "cuda").strategy == "copy"


def test_tvm_s_other_reductions_are_right_and_race_only_in_a_partial_warp():
    results = allreduce.sweep_workloads(lengths=[300], device="cpu")
    assert results.where(check="allreduce/workloads/values").counts() == {"pass": 12}
    hazards = results.where(check="allreduce/workloads/hazards")
    assert hazards.where(threads=48).counts() == {"hazard": 5}
    assert hazards.counts() == {"hazard": 5, "pass": 7}


@pytest.mark.parametrize("workload", ["sum_fp16", "prod", "softmax"])
def test_a_workload_that_drops_one_element_is_wrong(workload, monkeypatch):
    build = compiler.build_operator

    def one_short(*arguments):
        source, *rest = build(*arguments)
        return re.sub(r"< (44|75)\)", r"< \1 - 1)", source), *rest

    monkeypatch.setattr(compiler, "build_operator", one_short)
    values, _ = allreduce.sweep_workloads(workload, lengths=[300], threads=[128], device="cpu")
    assert values.verdict == "wrong"


def test_specializing_gives_the_source_that_a_plain_compile_gives():
    tvm = compiler.load_tvm()
    text = allreduce.script("max").replace(", d1: T.int32, d2: T.int32, d3: T.int32", "")
    text = re.sub(r"d([123])", lambda size: ("2", "3", "64")[int(size[1]) - 1], text)
    module = tvm.IRModule({"main": tvm.script.from_source(text, {"T": tvm.script.tirx})})
    plain = tvm.compile(module.with_attr("s_tir", True), {"kind": "cuda", "arch": "sm_90"})
    ours = allreduce.generate((2, 3, 64), "max", "cuda")
    assert plain.mod.imports[0].inspect_source() == ours.source


def test_a_shape_that_tvm_fails_on_costs_only_its_own_result(monkeypatch):
    build = compiler.build
    monkeypatch.setattr(
        compiler, "build", lambda s, *a, **k: build(s, *a, **k) if s[2] < 4 else 1 / 0
    )
    results = allreduce.sweep(
        [(1, 1, 2), (1, 1, 4)], ops="sum", targets="metal", executors="simulator"
    )
    assert results.counts() == {"error": 1, "pass": 2}


def test_an_interrupt_inside_tvm_stops_the_sweep_and_is_no_finding(monkeypatch):
    def interrupting(self, module, info):
        signal.raise_signal(signal.SIGINT)

    watcher = type("Watcher", (), {"ir": "", "run_after_pass": interrupting})
    instrument = compiler.load_tvm().instrument.pass_instrument
    monkeypatch.setattr(compiler, "_watcher", lambda: instrument(watcher))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert set(allreduce.sweep([(1, 1, 2)], executors="simulator").counts()) == {"skipped"}
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_an_interrupt_keeps_a_finding_and_its_reproducer(monkeypatch):
    racy, later = (allreduce.generate((1, 1, 48), "sum", target) for target in ("cuda", "metal"))
    compile_together = simulation.compile_together

    def interrupted_at_metal(kernels, lanes):
        if later in kernels:
            raise KeyboardInterrupt
        return compile_together(kernels, lanes)

    monkeypatch.setattr(simulation, "compile_together", interrupted_at_metal)
    try:
        results = allreduce.check([racy, later], executors="simulator")
    except KeyboardInterrupt:
        pytest.fail("The interrupt was raised, and the finished results are lost.")
    assert [r.verdict for r in results] == ["pass", "hazard", "skipped", "skipped"]
    assert "red_buf0_ptr" in results[1].artifacts["reproducer"]


def test_a_fault_with_no_place_in_another_release_s_source_is_left_out(monkeypatch):
    def renaming(old, new):
        def generate(*point):
            kernel = compiler.generate(*point)
            return replace(kernel, source=re.sub(old, new, kernel.source))

        monkeypatch.setattr(edits, "generate", generate)
        return len(allreduce.planted_faults())

    assert renaming(r"(?<![AB])_ptr", "") == 6  # as TVM 0.25 names its buffers
    assert renaming("staging", "partial") == 5


@pytest.mark.parametrize("fails", [False, True])
def test_the_metal_callback_is_tried_both_ways_and_the_earlier_one_is_restored(fails, monkeypatch):
    tvm, calls = compiler.load_tvm(), []
    if fails:
        monkeypatch.setattr(compiler, "generate", lambda *_: 1 / 0)
    expected = [(False, "error" if fails else "pass"), (True, "error" if fails else "pass")]
    assert [(r.case["callback"], r.verdict) for r in allreduce.check_metal_callback()] == expected
    assert tvm.get_global_func(compiler.METAL_CALLBACK, allow_missing=True) is None

    with compiler.metal_callback(lambda source, target: calls.append(source) or bytearray(b"lib")):
        assert [
            (r.case["callback"], r.verdict) for r in allreduce.check_metal_callback()
        ] == expected
        assert calls == []
        allreduce.generate((1, 1, 2), "sum", "metal")
        assert len(calls) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: allreduce.generate((1, 48), "sum", "cuda"), "three positive integers"),
        (lambda: allreduce.generate((1, 0, 4), "sum", "cuda"), "1 or more; found 0"),
        (lambda: allreduce.generate((1, 1, 4.0), "sum", "cuda"), "whole number"),
        (lambda: allreduce.generate((1, 10**6, 10**6), "sum", "cuda"), "threads.* to 16,384"),
        (lambda: allreduce.generate((1, 1, 4), "mean", "cuda"), "Known: sum, max"),
        (lambda: allreduce.generate((1, 1, 4), "sum", "CUDA"), "Did you mean 'cuda'"),
        (lambda: allreduce.sweep((1, 1, 4)), "shapes is a list"),
        (lambda: allreduce.sweep([]), "one or more"),
        (lambda: allreduce.sweep(ops=[]), "at least one op"),
        (lambda: allreduce.sweep(lanes=8), "Known: 16, 32, 64"),
        (lambda: allreduce.sweep(executors="simulater"), "Did you mean 'simulator'"),
        (lambda: allreduce.sweep(device="gpu"), "Unknown device"),
        (lambda: allreduce.sweep(seed=-1), "seed"),
        (lambda: allreduce.sweep(lane=16), "Did you mean 'lanes'"),
        (lambda: allreduce.sweep(timeout=None), "positive number of seconds"),
        (lambda: allreduce.generate_all(48), "shapes is a list"),
        (
            lambda: allreduce.simulate(allreduce.generate((1, 1, 8), "max", "cuda"), [1.0]),
            r"\[1, 1, 1, 8\]",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_figures_describe_what_they_draw_and_source_stays_text():
    kernels = [allreduce.generate(s, "sum", "cuda") for s in [(1, 1, 12), (1, 1, 48), (2, 1, 64)]]
    results = allreduce.check(kernels, executors="simulator")
    assert "sum of 12 inputs" in allreduce.show_lanes(kernels[0]).alt
    assert (
        "CUDA, multi-warp: 1; CUDA, tree: 1; CUDA, warp: 1"
        in allreduce.show_strategies(kernels).alt
    )
    assert "CUDA, hazard: 1; CUDA, pass: 2" in allreduce.show_verdicts(results).alt
    most = kernels[1].source.count("__syncthreads")
    assert f"tree {most}, multi-warp 2." in allreduce.show_costs(results).alt
    assert allreduce.show_errors(results)._repr_png_()[0].startswith(b"\x89PNG")
    shown = repr(allreduce.show_hazard(kernels[1], allreduce.mend(kernels[1])))
    assert re.search(r"> +float w_8_0", shown)
    assert re.search(r"\+ +__syncwarp\(0xffffu\)", shown)
    assert "red_buf0_ptr[threadIdx.x] = w_8_0;" in repr(allreduce.show_source(kernels[1]))
    marked = replace(kernels[0], source=kernels[0].source + "// <script>")
    assert "<script>" not in allreduce.show_source({"<script>": marked})._repr_html_()
