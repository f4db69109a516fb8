import math
import multiprocessing
import os
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from explore.topics import rotary
from explore.topics.rotary import judging
from explore.topics.rotary.kernel import cpu
from explore.topics.rotary.kernel.operands import repeats_itself, views_meet

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


def formula(x1, x2, cos, sin, conj=False):
    """In NumPy, in the working precision, rounded once by torch."""
    wide = torch.float64 if x1.dtype == torch.float64 else torch.float32
    a, b, c, s = (t.to(wide).resolve_neg().numpy() for t in (x1, x2, cos, sin))
    with np.errstate(all="ignore"):
        pair = (a * c + b * s, b * c - a * s) if conj else (a * c - b * s, a * s + b * c)
    return [torch.tensor(part).to(x1.dtype) for part in pair]


def assert_same(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0, equal_nan=True)


def operands(shape=(2, 3, 4, 8)):
    torch.manual_seed(0)
    x1, x2, out1, out2 = (torch.randn(shape) for _ in range(4))
    cos, sin = torch.randn(2, shape[1], 1, shape[3])
    return {"x1": x1, "x2": x2, "cos": cos, "sin": sin, "out1": out1, "out2": out2}


@st.composite
def view_of(draw, shape, dtype):
    """A tensor of this shape, with its axes in any order in memory and gaps along each."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.integers(1, 2)) for _ in shape]
    whole = torch.randn([shape[axis] * steps[axis] for axis in order], dtype=torch.float64)
    whole = whole.to(dtype).permute([order.index(axis) for axis in range(len(shape))])
    return whole[tuple(slice(None, None, step) for step in steps)]


@given(st.data(), st.sampled_from(DTYPES), st.booleans(), st.sampled_from(["in", "swap", "out"]))
def test_any_strides_give_the_bits_of_the_formula(data, dtype, conj, place):
    torch.manual_seed(0)
    shape = data.draw(st.lists(st.integers(1, 3), max_size=5))
    shape += data.draw(st.lists(st.integers(0, 41), max_size=1))
    table = [data.draw(st.sampled_from([1, size])) for size in shape]
    table = table[data.draw(st.integers(0, len(shape))) :]
    x1, x2, out1, out2 = (data.draw(view_of(shape, dtype)) for _ in range(4))
    cos, sin = (data.draw(view_of(table, dtype)) for _ in range(2))
    outputs = {"in": (x1, x2), "swap": (x2, x1), "out": (out1, out2)}[place]
    expected = formula(x1, x2, cos, sin, conj)
    rotary.apply_rotary(x1, x2, cos, sin, *outputs, conj)
    assert_same(outputs, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_pattern_rounds_as_torch_does(dtype):
    torch.manual_seed(0)
    x1 = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    x2, cos, sin = (x1[torch.randperm(2**16)] for _ in range(3))
    for tables in [(cos, sin), torch.randn(2, 2**16).to(dtype)]:
        outputs = torch.empty_like(x1), torch.empty_like(x1)
        rotary.apply_rotary(x1, x2, *tables, *outputs, False)
        assert_same(outputs, formula(x1, x2, *tables))
        neighbours = torch.stack([x1, x2], -1).unbind(-1)
        rotary.apply_rotary(*neighbours, *tables, *neighbours, True)
        assert_same(neighbours, formula(x1, x2, *tables, conj=True))


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("shape", [(3, 211, 7, 37), (600_011,), (2, 300_007), (70_001, 3)])
def test_threads_turn_each_element_once(shape, openmp, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    if not openmp:
        monkeypatch.setattr(cpu, "_openmp", lambda: None)
    x = torch.randn(*shape[:-1], 2 * shape[-1])
    cos, sin = torch.randn(2, shape[-1])
    for x1, x2 in [x.chunk(2, -1), (x[..., ::2], x[..., 1::2]), (x[..., 1::2], x[..., ::2])]:
        expected = formula(x1, x2, cos, sin)
        rotary.apply_rotary(x1, x2, cos, sin, x1, x2, False)
        assert_same((x1, x2), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="other builds of torch may lack OpenMP")
def test_it_finds_the_threads_of_torch():
    assert cpu._openmp() is not None


def test_callers_on_several_threads_do_not_mix():
    calls = [operands((2, 64, 16, 64 + i)) for i in range(4)]
    threads = [
        threading.Thread(target=rotary.apply_rotary, kwargs=call | {"conj": False})
        for call in calls
    ]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    for call in calls:
        tensors = list(call.values())
        assert_same(tensors[4:], formula(*tensors[:4]))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_works_in_a_forked_data_loader():
    x = torch.randn(64, 32, 128)
    tables = rotary.cos_sin(range(64), 128)
    expected = rotary.rotate(x, *tables)
    loader = torch.utils.data.DataLoader(
        [0],
        collate_fn=lambda _: torch.equal(rotary.rotate(x, *tables), expected),
        num_workers=1,
        timeout=60,
        multiprocessing_context=multiprocessing.get_context("fork"),
    )
    assert list(loader) == [True]


def test_offsets_past_two_to_the_32():
    memory = judging._untouched(2**32 + 64, torch.float16, "cpu")
    x = memory.as_strided((3, 64), (2**31, 1)).copy_(torch.randn(3, 64))
    cos, sin = torch.randn(2, 3, 32).half()
    expected = formula(x[:, :32], x[:, 32:], cos, sin)
    rotary.apply_rotary(x[:, :32], x[:, 32:], cos, sin, x[:, :32], x[:, 32:], False)
    assert_same(x.chunk(2, -1), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_allocates_nothing_like_the_input(dtype):
    x = torch.randn(4, 256, 8, 128).to(dtype)
    cos, sin = torch.randn(2, 256, 1, 64).to(dtype)
    for x1, x2 in [x.chunk(2, -1), (x[..., ::2], x[..., 1::2])]:
        rotary.apply_rotary(x1, x2, cos, sin, x1, x2, False)
        with torch.profiler.profile(profile_memory=True) as profile:
            tracemalloc.start()
            rotary.apply_rotary(x1, x2, cos, sin, x1, x2, True)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            control = torch.empty(10)
        assert sum(max(0, e.self_cpu_memory_usage) for e in profile.events()) == control.nbytes
        assert peak < x.nbytes / 100


def test_a_negated_view_is_read_with_its_sign():
    call = operands()
    table = torch.complex(call["cos"], call["sin"]).conj()
    tensors = list((call | {"cos": table.real, "sin": table.imag}).values())
    rotary.apply_rotary(*tensors, False)
    assert_same(tensors[4:], formula(*list(call.values())[:4], conj=True))


BAD = [
    (lambda c: {"x2": c["x2"][:1]}, r"x2 has shape \[1, 3, 4, 8\] and x1 has \[2, 3, 4, 8\]"),
    (lambda c: {"out2": c["out2"][..., :4]}, "out2 has shape"),
    (lambda c: {"sin": c["sin"][:1]}, "and sin has"),
    (lambda c: {"cos": c["cos"][:, 0], "sin": c["sin"][:, 0]}, "does not broadcast"),
    (lambda c: {"cos": c["x1"][None], "sin": c["x1"][None]}, "does not broadcast"),
    (lambda c: {"cos": c["cos"].double()}, "cos has dtype float64 and x1 has float32"),
    (lambda c: {"out2": c["out2"].half()}, "out2 has dtype float16"),
    (lambda c: {name: t.int() for name, t in c.items()}, "x1 has dtype int32"),
    (lambda c: {"sin": c["sin"].numpy()}, "sin must be a torch tensor, not ndarray"),
    (lambda c: {"x2": c["x2"].to_sparse()}, "x2 must be a dense tensor"),
    (lambda c: {"sin": c["sin"].to("meta")}, "sin is on meta"),
    (lambda c: {"out2": c["out1"]}, "out1 and out2 overlap"),
    (lambda c: {"out2": c["out2"][:1].expand(2, -1, -1, -1)}, "out2 overlaps itself"),
    (lambda c: {"out2": c["x1"].view(2, 3, 8, 4).mT}, "out2 partly overlaps x1"),
    (lambda c: {"cos": c["out1"][0, :, :1]}, "out1 partly overlaps cos"),
    (lambda c: {"x1": c["x1"].clone().requires_grad_()}, "x1 requires a gradient"),
    (lambda c: {"conj": "False"}, "conj must be True or False"),
]


@pytest.mark.parametrize(("change", "message"), BAD)
def test_bad_operands_are_refused_before_anything_is_written(change, message):
    call = operands()
    with pytest.raises((TypeError, ValueError), match=message):
        rotary.apply_rotary(**call | {"conj": False} | change(call))
    assert_same(call.values(), operands().values())


def test_overlap_is_seen_between_tensors_with_storages_of_their_own():
    memory = np.zeros(9, dtype=np.float32)
    x1, out1 = torch.from_numpy(memory[:8]), torch.from_numpy(memory[1:])
    x2, cos, sin, out2 = torch.ones(4, 8)
    with pytest.raises(ValueError, match="out1 partly overlaps x1"):
        rotary.apply_rotary(x1, x2, cos, sin, out1, out2, False)


@given(st.lists(st.tuples(*[st.integers(1, 4)] + [st.integers(0, 14)] * 2), max_size=3), st.data())
def test_overlap_agrees_with_listing_every_address(axes, data):
    shape, first, second = (tuple(axis[i] for axis in axes) for i in range(3))
    gap = data.draw(st.integers(-20, 20))
    a, b = ({int(np.dot(i, strides)) for i in np.ndindex(shape)} for strides in (first, second))
    assert repeats_itself(shape, first) == (len(a) < math.prod(shape))
    assert views_meet(shape, first, second, 4 * gap, 4) == bool(a & {i + gap for i in b})


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    call, weight = operands(), torch.ones((), requires_grad=True)
    loss = (weight * call["out1"]).sum()
    rotary.apply_rotary(**call, conj=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode():
    with torch.inference_mode():
        tensors = list(operands().values())
        rotary.apply_rotary(*tensors, False)
    assert_same(tensors[4:], formula(*tensors[:4]))


ON_XLA = """
import explore.topics.split.worker.xla, torch
from explore.topics import rotary

x = torch.randn(2, 5, 3, 12)
cos, sin = rotary.cos_sin(range(5), 8)
on_device = rotary.cos_sin(torch.arange(5).to("xla"), 8)
for interleaved in (False, True):
    expected = rotary.rotate(x, cos, sin, interleaved=interleaved)
    y = x.to("xla")
    turned = rotary.rotate(y, *on_device, interleaved=interleaved)
    torch.testing.assert_close(turned.cpu(), expected)
    x1, x2 = (y[..., 0:8:2], y[..., 1:8:2]) if interleaved else (y[..., :4], y[..., 4:8])
    rotary.apply_rotary(x1, x2, on_device[0][:, None], on_device[1][:, None], x1, x2, False)
    torch.testing.assert_close(y.cpu(), expected)

from explore.topics.rotary import hardware
found = hardware._against_the_cpu("CPU", interleaved=True)
assert (found.ok, found.evidence) == (True, "cpu")
"""


@pytest.mark.needs("torch_xla")
@pytest.mark.parametrize("disable_functionalization", "01")
@pytest.mark.slow
def test_on_xla(disable_functionalization):
    variables = {"PJRT_DEVICE": "CPU", "XLA_DISABLE_FUNCTIONALIZATION": disable_functionalization}
    done = subprocess.run(
        [sys.executable, "-c", ON_XLA], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
