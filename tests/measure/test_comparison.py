import dataclasses
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import sparse

from explore import compare, sweep

vectors = arrays.arrays(np.float64, 7, elements=st.floats(-1e3, 1e3))


@given(vectors, vectors, st.floats(0, 1), st.floats(0, 100))
def test_given_tolerances_agree_with_numpy(actual, expected, rtol, atol):
    assume(actual.any() and np.linalg.norm(expected) > 1e-100)
    found = compare(actual, expected, rtol=rtol, atol=atol)
    bad = np.flatnonzero(~np.isclose(actual, expected, rtol=rtol, atol=atol))
    assert (found.ok, found.mismatches) == (not bad.size, bad.size)
    assert [m.index for m in found.first] == [(i,) for i in bad[:5]]
    assert found.max_abs == np.abs(actual - expected).max()
    norms = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert found.rel_l2 == pytest.approx(norms)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@given(st.integers(0, 2**16), st.floats(-9, -1))
def test_dtype_tolerances_agree_with_torch_on_data_of_ordinary_size(dtype, seed, log_noise):
    base, noise = torch.randn(2, 50, generator=torch.Generator().manual_seed(seed)).double()
    actual, expected = (3 * base + 10**log_noise * noise).to(dtype), (3 * base).to(dtype)
    rtol, atol = torch.testing._comparison.default_tolerances(dtype)
    close = torch.isclose(actual.double(), expected.double(), rtol=rtol, atol=atol)
    assert compare(actual, expected).mismatches == (~close).sum()


@pytest.mark.parametrize(
    ("dtype", "integer", "largest"),
    [
        (torch.float64, torch.int64, 0x7FEFFFFFFFFFFFFF),
        (torch.float32, torch.int32, 0x7F7FFFFF),
        (torch.float16, torch.int16, 0x7BFF),
        (torch.bfloat16, torch.int16, 0x7F7F),
        (torch.float8_e4m3fn, torch.int8, 0x7E),
        (torch.float8_e5m2, torch.int8, 0x7B),
    ],
)
@given(data=st.data())
def test_ulps_are_the_distance_between_bit_patterns(dtype, integer, largest, data):
    def number(rank):
        size = torch.tensor([abs(rank)], dtype=integer).view(dtype).double()
        return (size if rank >= 0 else -size).to(dtype)

    first = data.draw(st.integers(-largest, largest))
    near = st.integers(max(-largest, first - 3), min(largest, first + 3))
    second = data.draw(near | st.integers(-largest, largest))
    found = compare(number(first), number(second)).max_ulp
    assert found == pytest.approx(abs(first - second), rel=1e-15, abs=0)


@pytest.mark.parametrize("tolerances", [{}, {"rtol": math.inf, "atol": math.inf}])
@pytest.mark.parametrize(
    ("actual", "expected", "said"),
    [
        (torch.ones(3, 1), torch.ones(3), "shape [3, 1], expected [3]"),
        (torch.ones(0), torch.ones(0, 2), "shape [0], expected [0, 2]"),
        (torch.tensor([1, math.nan]), torch.ones(2), "unexpected NaN"),
        (torch.tensor([1, math.inf]), torch.ones(2), "unexpected inf"),
        (torch.tensor([-math.inf]), torch.tensor([math.inf]), "unexpected inf"),
        (torch.ones(1), torch.tensor([math.inf]), "expected inf"),
        (torch.ones(1), torch.tensor([math.nan]), "expected nan"),
        (torch.zeros(4), torch.full((4,), 1e-12), "all zeros"),
        (torch.zeros(4).half(), torch.full((4,), 1e-9), "all zeros"),
        ([torch.ones(2), torch.zeros(2)], [torch.ones(2), torch.full((2,), 1e-9)], "[1] is all"),
        ({"a": 1.0}, {"a": 1.0, "b": 2.0}, "['b'] is missing"),
        ((torch.ones(1), torch.ones(1)), (torch.ones(1),), "[1] is not expected"),
        (None, torch.ones(1), "NoneType, expected Tensor"),
    ],
)
def test_what_never_passes(actual, expected, said, tolerances):
    found = compare(actual, expected, **tolerances)
    assert not found.ok
    assert not found
    assert said in repr(found)


def test_expected_nan_and_inf_match():
    odd = torch.tensor([math.nan, math.inf, -math.inf, 0.0])
    found = compare(odd, odd.clone())
    assert (found.ok, found.max_abs, found.rel_l2) == (True, 0, 0)
    assert compare(torch.zeros(3), torch.zeros(3)).ok
    assert compare(torch.ones(0), np.ones(0)).ok


def test_small_gradients_are_judged_at_their_own_scale():
    gradient = torch.linspace(1e-8, 1e-7, 10)
    assert compare(gradient * 2, gradient).mismatches == 10
    assert compare(gradient * (1 + 2e-7), gradient).ok


def test_the_coarser_dtype_sets_the_tolerance():
    exact = torch.linspace(1, 2, 100, dtype=torch.float64)
    found = compare(exact.bfloat16(), exact.numpy())
    assert found.ok
    assert 0.4 < found.max_ulp <= 0.5
    assert not compare(exact.bfloat16().float(), exact).ok


def test_integers_are_exact_however_large():
    found = compare(np.array([2**62 + 1]), np.array([2**62]))
    assert (found.ok, found.max_abs) == (False, 1)
    assert compare(torch.tensor([True, False]), torch.tensor([True, True])).mismatches == 1


def test_a_mismatch_is_placed_within_nested_outputs():
    @dataclasses.dataclass
    class Output:
        name: str
        grads: dict

    good = torch.ones(300, 400, requires_grad=True)
    bad = good.detach().clone()
    bad[299, 7] = 3
    found = compare([Output("a", {"dq": bad.T})], (Output("a", {"dq": good.T}),))
    assert (found.total, found.mismatches) == (120_001, 1)
    assert str(found.first[0]) == "[0].grads['dq'][7, 299] is 3, expected 1"
    assert not compare(Output("a", {}), Output("b", {})).ok


def test_other_kinds_of_numbers():
    z = torch.tensor([1 + 2j])
    assert compare(z.conj(), np.array([1 - 2j])).ok
    assert compare(z.conj(), z).max_abs == 4
    assert compare(torch.eye(2).to_sparse(), [[1, 0], [0, 1.0]]).ok
    assert compare(np.full(4, 3e200), np.full(4, 2e200)).rel_l2 == pytest.approx(0.5)


def masked(values, mask):
    return np.ma.array(values, mask=mask)


def frame(index=None, **columns):
    return pd.DataFrame(columns, index=index)


NANS = np.full(3, math.nan)


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("make", "verdict"),
    [
        (lambda: (masked([1.0, 2], [0, 1]), np.array([1.0, 2])), "wrong"),
        (lambda: (np.array([1.0, 7]), masked([1.0, 2], [0, 1])), "pass"),
        (lambda: (masked([3.0, 7], [0, 1]), masked([1.0, 2], [0, 1])), "wrong"),
        (lambda: (masked([1, 7], [1, 1]), masked([1, 2], [1, 1])), "measured"),
        (lambda: ([2**63 + 1, 1], [2**63 + 2, 1]), "wrong"),
        (lambda: ([[2**60 + 1, 0.5]], [[2**60, 0.5]]), "wrong"),
        (lambda: ([2**70, -1], [2**70 + 1, -1]), "wrong"),
        (lambda: ([2**70, 2**63, -1], [2**70, 2**63, -1]), "pass"),
        (lambda: (frame(a=[1.0], b=[2.0]), frame(b=[1.0], a=[2.0])), "wrong"),
        (lambda: (frame([0, 1], a=[1, 2]), frame([1, 0], a=[1, 2])), "wrong"),
        (lambda: (frame(a=[2**60], b=[0.5]), frame(a=[2**60 + 1], b=[0.5])), "wrong"),
        (lambda: (frame(a=["x", None], b=[1, 2]), frame(a=["y", None], b=[1, 2])), "wrong"),
        (lambda: (frame(a=["x", None], b=[1, 2]), frame(a=["x", None], b=[1, 2.0])), "pass"),
        (lambda: [pd.Series([2**60 + n, None], dtype="Int64") for n in (0, 1)], "wrong"),
        (lambda: (frame(a=[1.0], b=[2.0]), np.array([[1.0, 2.0]])), "pass"),
        (lambda: ([complex(math.nan, 1), 1j], [complex(5, math.nan), 1j]), "wrong"),
        (lambda: ([complex(math.nan, 1), 1j], [complex(math.nan, 1), 1j]), "pass"),
        (lambda: (torch.eye(3).to_sparse_csr(), (2 * torch.eye(3)).to_sparse_csc()), "wrong"),
        (lambda: (torch.eye(3).to_sparse_csr(), sparse.eye_array(3)), "pass"),
        (lambda: (sparse.csr_matrix(np.eye(3)), 2 * sparse.eye_array(3)), "wrong"),
        (lambda: (NANS, NANS), "measured"),
        (lambda: ({"dq": None, "dk": NANS}, {"dq": None, "dk": NANS}), "measured"),
        (lambda: ({"dq": None, "out": 1.0}, {"dq": None, "out": 1.0}), "pass"),
        (lambda: (torch.ones(0), torch.ones(0)), "measured"),
        (lambda: ({}, {}), "measured"),
    ],
)
def test_only_real_agreement_is_a_pass(make, verdict):
    (result,) = sweep(lambda: compare(*make()), [{}])
    assert result.verdict == verdict, result.detail


def test_a_pass_says_how_much_of_it_was_nan_or_none():
    values = [np.array([1, math.nan]), None]
    assert (
        repr(compare(values, values))
        == "all 3 values match exactly, counting 2 NaN, None or masked"
    )


@given(st.lists(st.integers(-(2**70), 2**70), min_size=1), st.data())
def test_lists_of_integers_agree_only_if_python_says_so(expected, data):
    actual = [value + data.draw(st.sampled_from([0, 0, 1])) for value in expected]
    assert compare(actual, expected).ok == (actual == expected)


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match="Both values are None"):
        compare(None, None)
    with pytest.raises(ValueError, match="atol must be zero or more"):
        compare(1.0, 1.0, atol=math.nan)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_step_is_rounding_only_where_it_is_rare_and_near_a_tie(dtype):
    x = torch.randn(20_000, generator=torch.Generator().manual_seed(0))
    right = x.to(dtype)
    truncated = (right.view(torch.uint8) - (right.float().abs() > x.abs()).byte()).view(dtype)
    assert [compare(truncated, expected).ok for expected in (right, x)] == [False, False]
    one_row = torch.cat([right.float()[:-128], truncated.float()[-128:]]).to(dtype)
    assert not compare(one_row, right)
    nudged = (x * (1 + 1e-4)).to(dtype)  # as another order of summation would leave it
    assert not torch.equal(nudged.float(), right.float())
    assert [compare(nudged, expected).ok for expected in (right, x)] == [True, True]
