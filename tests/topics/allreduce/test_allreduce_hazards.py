"""Each kind of hazard is found, at its line and its threads, and its harmless twin is not."""

import itertools

import pytest
from allreduce_cases import answers, run, written
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from explore.topics import allreduce

pytestmark = pytest.mark.needs("nvidia.cuda_nvrtc")
ALL = "0xffffffffffffffffull"
FILL = "__shared__ float s[128]; s[t] = t;\n"
ALL_READ = FILL + "__syncthreads(); B[t] = s[0]; __syncwarp();\n"


def found(*arguments, **options):
    return [(hazard.kind, hazard.line) for hazard in run(*arguments, **options).hazards]


def test_a_race_names_both_lines_and_both_threads_though_the_values_are_right():
    done = run(FILL + "\nB[t] = s[t == 2 ? 5 : t];")
    (race,) = done.hazards
    assert (race.kind, race.line, race.other_line) == ("race", 3, 1)
    assert race.threads == ((0, 2, 0), (0, 5, 0))
    assert "s[5]" in race.message
    assert done.output.ravel().tolist() == [0, 1, 5, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(("lanes", "races"), [(16, True), (32, False), (64, False)])
def test_a_warp_barrier_orders_one_warp_only(lanes, races):
    body = FILL + "__syncwarp(); B[t] = s[t ^ 16];"
    assert found(body, 128, lanes=lanes) == [("race", 2)] * races


@pytest.mark.parametrize(
    ("body", "hazards"),
    [
        (FILL + "__syncthreads(); B[t] = s[t ^ 32];\ns[t] = 0;", [("race", 3)]),
        (ALL_READ + "if (t == 32) s[0] = 1;", [("race", 3)]),
        (ALL_READ + "if (t == 0) s[0] = 1;", [("race", 3)]),
        (FILL + "__shfl_sync(~0u, t, 0); B[t] = s[t ^ 1];", [("race", 2)]),
        ("__shared__ float s; s = t;\n__syncthreads(); B[t] = s;", [("race", 1)]),
        ("B[t] = 0; __syncthreads();\nB[0] += A[t];", [("race", 2)]),
        ("B[t] = 0;\nif (t < 40) __syncthreads();", [("barrier", 2)]),
        ("B[t] = 0; for (int i = t; i < 100; i += 64)\n__syncthreads();", [("barrier", 2)]),
        ("B[t] = 0; if (t > 3) return;\n__syncthreads();", []),
        ("B[t] = 0; if (t < 16)\n__syncwarp();", [("mask", 2)]),
        ("B[t] = 0; if (t < 16) __syncwarp(0xffff); if (t < 32) __syncwarp();", []),
        ("B[t] = 0; if (t > 3) return; __syncwarp(); B[t] = __shfl_sync(~0u, t, 3);", []),
        ("B[t] = 0; if (t < 8)\n__shfl_down_sync(~0u, t, 1);", [("mask", 2)]),
        ("\nB[t] = __shfl_sync(0xfffffffe, t, 1);", [("mask", 2)]),
        ("\nB[t] = __shfl_sync(t == 3 ? 0xff : ~0u, t, 1);", [("mask", 2)]),
        ("B[t] = __shfl_xor_sync(0xffffu << (t & 16), t, 1);", []),
        ("\nB[t] = __shfl_xor_sync(0xffffu << (t & 16), t, 16);", [("undefined", 2)]),
        ("int m = __ballot_sync(~0u, t < 5); B[t] = t < 5 ? __shfl_sync(m, t, 4) : 0;", []),
        ("\nB[t] = __shfl_sync(~0u, t, 0, 12);", [("lane", 2)]),
        ("int n = 32;\nuint m = (1u << n) - 1;\n__syncwarp(m); B[t] = 0;", [("undefined", 2)]),
        ("B[t] = 0;\nfloat x = A[t - 1];", [("bounds", 2)]),
        ("float r[2]; B[t] = 0;\nr[t] = 1;", [("bounds", 2)]),
        ("float a[4], b[4]; B[t] = b[t & 3] = 0;\na[t % 5] = b[t & 3];", [("bounds", 2)]),
        ("float a[1]; float b[1]; B[t] = b[0] = 0;\na[1] = b[0];", [("bounds", 2)]),
        ("float a[1]; volatile int v = 1; int w = 2, *p = &w; a[0] = v + *p; B[t] = a[0];", []),
        ("B[t] = 0;\nB[t + 1u - 2u] = 0;", [("bounds", 2), ("race", 2)]),
        ("if (t) B[t] = 0;", [("undefined", 1)]),
        ("float x;\nfloat y = x * 0;\nB[t] = max(y, 1.0f);", [("undefined", 2)]),
        ("float x; float y = x + 1; y = 2; B[t] = t < 99 ? y : x;", []),
        ("float x; B[t] = t > 99 && x > 0;", []),
        ("float x, y = 0;\nif (x > 1) y = 1;\nB[t] = y;", [("undefined", 2)]),
        ("float x, y = 0; if (x > 1) y = 1; B[t] = 3;", []),
        ("int i; B[t] = 0;\nfloat x = A[i];", [("undefined", 2)]),
        ("int i; B[t] = 0;\nwhile (i) {}", [("undefined", 2)]),
        ("int i; B[t] = 0;\nif (i) __syncthreads();", [("undefined", 2)]),
        ("int i; B[t] = 0;\nif (i) return;", [("undefined", 2)]),
        ("\nB[t] = 6 / (t - 3);", [("undefined", 2)]),
        ("__shared__ float s[2]; if (!t) s[0] = 1; __syncthreads();\nB[t] = s[t & 1];",
         [("undefined", 2)]),
    ],
)  # fmt: skip
def test_in_cuda(body, hazards):
    assert found(body, 64) == hazards


@pytest.mark.parametrize(
    ("target", "barrier", "orders"),
    [
        ("opencl", "barrier(CLK_LOCAL_MEM_FENCE)", True),
        ("opencl", "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)", True),
        ("opencl", "barrier(CLK_GLOBAL_MEM_FENCE)", False),
        ("metal", "threadgroup_barrier(mem_flags::mem_threadgroup)", True),
        ("metal", "simdgroup_barrier(mem_flags::mem_threadgroup)", True),
        ("metal", "threadgroup_barrier(mem_flags::mem_none)", False),
    ],
)
def test_a_barrier_orders_only_the_memory_that_it_names(target, barrier, orders):
    shared = {"opencl": "__local", "metal": "threadgroup"}[target]
    body = f"{shared} float s[8]; s[t] = t; {barrier}; B[t] = s[7 - t];"
    assert found(body, 8, target) == [("race", 1)] * (not orders)


@pytest.mark.parametrize("lanes", [16, 32, 64])
@pytest.mark.parametrize("width", [4, 16, None])
def test_shuffles_read_the_lanes_that_cuda_documents(lanes, width):
    span, threads = width or lanes, range(128)
    expected = {
        "_sync": [t - t % span + 5 % span for t in threads],
        "_down_sync": [t + 5 if t % span + 5 < span else t for t in threads],
        "_up_sync": [t - 5 if t % span >= 5 else t for t in threads],
        "_xor_sync": [t ^ 5 if (t ^ 5) // span <= t // span else t for t in threads],
    }
    for name, sources in expected.items():
        call = f"__shfl{name}({ALL}, A[t], 5{f', {width}' if width else ''})"
        assert answers(f"B[t] = {call};", 128, lanes=lanes) == sources


def test_a_metal_lane_out_of_range_wraps_and_says_that_this_is_an_assumption():
    body = "B[t] = simd_shuffle(A[t], 33);"
    done = run(body, 64, "metal")
    assert done.output.ravel().tolist() == [1] * 32 + [33] * 32
    assert [(h.kind, "only if the hardware wraps" in h.message) for h in done.hazards] == [
        ("lane", True)
    ]
    assert answers(body, 64, "metal", lanes=64) == [33] * 64


THREADS = (0, 1, 2, 16, 17, 32)  # in three warps of 16, and several on the same lane
groups = st.sets(st.sampled_from(THREADS), min_size=1, max_size=3)
events = st.one_of(
    st.tuples(st.just("read"), groups, st.integers(0, 1)),
    st.tuples(
        st.just("write"), st.sets(st.sampled_from(THREADS), min_size=1, max_size=1), st.just(0)
    ),
    st.tuples(st.just("warp"), st.sets(st.sampled_from(THREADS), min_size=2), st.just(0)),
    st.tuples(st.just("block"), st.just(set(THREADS)), st.just(0)),
)


def first_race(program):
    """By the definition: keep every access, and for each thread the set ordered before it."""
    accesses, before = [], {thread: set() for thread in THREADS}
    for step, (kind, threads, address) in enumerate(program):
        if kind in ("warp", "block"):
            warp = (lambda t: t // 16) if kind == "warp" else (lambda t: 0)
            for _, together in itertools.groupby(sorted(threads), warp):
                together = list(together)
                known = set().union(*(before[thread] for thread in together))
                before.update({thread: set(known) for thread in together})
            continue
        for thread in threads:
            for number, (other_kind, other_address) in enumerate(accesses):
                clash = other_address == address and "write" in (kind, other_kind)
                if clash and number not in before[thread]:
                    return step
            before[thread].add(len(accesses))
            accesses.append((kind, address))
    return None


@settings(max_examples=10, phases=[Phase.generate])
@given(st.lists(st.lists(events, min_size=2, max_size=8), min_size=30, max_size=30))
def test_the_detector_agrees_with_the_definition_of_a_race(programs):
    kernels = [written(as_source(program), 48) for program in programs]
    results = allreduce.check(kernels, executors="simulator", lanes=16)
    for program, result in zip(programs, results.where(check="allreduce/hazards"), strict=True):
        if (step := first_race(program)) is None:
            assert result.verdict == "pass", program
        else:
            assert result.cause == "cuda: a data race", program
            assert result.detail.startswith(f"line {step + 2}:"), program


def as_source(program):
    lines = ["__shared__ float s[2]; float x; B[t] = 0;"]
    for kind, threads, address in program:
        only = f"if ({' || '.join(f't == {thread}' for thread in threads)})"
        lines.append(
            {
                "read": f"{only} x = s[{address}];",
                "write": f"{only} s[{address}] = 1;",
                "warp": f"{only} __syncwarp(__activemask());",
                "block": "__syncthreads();",
            }[kind]
        )
    return "\n".join(lines)


@pytest.mark.parametrize("target", ["metal", "opencl"])
def test_outside_cuda_an_early_return_still_leaves_a_barrier_divergent(target):
    barrier = {"metal": "threadgroup_barrier(mem_flags::mem_none)", "opencl": "barrier(0)"}[target]
    assert found(f"B[t] = 0; if (t > 3) return;\n{barrier};", 8, target) == [("barrier", 2)]


@pytest.mark.quick
@pytest.mark.parametrize("lanes", [16, 64])
def test_metal_s_simd_functions_cover_the_active_lanes_of_one_group(lanes):
    body = """float v = A[t]; B[t] = -1; if (t % 3) B[t] = simd_sum(v) + 4096 * simd_max(v)
        - simd_min(t) + simd_prefix_exclusive_sum(v) - simd_broadcast_first(v);"""
    expected = []
    for t in range(70):
        group = [u for u in range(70) if u // lanes == t // lanes and u % 3]
        value = sum(group) + 4096 * max(group, default=0) - 2 * min(group, default=0)
        expected.append(value + sum(u for u in group if u < t) if t % 3 else -1)
    assert answers(body, 70, "metal", lanes=lanes) == expected


def test_an_unset_variable_is_found_in_a_batch_too():
    """The compiler would put a constant in its place, so that kernel has to be compiled alone."""
    kernels = [written("B[t] = A[t];"), written("float x; B[t] = A[t] + x * 0;")]
    results = allreduce.check(kernels, executors="simulator").where(check="allreduce/hazards")
    assert [result.verdict for result in results] == ["pass", "hazard"]


def test_a_hazard_in_a_hand_written_kernel_does_not_speak_of_tvm():
    _, hazards = allreduce.check(written("B[0] = A[t];"), executors="simulator")
    assert (hazards.verdict, "TVM" in hazards.detail) == ("hazard", False)


def test_order_is_passed_on_from_one_warp_barrier_to_the_next():
    def chain(first, second):
        meet = "if ({0} >> t & 1) __syncwarp({0});"
        return found(FILL + meet.format(first) + meet.format(second) + "B[t] = s[t == 2 ? 0 : t];")

    assert chain(0b011, 0b110) == []
    assert chain(0b110, 0b011) == [("race", 2)]
