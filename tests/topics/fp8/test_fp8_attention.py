import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from fp8_oracle import FORMATS, by_autograd, one_sequence, rounded
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import explore
from explore.topics import fp8
from explore.topics.fp8 import checks
from explore.topics.fp8.kernel import simulation

OFF = dict.fromkeys(fp8.RECIPES["default"])


def grouped(batch=1, kv_heads=2, group=2, seq=200, dim=32, **options):
    t = fp8.generate(batch=batch, heads=kv_heads * group, seq=seq, head_dim=dim)
    return replace(t, k=t.k[:, :kv_heads], v=t.v[:, :kv_heads], **options)


def outputs(run):
    return [run.out, run.dq, run.dk, run.dv]


def share_that_differs(ours, theirs):
    """fp32 and fp64 sums can fall on either side of a midpoint, so a few values may differ."""
    pairs = zip(ours, theirs, strict=True)
    return max(float((~torch.isclose(a.double(), b, 1e-6, 0)).float().mean()) for a, b in pairs)


@settings(max_examples=30)
@given(st.data(), st.sampled_from([1, 2, 63, 64, 65, 129, 300]), st.booleans())
def test_without_casts_it_is_autograd(data, seq, causal):
    t = grouped(
        2,
        *data.draw(st.tuples(st.integers(1, 3), st.integers(1, 4))),
        seq,
        data.draw(st.sampled_from([1, 5, 32])),
        causal=causal,
        seqlens=[seq, data.draw(st.integers(0, seq))],
        softmax_scale=data.draw(st.sampled_from([None, 0.3])),
    )
    run = fp8.attention(t, recipe=None, scaling=data.draw(st.sampled_from(["trunc", "hadamard"])))
    expected = by_autograd(t)
    torch.testing.assert_close([x.double() for x in outputs(run)], expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(list(run.exact.values()), expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("QKV", "O dQ dK dV"),
        ("expP", "O dQ dK"),
        ("O", "O dQ dK"),
        ("S", "dV"),
        ("dO", "dQ dK dV"),
        ("dP", "dQ dK"),
        ("dQKV", "dQ dK dV"),
        *((name, "") for name in ("P", "D", "dD", "dS")),
    ],
)
def test_each_cast_changes_what_lies_downstream_of_it(name, changed):
    run = fp8.attention(grouped(seq=80), recipe=OFF | {name: "e4m3"})
    assert [n for n, error in run.errors.items() if error > 1e-3] == changed.split()
    assert all(error < 1e-6 for n, error in run.errors.items() if n not in changed.split())
    assert [n for n, report in run.tensors.items() if report.cast] == [name] * bool(changed)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("recipe", ["default", "all_e5m2"])
def test_the_kernel_against_a_dense_oracle(recipe, causal):
    t = grouped(causal=causal)
    run = fp8.attention(t, recipe=recipe)
    expected = one_sequence(t, fp8.RECIPES[recipe], lambda name, x, axis: run.scales[name])
    assert share_that_differs(outputs(run), expected) < 0.003
    assert torch.equal(fp8.attention(t.q, t.k, t.v, recipe=recipe, causal=causal).out, run.out)


@pytest.mark.parametrize(
    "fault", ["another tile", "sum after the cast", "row term from fp32 O", "dP from FP8 S"]
)
def test_that_oracle_tells_a_misplaced_cast(fault):
    t = grouped()
    run = fp8.attention(t)
    faulty = one_sequence(t, fp8.RECIPES["default"], lambda name, x, axis: run.scales[name], fault)
    assert share_that_differs(outputs(run), faulty) > 0.01


def test_block_scales_run_along_the_axis_that_is_summed():
    def ocp(name, x, axis):
        pieces = np.split(np.abs(x), range(32, x.shape[axis], 32), axis)
        amax = np.concatenate([p * 0 + p.max(axis, keepdims=True) for p in pieces], axis)
        return 2.0 ** (8 - np.floor(np.log2(np.maximum(amax, 1e-30))))

    t, recipe = grouped(dim=48, causal=True), fp8.RECIPES["all_e4m3"]
    ours = outputs(fp8.attention(t, recipe=recipe, scaling="mx_floor"))
    assert share_that_differs(ours, one_sequence(t, recipe, ocp)) < 0.003
    assert share_that_differs(ours, one_sequence(t, recipe, lambda n, x, _: ocp(n, x, -1))) > 0.1


def test_s_and_dp_are_rounded_through_fp16():
    t, recipe = grouped(seq=4), fp8.RECIPES["all_e4m3"]
    ones = dict.fromkeys(recipe, 1.0)
    caster = simulation.Caster(t, simulation.solve(t), recipe, fp8.Scaling(), ones)
    x = torch.tensor([1.0625 + 2**-13])
    assert [caster.cast(name, x).item() for name in ("S", "dP", "O")] == [1, 1, 1.125]


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [("default", [0.058, 0.086, 0.084, 0.060]), ("all_e5m2", [0.058, 0.107, 0.106, 0.089])],
)
def test_the_errors_match_reference_figures(recipe, expected):
    t = fp8.generate(seq=512, head_dim=64, seed=5)
    run = fp8.attention(t, recipe=recipe)
    measured = [
        explore.compare(a, b).rel_l2 for a, b in zip(outputs(run), by_autograd(t), strict=True)
    ]
    assert measured == pytest.approx(expected, rel=0.15)
    assert list(run.errors.values()) == pytest.approx(measured)


def test_the_twelve_scales_come_from_the_exact_amaxes():
    t = grouped(group=1, seq=70, causal=True)
    out, *gradients = by_autograd(t)
    p = (t.q.double() @ t.k.double().mT / 32**0.5).tril()
    s = p.masked_fill(p == 0, -math.inf).softmax(-1)
    ds = (t.grad_out.double() @ t.v.double().mT).tril()
    dp = s * (ds - (t.grad_out * out).sum(-1, keepdim=True)) / 32**0.5
    tensors = {"QKV": [t.q, t.k, t.v], "P": [p], "S": [s], "D": [s], "O": [out], "dO": [t.grad_out]}
    tensors |= {"dD": [ds], "dS": [ds], "dP": [dp], "dQKV": gradients}
    amax = {name: max(float(x.abs().max()) for x in xs) for name, xs in tensors.items()}
    q = {n: 2 ** int(math.log2((57344 if n == "dP" else 448) / a)) for n, a in amax.items()}

    run = fp8.attention(t)
    assert {n: r.amax for n, r in run.tensors.items()} == pytest.approx(amax | {"expP": 1})
    assert {n: r.scale for n, r in run.tensors.items()} == q | {"expP": 256}
    shared = {"d_scale_qkv": 1 / q["QKV"], "d_scale_s": 1 / q["S"], "q_scale_s": q["S"]}
    assert run.forward_scales == shared | {"q_scale_o": q["O"]}
    assert run.backward_scales == shared | {
        "d_scale_o": 1 / q["O"],
        "d_scale_do": 1 / q["dO"],
        "d_scale_dp": 1 / q["dP"],
        "q_scale_dp": q["dP"],
        "q_scale_dqkv": q["dQKV"],
    }
    forward = fp8.attention(t.q, t.k, t.v, causal=True)
    assert (forward.forward_scales, forward.backward_scales) == (run.forward_scales, {})
    assert forward.dq is None


def test_the_report_counts_what_a_cast_did():
    t = grouped(seq=50)
    do = t.grad_out * torch.logspace(-8, 2, 50)[:, None]
    do[..., 0] = 0
    report = fp8.attention(t, grad_out=do, scales={"dO": 16}).tensors["dO"]
    x = 16 * do[do != 0].double().numpy()
    back = rounded(x, "e4m3")
    assert report.scale == 16
    assert report.saturated == pytest.approx(np.mean(np.abs(x) > FORMATS["e4m3"].max)) != 0
    assert report.flushed == pytest.approx(np.mean(back == 0)) != 0
    assert report.error == pytest.approx(np.linalg.norm(back - x) / np.linalg.norm(x))
    binades, counts = np.unique(np.floor(np.log2(np.abs(x))), return_counts=True)
    assert report.histogram == dict(zip(binades, counts, strict=True))


@pytest.mark.parametrize("scaling", fp8.SCALINGS)
def test_padding_is_never_read(scaling):
    t = grouped(batch=2, seq=150, dim=20, seqlens=[131, 0], causal=True)
    junk = {name: x.clone() for name, x in t.named().items()}
    for x in junk.values():
        x[0, :, 131:], x[1] = math.nan, 1e30
    padded = fp8.attention(replace(t, **junk), scaling=scaling)
    alone = fp8.attention(
        *(x[:1, :, :131] for x in t.named().values()), causal=True, scaling=scaling
    )
    assert padded.tensors == alone.tensors
    assert max(padded.errors.values()) < 0.15
    for whole, part in zip(outputs(padded), outputs(alone), strict=True):
        assert torch.equal(whole[:1, :, :131], part)
        assert not whole[0, :, 131:].any() and not whole[1].any()


@pytest.mark.parametrize("scaling", [*fp8.SCALINGS, fp8.Delayed()], ids=str)
def test_zero_tiny_and_huge_tensors_give_finite_results(scaling):
    t = grouped(seq=40, dim=8)
    for qkv, do in [(0, 0), (1, 1e-38), (1e-40, 1), (1, 1e30)]:
        run = fp8.attention(qkv * t.q, qkv * t.k, qkv * t.v, do * t.grad_out, scaling=scaling)
        assert all(x.isfinite().all() for x in outputs(run))
        assert all(map(math.isfinite, run.errors.values()))


def test_a_nan_is_kept_flagged_and_confined_to_its_sequence():
    t = grouped(batch=2, seq=20)
    t.q[0, 0, 3, 0] = math.nan
    run = fp8.attention(t)
    assert (run.tensors["QKV"].flagged, run.tensors["QKV"].scale) == (True, 1)
    assert run.out[0, 0, 3].isnan().all()
    assert all(x[1].isfinite().all() for x in outputs(run))


@pytest.mark.parametrize(
    "t", [fp8.generate("ONES", "RANDOM", seq=100), fp8.generate(seq=1)], ids=["ones", "one token"]
)
def test_a_gradient_that_is_zero_is_flagged_and_judged_absolutely(t):
    run = fp8.attention(t)
    assert [name for name, report in run.tensors.items() if report.flagged] == ["dP"]
    assert run.backward_scales["q_scale_dp"] == 1
    assert run.errors["dQ"] == run.errors["dK"] == 0
    assert "absolute error for dQ, dK" in run.to_result().detail


def test_each_call_is_one_step_of_delayed_scaling():
    t, delayed = grouped(seq=40), fp8.Delayed()
    first, calm, spike, after = (
        fp8.attention(t, grad_out=size * t.grad_out, scaling=delayed) for size in (1, 1, 32, 1)
    )
    assert first.scales["dO"] == 1
    assert torch.equal(calm.dq, fp8.attention(t, scaling="exact").dq)
    assert (calm.tensors["dO"].saturated, after.tensors["dO"].saturated) == (0, 0)
    assert spike.tensors["dO"].saturated > 0.8
    assert after.scales["dO"] == calm.scales["dO"] / 32


def test_memory_is_linear_in_length():
    class Largest(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            self.values = max(self.values, result.numel() if torch.is_tensor(result) else 0)
            return result

    for seq in (512, 1024):
        t = fp8.generate(batch=1, heads=1, seq=seq, head_dim=8, causal=True)
        with Largest() as largest:
            fp8.attention(t, scaling="1x128")
        assert largest.values == 128 * seq


def test_a_sweep_is_labelled_simulated_and_no_input_is_changed():
    t = grouped(seq=8)
    before = [x.clone() for x in t.named().values()]
    cases = explore.grid(recipe=[None, "default"])
    results = explore.sweep(lambda recipe: fp8.attention(t, recipe=recipe).to_result(), cases)
    assert [(r.evidence, r.verdict) for r in results] == [("simulated", "measured")] * 2
    assert all(map(torch.equal, before, t.named().values()))
    assert repr(fp8.attention(t)).startswith("Simulated.")


def test_flash3s_table_has_the_papers_order_and_is_judged_only_at_full_size(monkeypatch):
    results = fp8.flash3_table(1024, heads=2)
    rmse = {r.case["method"]: r.metrics["rmse"].value for r in results}
    assert results.counts() == {"measured": 6}
    assert rmse["fp16 flash"] < rmse["fp16 baseline"] < rmse["FA3 FP8"] / 10
    assert 1.2 * rmse["FA3 FP8"] < min(rmse["no incoherent"], rmse["FP8 baseline"])
    assert all(0.35 < r.metrics["rmse"].value / r.metrics["paper"].value < 1.25 for r in results)
    monkeypatch.setattr(checks, "SEQ", 1024)
    monkeypatch.setattr(checks, "PAPER", rmse | {"FA3 FP8": 0.79 * rmse["FA3 FP8"]})
    (wrong,) = fp8.flash3_table(1024, heads=2).where(verdict="wrong")
    assert wrong.case["method"] == "FA3 FP8"
    with pytest.raises(AssertionError, match="times the paper's figure"):
        exec(wrong.artifacts["reproducer"], {})


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"q": torch.ones(4, 6, 8)}, r"\[batch, heads, seq, head_dim\].*found \[4, 6, 8\]"),
        ({"k": torch.ones(1, 3, 6, 8)}, r"\[1, a divisor of 4, 6, 8\].*found \[1, 3, 6, 8\]"),
        ({"k": torch.ones(1, 4, 2, 8)}, "pass layout"),
        ({"v": torch.ones(1, 2, 6, 4)}, r"shape of k, \[1, 2, 6, 8\]; found \[1, 2, 6, 4\]"),
        ({"grad_out": torch.ones(1, 2, 6, 8)}, "grad_out must have the shape of q"),
        ({"v": None}, "Pass q, k and v"),
        ({"seqlens": [7]}, "from 0 to 6; found 7"),
        ({"seqlens": [0, 6]}, "cu_seqlens"),
        ({"seqlens": [2.5]}, "whole numbers"),
        ({"causal": "false"}, "True or False"),
        ({"causal": torch.ones(6, 6).tril()}, r"True or False; found float32 \[6, 6\]"),
        ({"scales": {"O": "x"}}, "scale of O must be positive"),
        ({"scales": {"O": 1e-60}}, "in fp32, must be positive"),
        ({"scales": [2.0]}, "scales must be a dict"),
        ({"softmax_scale": -1}, "positive"),
        ({"recipe": "defualt"}, "Did you mean 'default'"),
        ({"recipe": {"dP": "e4m3"}}, "lacks QKV"),
        ({"recipe": OFF | {"dp": "e4m3"}}, "Did you mean 'dP'"),
        ({"recipe": OFF | {"dP": "fp4"}}, "format for dP: 'fp4'"),
        ({"scales": {"O": 0}}, "scale of O must be positive"),
    ],
)
def test_bad_input_is_named(change, said):
    with pytest.raises(ValueError, match=said):
        fp8.attention(**grouped(seq=6, dim=8).named() | change)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", [1, 5, 140])
def test_queries_against_a_longer_cache_are_the_last_rows_of_the_whole(queries, causal):
    t = grouped(batch=2, seq=200, dim=8, seqlens=[200, 150], causal=causal)
    for i, length in enumerate(t.lengths):
        t.grad_out[i, :, : length - queries] = 0

    def last(x):
        return torch.stack([x[i, :, n - queries : n] for i, n in enumerate(t.lengths)])

    out, dq, dk, dv = by_autograd(t)
    run = fp8.attention(replace(t, q=last(t.q), grad_out=last(t.grad_out)), recipe=None)
    expected = [last(out), last(dq), dk, dv]
    torch.testing.assert_close([x.double() for x in outputs(run)], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.quick
def test_a_kv_cache_has_its_own_scales_and_q_is_not_cast():
    t = grouped(seq=70, dim=8)
    t = replace(t, q=t.q[:, :, -1:], v=t.v * 1e-4, grad_out=None)
    recipe = OFF | {"K": "e4m3", "V": torch.float8_e5m2fnuz}
    run = fp8.attention(t, recipe=recipe, scaling="floor")
    k_scale, v_scale = (
        2 ** int(math.log2(m / x.abs().max())) for m, x in [(448, t.k), (57344, t.v)]
    )
    k = torch.from_numpy(rounded(t.k * k_scale, "e4m3") / k_scale).float()
    v = torch.from_numpy(rounded(t.v * v_scale, "e5m2fnuz") / v_scale).float()
    expected = torch.nn.functional.scaled_dot_product_attention(t.q, k, v, enable_gqa=True)
    torch.testing.assert_close(run.out, expected, rtol=1e-4, atol=1e-10)
    assert (run.scales["K"], run.scales["V"]) == (k_scale, v_scale)
    assert [name for name, report in run.tensors.items() if report.cast] == ["K", "V"]
    assert set(fp8.rank(t, recipes=recipe, scalings="hadamard").costs) == {"K", "V"}
    with pytest.raises(ValueError, match="set QKV to None"):
        fp8.attention(t, recipe=fp8.RECIPES["default"] | {"K": "e4m3"})
    with pytest.raises(ValueError, match="does not cast it separately"):
        fp8.attention(t, scales={"K": 2})


def test_expps_fixed_scale_fits_amds_format():
    run = fp8.attention(grouped(seq=20), recipe=dict.fromkeys(OFF, "e4m3fnuz"))
    assert (run.scales["expP"], run.tensors["expP"].saturated) == (128, 0)
    assert "expP" in run.show().alt
