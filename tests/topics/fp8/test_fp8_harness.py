import itertools
import math

import numpy as np
import pytest
import torch
from fp8_oracle import rounded
from hypothesis import given
from hypothesis import strategies as st

from explore.topics import fp8


def test_the_two_recipes():
    names = ["QKV", "P", "expP", "S", "D", "O", "dO", "dD", "dS", "dP", "dQKV"]
    default, all_e5m2 = ["e4m3"] * 9 + ["e5m2", "e4m3"], ["e4m3"] * 6 + ["e5m2"] * 5
    assert fp8.RECIPES["default"] == dict(zip(names, default, strict=True))
    assert fp8.RECIPES["all_e5m2"] == dict(zip(names, all_e5m2, strict=True))


def test_the_masks():
    def lengths(mask, batch, seq):
        return fp8.generate("ONES", mask, batch=batch, seq=seq, head_dim=1).seqlens

    assert lengths("FULL", 3, 5) == [5, 5, 5]
    assert lengths("linear", 4, 12) == np.linspace(1, 12, 4, dtype=int).tolist() == [1, 4, 8, 12]
    assert set(lengths("RANDOM", 200, 5)) == {1, 2, 3, 4}
    assert lengths("RANDOM", 2, 1) == lengths("LINEAR", 2, 1) == [1, 1]


def test_the_data():
    normal = fp8.generate("NORMAL")
    assert (normal.q.mean(), normal.grad_out.std()) == pytest.approx((0, 1), abs=0.02)
    assert torch.equal(normal.v, fp8.generate("NORMAL").v)
    assert not torch.equal(normal.v, fp8.generate("NORMAL", seed=1).v)
    assert fp8.generate("SMALLINT").k.unique().tolist() == [-2, -1, 0, 1, 2]
    assert fp8.generate("ONES").grad_out.unique().tolist() == [1]


def test_seqlens2mask():
    mask = fp8.seqlens2mask(torch.tensor([2, 0], dtype=torch.int32), 3)
    assert mask.tolist() == [[[[1, 1, 0], [1, 1, 0], [0, 0, 0]]], [[[0, 0, 0]] * 3]]
    assert fp8.seqlens2mask([1, 4]).shape == (2, 1, 4, 4)


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=5),
    st.sampled_from([torch.float32, torch.int32, torch.float8_e4m3fn]),
)
def test_pad_and_unpad(lengths, dtype):
    cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    x = torch.arange(1, 1 + 6 * sum(lengths)).reshape(-1, 3, 2).to(dtype)
    padded = fp8.pad(x, cu_seqlens)
    expected = torch.nn.utils.rnn.pad_sequence(x.float().split(lengths), batch_first=True)
    assert padded.dtype == dtype
    assert torch.equal(padded.float(), expected)
    assert torch.equal(fp8.unpad(fp8.pad(x, cu_seqlens, 7), cu_seqlens).float(), x.float())


@pytest.mark.parametrize("formats", list(itertools.product(["e4m3", "e5m2"], repeat=2)))
def test_products_of_any_two_formats(formats):
    rng = np.random.default_rng(0)
    a, b = 100 * rng.normal(size=(2, 5, 33)), 100 * rng.normal(size=(2, 7, 33))
    expected = 0.25 * np.einsum("bmk,bnk->bmn", *map(rounded, (a, b), formats))
    a8, b8 = map(fp8.quantize, (a, b), formats)
    with torch.autocast("cpu"):
        assert fp8.bmm_nt(a8, b8, 0.25).dtype == torch.float32
        np.testing.assert_allclose(fp8.bmm_nt(a8, b8, 0.25), expected, atol=0.02)
        np.testing.assert_allclose(fp8.matmul_nt(a8[1], b8[1], 0.25), expected[1], atol=0.02)


@pytest.mark.parametrize(
    ("out", "ref", "passes"),
    [
        (1.16, 1, True),
        (1.17, 1, False),
        (0, 0.07, True),
        (0, 0.08, False),
        (-0.03, 0.03, True),
        (math.inf, 1, True),
        (math.nan, 1, False),
        (1, math.nan, False),
    ],
)
def test_check_results_with_its_blind_spots(out, ref, passes):
    assert fp8.check_results([5, out], [5, ref]) is passes


def test_check_results_prints_only_when_asked(capsys):
    assert fp8.check_results([2.0], [1.0], 0.5)
    assert capsys.readouterr().out == ""
    fp8.check_results([1.0, 2.0], [1.0, 1.0], verbose=True)
    assert capsys.readouterr().out == (
        "[1]: out 2, ref 1, error 0.333\nFAILED: 1 of 2 values fail at epsilon 0.075\n"
    )
    fp8.check_results(1, 1, 0.075, True, True)
    assert capsys.readouterr().out.startswith("\x1b[32mPASSED")


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda x: fp8.pad(x, [0, 2, 5]), r"must be \[5, ...\] by cu_seqlens; found \[4, 2\]"),
        (lambda x: fp8.pad(x, [1, 3]), "must start at 0"),
        (lambda x: fp8.pad(x, [0, 4], 3), "4 or more; found 3"),
        (lambda x: fp8.unpad(x, [0, 3, 4]), r"\[2, 3 or more, ...\]"),
        (lambda x: fp8.seqlens2mask([5], 4), "from 0 to 4; found 5"),
        (lambda x: fp8.matmul_nt(x, x), "a must be an FP8 tensor"),
        (lambda x: fp8.matmul_nt(*(fp8.quantize(y, "e4m3") for y in (x, x.T))), r"\[2, 4\]"),
        (lambda x: fp8.check_results(x, x[0]), r"shape of ref, \[2\]"),
        (lambda x: fp8.generate("NORMAL", "CAUSAL"), "Known: FULL, RANDOM, LINEAR"),
    ],
)
def test_bad_input_is_named(call, said):
    with pytest.raises(ValueError, match=said):
        call(torch.ones(4, 2))
