"""What `torch.empty` returns in a capture is undefined until it is written, and no longer."""

import ctypes
import functools
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from explore import cuda
from explore.cuda import unwritten

pytestmark = pytest.mark.needs("nvidia.cuda_cccl")
empty = functools.partial(torch.empty, device="cuda")
ones = functools.partial(torch.ones, device="cuda")


@functools.cache
def kernel():
    """Thread t takes the byte x[t * step] to y[t * step]."""
    return cuda.compile("""__global__ void copy(const char* x, char* y, long step) {
      y[threadIdx.x * step] = x[threadIdx.x * step];
    }""")


def copy(x, y, count=None, step=1):
    """Whether it is a hazard to copy these bytes."""
    hazards = cuda.launch(kernel(), x, y, step, grid=1, block=count or x.nbytes).hazards
    assert all("which nothing has written" in hazard.message for hazard in hazards)
    return bool(hazards)


def is_undefined(x):
    return copy(x, torch.zeros_like(x))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "uint8", "bool"])
def test_one_element_is_undefined_until_torch_or_a_kernel_writes_it(name):
    with cuda.capture():
        x, y = empty(2, 20, dtype=getattr(torch, name))
        x[:7], x[8:] = 1, 0
        assert is_undefined(x) and is_undefined(x.clone()) and not is_undefined(x[8:])
        x[7] = 1
        assert not copy(x, y, x.nbytes - 1)
        assert is_undefined(y) and not is_undefined(y[:-1])


def test_what_is_written_is_defined_even_if_it_equals_what_was_there():
    with cuda.capture():
        x, y = empty(8, dtype=torch.uint8), empty(8, dtype=torch.uint8)
        assert not copy(x.fill_(x[0].item()), y) and not is_undefined(y)


def after(x, change):
    change(x)
    return x


@torch.inference_mode()
def in_inference_mode():
    return empty(4, 4).t().reshape(-1).to(torch.half)


UNDEFINED = [
    lambda: torch.empty(9).cuda(),
    lambda: torch.Tensor(3, 3).cuda(),
    lambda: torch.empty(9, out=ones(0)),
    lambda: torch.ops.aten.empty.memory_format([9], device="cuda"),
    lambda: ones(1).new(9),
    lambda: ones(6).resize_(9),
    lambda: empty(6).resize_(9)[:6],
    lambda: ones(0).resize_as_(ones(9)),
    lambda: after(ones(9), lambda x: x.untyped_storage().resize_(0).resize_(36)),
    lambda: empty(9).to(torch.float8_e5m2),
    lambda: empty(9, dtype=torch.bfloat16) * 2 + 1,
    lambda: empty(9).mul_(0),
    lambda: empty(9, dtype=torch.int32).add_(1),
    lambda: empty(9, dtype=torch.int32)[torch.arange(4)],
    lambda: after(ones(9), lambda x: x.__setitem__(5, torch.empty(()))),
    lambda: after(empty(2, 9), lambda x: x[0].normal_()).sum(0),
    in_inference_mode,
]
DEFINED = [
    lambda: torch.Tensor([1, 2]).cuda(),
    lambda: torch.empty(9, out=ones(9)),
    lambda: ones(6).resize_(9)[:6],
    lambda: empty(9, dtype=torch.int32).mul_(0),
    lambda: empty(9).mul_(0).nan_to_num_(),
    lambda: torch.addmm(empty(3, 3), ones(3, 3), ones(3, 3), beta=0),
    lambda: torch.zeros_like(empty(9)),
    lambda: torch.arange(9.0, out=empty(4).resize_(0)),
    lambda: torch.nn.Linear(3, 3, device="cuda").weight,
    # These write out of torch's sight.
    lambda: after(torch.empty(9, dtype=torch.uint8), lambda x: x.numpy().fill(x[0].item())).cuda(),
    lambda: after(torch.empty(9), lambda x: torch.from_dlpack(x).fill_(2)).cuda(),
    lambda: after(empty(9), lambda x: ctypes.memset(x.data_ptr(), 1, 36)),
    lambda: after(empty(9), lambda x: x.untyped_storage().fill_(0)).clone(),
]


@pytest.mark.parametrize("make", UNDEFINED + DEFINED)
def test_each_way_to_make_a_tensor(make):
    with cuda.capture():
        assert is_undefined(make()) == (make in UNDEFINED)


ROWS = torch.tensor([2, 0])
STEPS = [
    lambda a, b: a[1:3].copy_(b[:, :2].t()),
    lambda a, b: a[:, ::2].fill_(3),
    lambda a, b: a.index_put_((ROWS,), b[:2]),
    lambda a, b: a.index_add_(1, ROWS, b[:, 2:]),
    lambda a, b: a.scatter_(0, ROWS.expand(2, 2), b),
    lambda a, b: a.masked_fill_(torch.eye(4, dtype=torch.bool), 1),
    lambda a, b: a.copy_(torch.cat([b[2:], a[:2]]).half().flip(1)),
    lambda a, b: torch.add(b.tril(), 1, out=a),
    lambda a, b: a[0].copy_(b[:2].sum(0)),
    lambda a, b: a[3].copy_(b[1:] @ torch.ones(4, dtype=b.dtype) @ torch.ones(3, 4, dtype=b.dtype)),
    lambda a, b: torch._foreach_zero_([a[2], b[:, 1]]),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_an_element_is_undefined_just_where_it_depends_on_what_the_memory_held(dtype):
    """The oracle is the same program outside a capture, on memory that holds random numbers."""

    def run(seed, allocate):
        draw, pair = random.Random(seed), [allocate(), allocate()]
        for step in draw.choices(STEPS, k=6):
            step(*draw.sample(pair, 2))
        return torch.stack(pair)

    for seed in range(25):
        runs = torch.stack([run(seed, lambda: torch.randint(99, (4, 4)).to(dtype)) for _ in "1234"])
        varies = (runs != runs[0]).any(0)
        with cuda.capture():
            ours = run(seed, lambda: empty(4, 4, dtype=dtype))
        marked = unwritten.bytes_in(ours).reshape(32, -1).any(1)
        assert marked.tolist() == varies.flatten().tolist(), seed
        assert ours[~varies].equal(runs[0][~varies])


def test_an_operator_on_undefined_memory_has_its_effects_once():
    def effects(allocate):
        torch.manual_seed(0)
        x, mean, variance = allocate(3, 2), torch.zeros(2), torch.ones(2)
        x[:, 0] = torch.arange(3)
        torch.nn.functional.batch_norm(x, mean, variance, training=True)
        return mean[0].item(), x.bernoulli_(0.5).tolist(), torch.rand(()).item()

    with cuda.capture():
        ours = effects(torch.empty)
    assert ours == effects(torch.zeros)


def test_threads_may_fill_the_rows_of_one_tensor():
    with cuda.capture(), ThreadPoolExecutor(4) as pool:
        x = empty(9, 60_000)
        list(pool.map(lambda row: x.index_fill_(0, row, 1), torch.arange(8)))
        assert x[:8].eq(1).all() and is_undefined(x[8, :8])


def test_a_higher_order_operator_takes_undefined_memory():
    with cuda.capture():
        x = after(empty(4), lambda x: x[0].fill_(2))
        (y,) = torch.ops.higher_order.cond(x[0] > 0, lambda x: [-x], lambda x: [x + 1], (x,))
    assert y[0] == -2


def test_flipped_bits_never_become_a_size():
    with cuda.capture(), torch.profiler.profile(profile_memory=True) as profile:
        empty(1, dtype=torch.int16).clamp(min=0).bincount()
    assert max(event.cpu_memory_usage for event in profile.events()) < 1000


def test_a_gradient_that_a_kernel_leaves_unwritten_stays_undefined():
    class Half(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, dy):
            copy(dy.contiguous(), dx := torch.empty_like(dy), 16)
            return dx * 2

    with cuda.capture():
        (dx,) = torch.autograd.grad(Half.apply(x := ones(8, requires_grad=True)).sum(), x)
        assert is_undefined(dx) and not is_undefined(dx[:4])


def test_a_huge_tensor_is_followed_where_it_is_touched():
    with cuda.capture():
        x, y = empty(2, 2**29, dtype=torch.uint8)
        x[0] = x[2**28] = 0
        assert not copy(x, y, 2, 2**28) and not copy(y, x, 2, 2**28)
        assert copy(y, x, 2, 2**28 + 1) and copy(x[-8:], y, 8)
        ctypes.memset(x.data_ptr(), 0, 64)
        assert not copy(x[-8:], y, 8)


@pytest.mark.parametrize("written", [0, 5])
def test_the_reproducer_has_the_undefined_memory_too(written):
    with cuda.capture():
        x = empty(2, 4, dtype=torch.half)
        x.view(-1)[:written] = 1
        _, hazards = cuda.check(kernel(), x, ones(4), 1, grid=1, block=16)
    element = f"x[{written // 4}, {written % 4}], which nothing has written"
    with pytest.raises(AssertionError, match=re.escape(element)):
        exec(hazards.artifacts["reproducer"], {"__name__": "__main__"})
