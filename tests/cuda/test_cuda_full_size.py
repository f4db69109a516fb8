"""Arrays and grids that are too large to simulate whole."""

import functools
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from explore import cuda
from explore.cuda import arguments
from explore.cuda.simulator import memory, scheduler
from explore.errors import InputError

pytestmark = pytest.mark.needs("nvidia.cuda_cccl")
check = functools.partial(cuda.check, device="cpu")
launch = functools.partial(cuda.launch, device="cpu")


@functools.cache
def kernel_of(body):
    head = "__global__ void k(signed char* x, int* y, int a, int b)"
    return cuda.compile(f"{head} {{ const int t = threadIdx.x, n = blockIdx.x;\n{body} }}")


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_an_index_that_wraps_is_found_in_the_last_block_of_a_huge_launch(kind):
    x, y = kind(np.zeros((2**22 + 1, 512), "i1")), np.zeros(1, "i4")
    options = {"grid": len(x), "block": 512, "blocks": [0, -1]}
    tracemalloc.start()
    _, hazards = check(kernel_of("x[int(n * blockDim.x + t)] = 7;"), x, y, 0, 0, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert hazards.detail.startswith("line 2: thread 0 of block 4194304 writes x[-2147483648]")
    assert hazards.detail.endswith("of 4,194,305 blocks, only these ran: 0, 4194304")
    assert peak < 2**26
    with pytest.raises(AssertionError, match="2147483648"):
        exec(hazards.artifacts["reproducer"], {"__name__": "__main__"})
    assert not launch(kernel_of("x[n * 512L + t] = 7;"), x, y, 0, 0, **options).hazards
    assert x[[0, 1, -2, -1]].sum(1).tolist() == [7 * 512, 0, 0, 7 * 512]


def test_only_what_the_chosen_blocks_store_is_compared():
    kernel = kernel_of("x[(blockIdx.y * gridDim.x + n) * 4 + t] = n; atomicAdd(y, 1);")
    right = np.arange(5, dtype="i1")[None, :, None] + np.zeros((3, 5, 4), "i1")
    right[2, 1, 3] = 9

    def values(expected, *blocks):
        args = 0 * right, np.zeros(1, "i4"), 0, 0
        return check(kernel, *args, grid=(5, 3), block=4, blocks=blocks, expected=expected)[0]

    assert values({0: right, 1: [60]}, 3, (4, -1)).detail.startswith("all 8 values match")
    assert "x[2, 1, 3] is 1, expected 9" in values({0: right}, (1, 2)).detail
    assert values({1: [60]}, 0).verdict == "skipped"


@pytest.mark.parametrize("blocks", [[], [2], [(0, 1)], 1, ["0"], [(0, 0, 0, 0)]])
def test_a_block_outside_the_grid_is_refused(blocks):
    with pytest.raises(InputError, match="blocks"):
        launch(kernel_of(""), None, None, 0, 0, grid=2, block=1, blocks=blocks)


@settings(max_examples=15)
@given(st.integers(0, 40), st.sampled_from([1, 2, -1, -3]), st.integers(-9, 99), st.integers(0, 3))
def test_paged_arrays_give_what_copied_ones_do(start, step, a, b):
    kernel, outcomes = kernel_of("for (int i = 1; i < 4; ++i) x[t * a * i] += x[t * a * b];"), []
    for most in (2**26, 0):
        whole = np.arange(20_000).astype("i1")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(arguments, "_MOST_COPIED", most)
            run = launch(kernel, whole[start:][::step], None, a, b, grid=1, block=64)
        outcomes.append((run.hazards, whole.tobytes()))
    assert outcomes[0] == outcomes[1]


def test_the_limit_is_on_the_memory_that_is_touched(monkeypatch):
    monkeypatch.setattr(memory, "MAX_BYTES", 2**16)
    kernel, x = kernel_of("x[t * a] = 1;"), np.zeros(2**28, "i1")
    assert not launch(kernel, x, None, 2**23, 0, grid=1, block=16).hazards
    with pytest.raises(cuda.NotModelled, match="touches over 65,536 bytes"):
        launch(kernel, x, None, 2**23, 0, grid=1, block=17)


def test_only_a_long_simulation_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    for quiet, shown in [(60, False), (0, True)]:
        monkeypatch.setattr(scheduler, "_QUIET_SECONDS", quiet)
        launch(kernel_of(""), None, None, 0, 0, grid=99, block=1024)
        assert ("simulation, %" in capsys.readouterr().err) == shown
