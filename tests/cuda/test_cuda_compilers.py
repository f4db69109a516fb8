"""Which compiler reads a source, that both read it alike, and what is said when neither can."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from explore import cuda, packages
from explore.cuda import nvcc, sources
from explore.errors import InputError

pytestmark = pytest.mark.needs("nvidia.cu13")
HOST_CODE = "#include <cstdio>\nint main() { k<<<1, 1>>>(nullptr); }"


@pytest.fixture(autouse=True)
def runs_of_nvcc(monkeypatch, tmp_path):
    monkeypatch.setenv("EXPLORE_CACHE", str(tmp_path / "cache"))
    runs, wait = [], nvcc._wait
    monkeypatch.setattr(nvcc, "_wait", lambda *given: runs.append(given) or wait(*given))
    return runs


def written(kernel, count=1):
    y = np.zeros(count, "i4")
    assert not cuda.launch(kernel, y, grid=1, block=1, device="cpu").hazards
    return y.tolist()


def test_both_compilers_give_the_same_program(runs_of_nvcc):
    source = """#include <cmath>
    #include <cstdint>
    #include <type_traits>
    __global__ void k(int* y) {
      y[0] = std::is_same_v<int64_t, long> + 2 * std::is_same_v<uint64_t, size_t>;
      y[1] = std::is_same_v<decltype(INT64_MAX), long> + 2 * std::is_same_v<uintptr_t, ulong>;
      y[2] = 4 * std::abs(y[2] - 0.75f) + 40 * abs(y[2] - 0.25f);
      y[3] = __cplusplus;
      y[4] = sizeof(INFINITY + NAN);
    }
    """
    assert written(cuda.compile(source), 5) == [3, 3, 13, 201703, 4] and not runs_of_nvcc
    whole = cuda.compile(f"{source}__global__ void other() {{}}\n{HOST_CODE}", "k")
    assert written(whole, 5) == [3, 3, 13, 201703, 4] and len(runs_of_nvcc) == 1


def test_math_on_mixed_arguments_has_the_same_types_in_both_compilers(runs_of_nvcc):
    binary = ["fmin", "fmax", "fmod", "fdim", "atan2", "hypot", "remainder", "nextafter"]
    pairs = ["1, 1.0f", "1.0f, 1u", "1L, 1.0f", "1.0f, 1.0f", "1.0, 1.0"]
    calls = [f"{function}({pair})" for function in binary for pair in pairs]
    source = f"__global__ void k(int* y) {{ {''.join(f'*y++ = sizeof({c});' for c in calls)} }}\n"
    quick = written(cuda.compile(source), len(calls))
    assert not runs_of_nvcc and quick == written(cuda.compile(source + HOST_CODE), len(calls))


def test_what_nvrtc_would_read_otherwise_goes_to_nvcc():
    source = """#include <climits>
    #ifndef SHRT_MAX
    #define SHRT_MAX 1
    #endif
    __global__ void k(int* y) { *y = SHRT_MAX; }"""
    assert written(cuda.compile(source)) == [32767]
    assert written(cuda.compile("__global__ void k(int* y) { *y = sizeof(pow(1.0f, 2)); }")) == [8]


@pytest.mark.parametrize(
    "condition", ["CUDA_VERSION >= 11000", "NEW", "defined(__linux__) && __has_include(<vector>)"]
)
def test_a_condition_takes_the_branch_that_a_build_would(condition):
    source = f"""#include <cuda.h>
    #define NEW (RAND_MAX > 9)
    __global__ void k(int* y) {{
    #if {condition}
      *y = 1;
    #endif
    }}"""
    assert written(cuda.compile(source)) == [1]


def test_a_source_may_turn_its_own_assertions_on_and_off():
    source = "#include <assert.h>\n__global__ void k(int* y) { assert(++*y); }"
    assert written(cuda.compile(f"#define NDEBUG\n{source}")) == [0]
    assert written(cuda.compile(f"#undef NDEBUG\n{source}", defines={"NDEBUG": None})) == [1]


def test_a_macro_reaches_nvcc_as_it_is():
    source = "__global__ void k(int* y) { *y = SUM + sizeof(TEXT); assert(false); }\n"
    defines = {"SUM": "max(10, 20)", "TEXT": '"$HOME"', "NDEBUG": None}
    assert written(cuda.compile(f"#include <cassert>\n{source}{HOST_CODE}", defines=defines)) == [
        26
    ]


@given(st.permutations(["#define A B", "#define B (C + 1)", "// #if D", "#if A\n#elif E > 0x1F"]))
def test_the_macros_that_decide_a_condition_are_followed_through_definitions(lines):
    assert sources.macros_tested("\n".join(lines), ["E"]) == {"C"}


def test_a_whole_file_names_its_own_lines_and_is_compiled_again_only_when_changed(
    tmp_path, runs_of_nvcc
):
    (tmp_path / "my headers").mkdir()
    header, main = tmp_path / "my headers/put.cuh", tmp_path / "my $(kernel) é.cu"
    main.write_text(
        "#include <put.cuh>\nnamespace mine { template <int N>\n"
        "static __global__ void k(int* y) { put(y + N); } }"
    )
    for offset, runs in [(1, 1), (1, 1), (2, 2)]:
        put = f"__device__ void put(int* y) {{ y[{offset}] = 1; }}"
        header.write_text(f"struct A {{ __host__ void f() {{}} }};\n{put}")
        kernel = cuda.compile(main, "mine::k<3>", include_dirs=[header.parent])
        (hazard,) = cuda.launch(kernel, np.zeros(4, "i4"), grid=1, block=1, device="cpu").hazards
        assert str(hazard).startswith(
            f"line 2 of put.cuh: in the call on line 3, thread 0 writes y[{3 + offset}]"
        )
        assert len(runs_of_nvcc) == runs


@pytest.mark.parametrize(
    ("source", "name", "start"),
    [
        ('static_assert(48 % 32 == 0, "whole warps");', None, r"kernel.cu\(1\).*whole warps"),
        ("\n#include <mine/tuning.h>", None, r"kernel.cu\(2\).*mine/tuning.h.*include_dirs"),
        (
            "#include <array>\n\nauto x = std::get<3>(std::array<int, 2>{});",
            None,
            r"kernel.cu\(3\)",
        ),
        ("", "absent<2>", "'absent<2>' names no kernel"),
    ],
)
def test_an_error_leads_with_the_user_s_line(source, name, start):
    with pytest.raises(InputError, match=f"^{start}") as refusal:
        cuda.compile(f"{source}\n__global__ void k() {{}}", name)
    assert str(refusal.value).count("\n") < 25


def test_without_nvcc_a_source_that_needs_it_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(nvcc, "_program", lambda: None)
    with pytest.raises(InputError, match=r"__GNUC__.*pip install.*\[nvcc\]"):
        cuda.compile("#ifdef __GNUC__\n#endif\n__global__ void k() {}")


def test_ptx_is_reported_by_the_lines_of_its_source():
    kernel = cuda.compile(cuda.compile("__global__ void k(int* y) {\n y[1] = 1; }").ptx)
    (hazard,) = cuda.launch(kernel, np.zeros(1, "i4"), grid=1, block=1, device="cpu").hazards
    assert (hazard.file, hazard.line) == ("kernel.cu", 2)


@pytest.mark.parametrize("wheel", ["nvidia_cuda_nvrtc_cu12", "nvidia_cuda_nvrtc"])
def test_a_wheel_of_either_cuda_release_meets_a_requirement(tmp_path, wheel):
    assert "install nvidia-cuda-nvrtc-cu12" in packages.missing(["nvrtc"], path=[str(tmp_path)])
    (record := tmp_path / f"new/{wheel}-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {wheel}\nVersion: 1\n")
    assert packages.missing(["nvrtc"], path=[str(record.parent)]) is None


@pytest.mark.parametrize("host_code", ["", HOST_CODE], ids=["nvrtc", "nvcc"])
def test_an_unset_variable_in_a_header_is_not_optimized_away(tmp_path, host_code):
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    (tmp_path / "inner.h").write_text("__device__ void put(int* y) { int v; *y *= v; }")
    source = f'#include "outer.h"\n__global__ void k(int* y) {{ put(y); }}\n{host_code}'
    kernel = cuda.compile(source, options=[f"-I{tmp_path}"])
    (hazard,) = cuda.launch(kernel, np.ones(1, "i4"), grid=1, block=1, device="cpu").hazards
    assert (hazard.kind, hazard.file) == ("undefined", "inner.h")
