import inspect
import math
import queue
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import explore
from explore import cuda
from explore.cuda.simulator.ptx import Place
from explore.cuda.simulator.traffic import Traffic
from explore.errors import InputError

triton = pytest.importorskip("triton", reason="run: pip install '.[triton]'")
tl = triton.language


@triton.jit
def copy(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n), at < n)


@triton.jit
def add_one(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 128)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at) + 1)  # right only if BLOCK divides n


@triton.jit
def total_of(x, total, ATOMIC: tl.constexpr):
    mine = tl.load(x + tl.program_id(0))
    if ATOMIC:
        tl.atomic_add(total, mine)
    else:
        tl.store(total, tl.load(total) + mine)


def copied(x, n=None):
    y = torch.empty_like(x)
    copy[(1,)](x, y, n or len(x), BLOCK=128)
    return y


def tuned(*blocks):
    return triton.autotune([triton.Config({"BLOCK": n}) for n in blocks], key=["n"])(add_one)


def blocks(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def test_tensors_are_where_the_program_puts_them():
    earlier = torch.ones(2)
    with cuda.capture():
        host = torch.zeros(3)
        moved, layer = host.cuda(), torch.nn.Linear(3, 2).to("cuda:0")
        moved += 1
        generator = torch.Generator(device="cuda").manual_seed(0)
        drawn = torch.rand(2, device=0, generator=generator)
        on_gpu = [moved, moved[1:], layer(moved), layer.weight, host.to(moved), drawn, earlier]
        with torch.device("cuda"):
            on_gpu.append(torch.ones(1))
        on_gpu += [torch.as_tensor(host, device="cuda"), torch.vmap(torch.neg)(moved)]
        assert {(t.device, t.is_cuda) for t in on_gpu} == {(torch.device("cuda", 0), True)}
        assert {t.device.type for t in (host, host + 1, moved.cpu(), host.pin_memory())} == {"cpu"}
        assert host.tolist() == [0, 0, 0] and moved.to("cuda") is moved
        assert isinstance(generator, torch.Generator) and explore.pick_device() == "cuda"
        assert torch.accelerator.current_accelerator().type == "cuda"
        assert explore.compare(moved, torch.ones(3)).evidence == "simulated"
        with pytest.raises(InputError, match="cannot reach x, which is on the CPU"):
            copied(host)


def test_a_move_copies_and_a_tensor_that_is_already_there_stays():
    array, earlier = np.zeros(128, np.float32), torch.zeros(128)
    with cuda.capture():
        host = torch.from_numpy(array)
        moved = host.float().cuda(), torch.as_tensor(array, device="cuda"), host.type_as(earlier)
        for x in (*moved, earlier.to(earlier.device)):
            add_one[(1,)](x, 128, 128)
        assert not host.is_cuda and all(x.is_cuda for x in moved)
    assert not array.any() and earlier.all()


def test_a_class_kept_from_a_capture_makes_real_objects_after_it():
    with cuda.capture():
        kept, subclass = torch.cuda.device, type("Mine", (torch.cuda.Stream,), {})
        assert type(subclass()) is subclass
        assert isinstance(torch.cuda.current_stream(), torch.cuda.Stream)
    assert type(kept(-1)) is torch.cuda.device


def test_autocast_streams_and_a_training_step():
    with cuda.capture(), torch.cuda.stream(stream := torch.cuda.Stream()):
        with torch.cuda.nvtx.range("waiting"):
            stream.wait_stream(torch.cuda.current_stream())
        layer, x = torch.nn.Linear(3, 2, device="cuda"), torch.ones(4, 3, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            y = layer(x)
            assert (y.dtype, y.softmax(1).dtype) == (torch.bfloat16, torch.float32)
        assert layer(x).dtype == torch.float32
        checkpoint(torch.relu, layer(x) + 9, use_reentrant=False).sum().backward()
        assert layer.bias.grad.is_cuda and layer.bias.grad.tolist() == [4, 4]


def test_nothing_stays_patched_even_after_an_error():
    owners = torch, torch.cuda, torch.autograd, torch.Tensor, triton.JITFunction
    before = [dict(vars(owner)) for owner in owners], torch.cuda.is_available()
    with pytest.raises(ZeroDivisionError), cuda.capture():
        x, kept = torch.ones(1, device="cuda"), torch.cuda.is_available
        with torch.autocast("cuda"):
            raise ZeroDivisionError
    for owner, old in zip(owners, before[0], strict=True):
        assert [name for name, value in old.items() if vars(owner)[name] is not value] == []
    assert not x.is_cuda and kept() == before[1]
    assert torch.get_autocast_dtype("cpu") == torch.bfloat16


def test_the_backward_pass_takes_the_gpus_branch_and_its_race_is_found():
    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            add_one[(1,)](x, 128, 128)  # which autograd does not see, as on a GPU
            return x.sum()

        @staticmethod
        def backward(ctx, dy):
            (x,), total = ctx.saved_tensors, torch.zeros(1, device="cuda")
            total_of[(2 if dy.device.type == "cuda" else 1,)](x, total, False)
            return total.expand(128)

    with cuda.capture() as captured:
        y = Sum.apply(torch.ones(128, device="cuda", requires_grad=True))
        y.backward(retain_graph=True)
        torch.autograd.backward(y)
    found = [(result.case["kernel"], result.cause) for result in captured.results]
    assert found == [("add_one", None), ("total_of", "cuda: a data race")]


@pytest.mark.parametrize(("writer", "races"), [(0, False), (32, True)])
def test_a_read_that_only_chooses_a_value_races_if_that_value_is_used(writer, races):
    kernel = cuda.compile(""".version 8.0 .target sm_90 .address_size 64
    .entry choose(.param .u64 x, .param .u64 y, .param .u32 writer) {
      .reg .b64 %x, %y; .reg .b32 %t, %n, %seen, %chosen; .reg .pred %p, %q, %r;
      ld.param.u64 %x, [x]; ld.param.u64 %y, [y]; ld.param.u32 %n, [writer];
      mov.u32 %t, %tid.x; mov.u32 %chosen, 5;
      ld.global.u32 %seen, [%x]; setp.lt.u32 %p, %seen, 9;
      @%p bra done;
      mov.u32 %chosen, 6;
    done:
      setp.eq.u32 %q, %t, %n; @%q st.global.u32 [%y], %chosen;
      setp.eq.u32 %r, %t, 0; @%r st.global.u32 [%x], 1;
      ret;
    }""")
    x, y = np.zeros((2, 4), np.uint32)
    assert bool(cuda.launch(kernel, x, y, writer, grid=1, block=64, device="cpu").hazards) == races


def test_a_custom_op_runs_its_cuda_code():
    @torch.library.custom_op("capture_test::copied", mutates_args=(), device_types="cuda")
    def operator(x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        return copied(x)

    with cuda.capture() as captured:
        assert operator(torch.arange(100.0, device="cuda")).tolist() == list(range(100))
    assert captured.results.counts() == {"pass": 1}
    with pytest.raises(NotImplementedError):
        operator(torch.ones(1))


@pytest.mark.parametrize("key", ["CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd"])
def test_an_operator_of_a_library_runs_its_cuda_code(key):
    library = torch.library.Library("capture_test", "FRAGMENT")
    library.define(f"{key}(Tensor x, *, int n) -> Tensor")
    library.impl(key, lambda x, n: copied(x, n) if x.is_cuda else x.clone(), key)
    if key == "CUDA":
        library.impl(key, lambda x, n: x.clone(), "CPU")
    operator = getattr(torch.ops.capture_test, key)
    with cuda.capture() as captured:
        assert operator(torch.ones(100), n=101).sum() == 100 and not captured.results
        assert operator(torch.ones(100, device="cuda"), n=101).is_cuda
    assert captured.results.counts() == {"hazard": 1}


def test_autocast_leaves_alone_an_operator_that_is_named_like_one_of_torchs():
    library = torch.library.Library("capture_test", "FRAGMENT")
    library.define("softmax(Tensor x) -> Tensor")
    library.impl("softmax", torch.clone, "CUDA")
    with cuda.capture(), torch.autocast("cuda"):
        x = torch.ones(2, device="cuda", dtype=torch.half)
        assert torch.ops.capture_test.softmax(x).dtype == torch.half


def test_a_subclass_a_sparse_tensor_and_vmap_take_the_gpus_branch():
    class Located(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.neg:
                return args[0].device.type
            return super().__torch_function__(func, types, args, kwargs)

    with cuda.capture():
        x = torch.ones(2, 3, device="cuda")
        assert torch.neg(x.as_subclass(Located)) == "cuda"
        assert torch.vmap(lambda row: row * row.is_cuda)(x).all()
        assert x.to_sparse().values().is_cuda and not x.to_sparse().cpu().is_cuda
        assert torch.nn.LazyLinear(4).cuda()(x).is_cuda


def test_a_kernel_reaches_pinned_memory():
    with cuda.capture():
        host, y = torch.ones(100), torch.zeros(100, pin_memory=True)
        copy[(1,)](host.pin_memory(), y, 100, BLOCK=128)
        assert y.all() and y.is_pinned() and not y.is_cuda and not host.is_pinned()


def test_programs_that_share_an_expanded_output_race():
    with cuda.capture() as captured:
        y = torch.zeros(1, device="cuda")
        total_of[(2,)](torch.tensor([1.0, 2.0], device="cuda"), y.expand(2), False)
        copy[(1,)](y.expand(100), torch.zeros(100, device="cuda"), 100, BLOCK=128)
    assert captured.results[0].cause == "cuda: a data race" and y.item() in (1, 2, 3)
    assert "reads x[1], which lies outside the view" in captured.results[1].detail


def test_repeated_launches_are_one_result_which_keeps_a_later_hazard():
    with cuda.capture() as captured:
        x = torch.ones(100, device="cuda")
        for n in (100, 101, 100):
            copied(x, n)
    (result,) = captured.results
    assert (result.verdict, result.metrics["launches"].value) == ("hazard", 3)
    assert result.case["config"].startswith("BLOCK=128, num_warps=4")
    line = inspect.getsourcelines(copied)[1] + 2
    assert result.detail.endswith(f"launched on line {line} of test_capture.py")


def test_a_thread_has_the_gpu_until_the_capture_ends():
    def place():
        return torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu").device.type

    with ThreadPoolExecutor(1) as pool:
        with cuda.capture() as captured:
            assert pool.submit(place).result() == "cuda"
            pool.submit(copied, torch.ones(100, device="cuda"), 101).result()
        assert pool.submit(lambda: torch.ones(2).is_cuda).result() is False
    assert [result.verdict for result in captured.results] == ["hazard"]


def test_threads_that_share_a_tensor_and_an_autotuner_lose_no_output():
    kernel = tuned(128, 256)
    with cuda.capture() as captured, ThreadPoolExecutor(4) as pool:
        x = torch.zeros(256, device="cuda")
        list(pool.map(lambda _: kernel[blocks](x, 256), range(6)))
    assert x.unique().tolist() == [6] and "prune_configs" not in vars(kernel)
    assert all("checked 2 of 2" in result.detail for result in captured.results)


def test_a_launch_from_code_that_sees_the_cpu_is_refused():
    class Launching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return copied(args[0])

    with ThreadPoolExecutor(1) as pool:
        inputs = queue.Queue()
        waiting = pool.submit(lambda: copied(inputs.get()))
        with cuda.capture() as captured:
            inputs.put(x := torch.ones(100, device="cuda"))
            assert isinstance(waiting.exception(), cuda.NotModelled)
            with pytest.raises(cuda.NotModelled, match="__torch_dispatch__"), Launching():
                x.neg()
            assert pool.submit(copied, x).result().all()
    assert [result.verdict for result in captured.results] == ["unsupported", "pass"]


def test_a_checkpoint_loads_where_it_is_sent(tmp_path):
    torch.save({"w": torch.ones(3)}, file := tmp_path / "weights.pt")
    with cuda.capture():
        places = [torch.load(file, to)["w"].device.type for to in (None, "cuda:0", "cpu")]
        assert copied(torch.load(file, torch.device("cuda"))["w"]).sum() == 3
        torch.save([torch.ones(3, device="cuda"), torch.ones(3)], file)
        assert [each.is_cuda for each in torch.load(file)] == [True, False]
    assert places == ["cpu", "cuda", "cpu"]


def test_each_configuration_is_checked_and_only_one_writes():
    kernel = tuned(64, 128, 256)  # the first does not compile
    with cuda.capture() as captured:
        x = torch.zeros(128, device="cuda")
        kernel[blocks](x, 128)
        kernel[blocks](x, 128)
    assert set(x.tolist()) == {2} and kernel.cache == {}
    verdicts = {r.case["config"][:9]: r.verdict for r in captured.results}
    assert verdicts == {"BLOCK=128": "pass", "BLOCK=256": "hazard"}
    assert captured.results[0].detail.endswith("checked 2 of 2 autotuned configurations")
    with cuda.capture(max_configs=1) as captured:
        tuned(64, 128, 256)[blocks](x, 128)
    (result,) = captured.results
    assert result.detail.endswith("checked 1 of 2 autotuned configurations")


def test_a_hook_may_launch_a_kernel_and_a_grid_may_hold_a_tensor():
    def fill(args):
        copy[(torch.tensor(2),)](torch.ones(256, device="cuda"), args["x"], 256, BLOCK=128)

    configs = [triton.Config({"BLOCK": n}, pre_hook=fill) for n in (128, 256)]
    with cuda.capture() as captured:
        triton.autotune(configs, [])(add_one)[blocks](x := torch.empty(256, device="cuda"), 256)
    assert captured.results.counts() == {"pass": 3} and set(x.tolist()) == {2}


def test_launch_and_check_try_each_configuration_too():
    x = torch.zeros(128)
    _, hazards = cuda.check(tuned(128, 256), x, 128, grid=blocks, device="cpu")
    assert hazards.verdict == "hazard" and "with BLOCK=256" in hazards.detail
    run = cuda.launch(tuned(128, 256), x, 128, grid=blocks, device="cpu")
    assert "with BLOCK=256" in run.hazards[0].message and set(x.tolist()) == {1}
    assert not cuda.launch(tuned(256, 128), x, 128, grid=1, BLOCK=128, device="cpu").hazards


def test_check_undoes_what_an_autotuners_hook_did():
    config = triton.Config({"ATOMIC": True}, pre_hook=lambda args: args["total"].zero_())
    kernel, total = triton.autotune([config], key=[])(total_of), torch.tensor([7.0])
    right = {1: torch.tensor([2.0])}
    values, _ = cuda.check(kernel, torch.ones(2), total, grid=2, expected=right, device="cpu")
    assert (values.verdict, total.item()) == ("pass", 7)


def test_a_kernel_from_warmup_knows_its_registers_and_launches():
    with cuda.capture() as captured:
        x, y = torch.ones(100, device="cuda"), torch.zeros(100, device="cuda")
        kernel = copy.warmup(x, y, 100, BLOCK=128, grid=(1,))
        assert not captured.results
        kernel[(1, 1, 1)](x, y, 100, 128)
    assert 4 <= kernel.n_regs <= 32 and y.sum() == 100 and len(captured.results) == 1


@triton.jit
def printed_sine(x):
    at = x + tl.arange(0, 128)
    tl.device_print("angle", tl.load(at))
    tl.store(at, tl.sin(tl.load(at)))


def test_triton_reaches_local_memory_to_print_and_to_reduce_a_large_angle():
    x = 1e6 + torch.arange(128.0)
    values, hazards = cuda.check(printed_sine, x, grid=1, expected={0: x.sin()}, device="cpu")
    assert (values.verdict, hazards.verdict) == ("pass", "pass")


def test_what_cannot_be_simulated_stops_the_program():
    timed = cuda.compile("__global__ void timed(int* y) { *y = 1; *y = clock(); }")
    with cuda.capture() as captured, pytest.raises(cuda.NotModelled, match="clock"):
        cuda.launch(timed, y := np.zeros(1, np.int32), grid=1, block=1, device="cuda")
    assert captured.results.counts() == {"unsupported": 1} and y[0] == 0


@triton.jit
def double_tile(tiles, BLOCK: tl.constexpr):
    tiles.store([0, 0], 2 * tiles.load([0, 0]))


def test_a_kernel_that_is_refused_before_it_runs_has_a_result_even_if_the_program_goes_on():
    from triton.tools.tensor_descriptor import TensorDescriptor

    autotuned = triton.autotune([triton.Config({"BLOCK": n}) for n in (1, 2)], [])(double_tile)
    for kernel, keywords in [(double_tile, {"BLOCK": 1}), (autotuned, {})]:
        with cuda.capture() as captured, pytest.raises(cuda.NotModelled, match="TMA"):
            tiles = TensorDescriptor.from_tensor(torch.ones(16, 16, device="cuda"), [16, 16])
            kernel[(1,)](tiles, **keywords)
        (result,) = captured.results
        assert (result.verdict, result.case["kernel"]) == ("unsupported", "double_tile")
        with cuda.capture() as captured, pytest.raises(cuda.NotModelled, match="TMA"):
            cuda.launch(kernel, tiles, grid=1, **keywords)
        assert [result.verdict for result in captured.results] == ["unsupported"]


TRANSPOSE = """__global__ void transpose(const float* x, float* y) {
  __shared__ float tile[32][32 + PAD];
  tile[threadIdx.y][threadIdx.x] = x[threadIdx.x * 32 + threadIdx.y];
  __syncthreads();
  y[threadIdx.y * 32 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}"""


def test_a_transpose_has_its_known_conflicts_until_it_is_padded():
    def launch(pad):
        kernel = cuda.compile(TRANSPOSE, defines={"PAD": pad})
        cuda.launch(kernel, *np.zeros((2, 1024), np.float32), grid=1, block=(32, 32), device="cpu")
        return {"pad": pad}

    with cuda.capture() as captured:
        launch(0), launch(1)
    plain, padded = captured.results
    assert [r.metrics["bank_conflicts"].value for r in (plain, padded)] == [32 * 31, 0]
    assert math.isclose(plain.metrics["bytes_used"].value, 100 * (1 + 1) / (8 + 1))
    assert plain.artifacts["memory by line"].splitlines() == [
        "line 3: uses 12% of 32,768 bytes moved",
        "line 5: uses 100% of 4,096 bytes moved",
        "line 5: 992 bank conflicts, up to 32-way",
    ]
    assert explore.sweep(launch, [{"pad": 1}])[0].evidence == "simulated"


@given(
    st.dictionaries(st.integers(0, 95), st.integers(0, 300), min_size=1),
    st.sampled_from([1, 2, 4, 8, 16]),
)
def test_traffic_agrees_with_counting_byte_by_byte(elements, width):
    lanes = sorted(elements)
    of_warp, of_pass = defaultdict(set), defaultdict(set)
    for lane in lanes:
        for byte in range(elements[lane] * width, (elements[lane] + 1) * width):
            of_warp[lane // 32].add(byte)
            of_pass[lane // min(32, 128 // width)].add(byte // 4)
    traffic, offsets = Traffic(), np.array([elements[lane] * width for lane in lanes])
    for space in ("global", "shared"):
        traffic.add(Place("", 1), space, np.array(lanes), offsets, width)
    assert traffic.total("used") == sum(map(len, of_warp.values()))
    assert traffic.total("moved") == sum(32 * len({b // 32 for b in w}) for w in of_warp.values())
    ways = [max(Counter(word % 32 for word in words).values()) for words in of_pass.values()]
    assert traffic.total("conflicts") == sum(ways) - len(ways)


SUITE = """
import contextlib, torch, triton, triton.language as tl

@triton.jit
def clear(x):
    tl.store(x + tl.arange(0, 128), 0.0)

def test_fits():
    clear[(1,)](x := torch.ones(128, device="cuda"))
    assert not x.any()

def test_overruns():
    with contextlib.suppress(Exception):
        clear[(1,)](torch.ones(100, device="cuda"))
"""


def test_a_hazard_fails_its_test_under_pytest(tmp_path, monkeypatch):
    def run(*flags):
        command = [sys.executable, "-m", "pytest", "-p", "explore.pytest_plugin", *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_idle.py").write_text(
        "import sys\ndef test_idle(): assert not {'numpy', 'torch'} & sys.modules.keys()"
    )
    assert "1 passed" in run()
    (tmp_path / "conftest.py").write_text("import torch\nassert torch.cuda.is_available()")
    (tmp_path / "test_suite.py").write_text(SUITE)
    report = run("--simulate-gpu", "test_suite.py")
    assert "1 failed, 1 passed" in report and "FAILED test_suite.py::test_overruns" in report
    assert "but its length is 100" in report and "hazard (1): clear" in report
