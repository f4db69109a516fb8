"""Programs on which a plain comparison gives a false `pass` or a false `wrong`."""

import dataclasses
import math
import time
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from explore.errors import InputError
from explore.topics import split
from explore.topics.split.cases import Settings
from explore.topics.split.checks import check_calls
from explore.topics.split.workaround import _split_by_slices

pytestmark = pytest.mark.needs("torch_xla")


def data(*shape, seed=1, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), **options)


def check(fn, *inputs, modes="lazy", functionalization=True):
    return split.check(fn, *inputs, device="cpu", modes=modes, functionalization=functionalization)


def on_xla(x):
    return x.device.type == "xla"


class Remembers(nn.Module):
    def forward(self, x):
        self.last = x.split([3, 1], -1)[0] * 1
        return x + 1


@pytest.mark.parametrize(
    ("fn", "place"),
    [
        (lambda x: (x + 1, types.SimpleNamespace(keys=x.split([3, 1], -1))), "output[1].keys[0]"),
        (lambda x: (x + 1, iter(x.split([3, 1], -1))), "output[1][0]"),
        (Remembers(), "last after the call"),
    ],
    ids=["an object", "an iterator", "an attribute"],
)
def test_a_wrong_tensor_is_found_wherever_it_is_left(fn, place):
    for result in check(fn, data(3, 4), modes=["lazy", "trace"], functionalization=False):
        assert (result.verdict, place in result.detail) == ("wrong", True)


def test_the_rounding_of_a_mask_excuses_nothing_else():
    def fn(x, mask):
        return x.split([8, 4], -1)[0].masked_fill(mask, -1e9)

    results = check(fn, data(8, 12).bfloat16(), torch.eye(8) > 0, functionalization=[True, False])
    assert [result.verdict for result in results] == ["pass", "wrong"]


@pytest.mark.parametrize(
    ("fn", "x", "said"),
    [
        (lambda a: torch.from_numpy(a).split([3, 1], -1), data(3, 4).numpy(), "nothing ran on XLA"),
        (lambda x: x.split([3, 1], -1)[0] * torch.nan, data(3, 4), "every value is NaN"),
    ],
)
def test_agreement_that_shows_nothing_is_no_pass(fn, x, said):
    (result,) = check(fn, x, functionalization=False)
    assert (result.verdict, said in result.detail) == ("measured", True)


def test_tied_weights_masks_scalars_and_a_dataclass():
    @dataclasses.dataclass
    class Output:
        logits: torch.Tensor
        extras: dict

    embedding, head = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)
    head.weight = embedding.weight

    def fn(tokens, mask, scale, shift, fault=0):
        logits = head(embedding(tokens)) * scale + shift
        logits = logits + fault * on_xla(tokens) * (logits - logits.detach())
        return Output(logits.masked_fill(mask[:, None], 0), {"next": tokens + 1, "kept": ~mask})

    inputs = (torch.tensor([1, 7, 7]), torch.tensor([False, True, False]), 2.5, torch.tensor(1.0))
    assert check(fn, *inputs, modes=["lazy", "trace", "export"]).counts() == {"pass": 3}
    (result,) = check(fn, *inputs, 1)
    assert (result.verdict, result.detail.count("gradient of")) == ("wrong", 1)


def test_two_tensors_with_one_name_both_have_their_gradients_compared():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(-torch.ones(3))

        def forward(self, weight):
            return functional.elu(self.weight) * weight.tanh()  # ELU's gradient is wrong on XLA

    kwargs = {"weight": torch.full((3,), -2.0, requires_grad=True)}
    (result,) = split.check(Layer(), kwargs=kwargs, modes="lazy", functionalization=True)
    assert (result.verdict, "gradient of weight" in result.detail) == ("wrong", True)


def test_a_scalar_is_not_judged_by_one_lucky_rounding():
    x = torch.tensor([1000.37, 0.5, -1000.37])

    def fn(x, off_by):
        return x[0] + x[1] + x[2] + off_by * on_xla(x), ((x[0] * x[1]) / 3).item()

    # On the CPU this sum happens to be exact. XLA is planted to be half a rounding of 1000 off.
    assert check(fn, x * torch.tensor([1, 2 / 3, 1]), 3e-5).counts() == {"pass": 1}
    assert check(fn, x, 3e-2).counts() == {"wrong": 1}
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)).requires_grad_(False)
    losses = check(
        lambda m, x: m(x)[..., :8].mean((1, 2)).unbind(),
        model.bfloat16(),
        data(64, 4, 64).bfloat16(),
    )
    assert "wrong" not in losses.counts()


def test_casts_and_complex_numbers_have_a_yardstick_too():
    weight = data(64, 64, seed=2)

    def mixed(x, fault):
        return functional.gelu(x @ weight.bfloat16()).float() @ weight + fault * on_xla(x)

    assert check(mixed, data(8, 64).bfloat16(), 0).counts() == {"pass": 1}
    assert check(mixed, data(8, 64).bfloat16(), 5).counts() == {"wrong": 1}
    assert check(lambda z: z @ z, data(256, 256, dtype=torch.cfloat)).counts() == {"pass": 1}


def test_an_argmax_that_rounding_flips_is_not_wrong():
    weight = data(64, 256, seed=2).bfloat16()

    def fn(x, shift):
        return (functional.gelu(x) @ weight).argmax(-1).roll(shift * on_xla(x))

    (result,) = check(fn, data(512, 64).bfloat16(), 0)
    assert (result.verdict, "rounding changes output" in result.detail) == ("measured", True)
    assert check(fn, data(512, 64).bfloat16(), 1).counts() == {"wrong": 1}


def test_what_pytorch_leaves_open_is_not_wrong_and_hides_nothing_else():
    def off_on_xla(x):  # by 1%, which the choice among the ties could move it too
        return torch.arange(200.0).to(x.device)[x.topk(5).indices].sum() + 1e4 + 100 * on_xla(x)

    tied = torch.arange(200) % 4
    calls = [
        (lambda x: x.topk(5), tied),
        (off_on_xla, tied.float()),
        (lambda x: (x.topk(5), x + on_xla(x)), tied),
        (lambda x: torch.empty_like(x).nan_to_num().sign() + 2 * on_xla(x), data(1)),
    ]
    named = (cpu := Settings("CPU")).cases("open", "lazy", True)
    results = check_calls([((fn, (x,), {}), named) for fn, x in calls], cpu, shared=True)
    assert [r.verdict for r in results] == ["measured", "measured", "wrong", "measured"]
    said = ["order of ties", "order of ties", "output[1]", "empty tensor"]
    assert all(words in r.detail for words, r in zip(said, results, strict=True))


def test_a_tie_that_rounding_can_tip_does_not_hide_a_wrong_op():
    def routed(activation, x, router):  # the router's columns are equal, and their products inexact
        scores = activation(x) @ router
        return activation(x).sum(1) + (scores.argmax(1) + 1) * x.sum(1)

    inputs = (-data(4, 8).abs() / 5).requires_grad_(), data(8, 1).repeat(1, 4)
    lazy, compiled = (cpu := Settings("CPU")).cases("routed", ["lazy", "compile"], True)
    calls = [((routed, (fn, *inputs), {}), [lazy]) for fn in (torch.tanh, functional.elu)]
    outside_a_graph = torch.compiler.disable(lambda x: functional.elu(x))
    calls.append(((routed, (outside_a_graph, *inputs), {}), [compiled]))
    results = check_calls(calls, cpu, shared=True)
    assert [r.verdict for r in results] == ["pass", "measured", "measured"]
    assert all("aten::elu_backward is wrong" in r.detail for r in results[1:])


def test_a_case_with_no_time_left_to_judge_its_ops_is_no_pass_and_no_timeout():
    def fn(x):  # the second run on XLA is the one that steps through the ops
        if on_xla(x) and vars(torch).setdefault("first_input", x) is not x:
            time.monotonic = lambda: math.inf
        return x[0] + x[1] + x[2] + 4e-4 * on_xla(x)

    (result,) = check(fn, torch.tensor([10000.37, 0.1, -10000.37]))
    assert (result.verdict, "raise the timeout" in result.detail) == ("measured", True)


def test_tensors_without_dense_values_are_refused_by_name():
    for fn, x, said in [
        (torch.sin, torch.eye(2).to_sparse(), r"input\[0\] is sparse"),
        (nn.Linear(2, 2, device="meta"), data(2), "weight is on the meta device"),
        (nn.LazyLinear(2), data(2), "Call the lazy module once"),
    ]:
        with pytest.raises(InputError, match=said):
            check(fn, x)


@settings(max_examples=30)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=4), st.integers(-3, 2))
def test_the_slices_are_the_views_that_split_gives(sizes, dim):
    shape = [2, 3, 2]
    shape[dim] = sum(sizes)
    x = data(*shape)
    for ours, theirs in zip(_split_by_slices(x, sizes, dim), x.split(sizes, dim), strict=True):
        assert torch.equal(ours, theirs)
        assert ours._base is x
    with pytest.raises(RuntimeError, match="sum to"):
        _split_by_slices(x, [*sizes, 1], dim)


def test_an_op_can_be_called_through_torch_ops():
    for fn in (torch.ops.aten.sin.default, lambda x: torch.ops.aten.sin(x)):
        assert check(fn, data(3)).counts() == {"pass": 1}


CELL = """
SCALE = torch.tensor([2.0, 3.0])

class Layer(torch.nn.Module):
    def forward(self, x):
        return torch.sin(x) * SCALE
"""


def test_a_module_from_a_cell_keeps_its_globals_under_compile():
    exec(CELL, cell := {"__name__": "__main__", "torch": torch})
    (result,) = check(nn.Sequential(cell["Layer"]()), data(2), modes="compile")
    assert (result.verdict, "no graph" in result.detail) == ("pass", False), result.detail


def test_arbitrary_signs_excuse_other_values_and_not_another_shape():
    def vectors(x, transposed):
        q = torch.linalg.qr(x).Q
        return q.mT if transposed and on_xla(x) else -q if on_xla(x) else q

    (flipped,), (turned,) = (check(vectors, data(3, 2), transposed) for transposed in (False, True))
    assert (flipped.verdict, "signs" in flipped.detail) == ("measured", True)
    assert (turned.verdict, "has shape" in turned.detail) == ("wrong", True)
