"""FP8 casts from gfloat, and dense NumPy attention on top. Shares no code with the topic."""

from dataclasses import replace

import gfloat
import numpy as np
import torch
from gfloat.formats import format_info_ocp_e4m3, format_info_ocp_e5m2

_FNUZ = {"domain": gfloat.Domain.Finite, "has_nz": False, "num_high_nans": 0}
FORMATS = {
    "e4m3": format_info_ocp_e4m3,
    "e5m2": format_info_ocp_e5m2,
    "e4m3fnuz": replace(format_info_ocp_e4m3, name="e4m3fnuz", bias=8, **_FNUZ),
    "e5m2fnuz": replace(format_info_ocp_e5m2, name="e5m2fnuz", bias=16, **_FNUZ),
}


def rounded(x, fmt):
    with np.errstate(all="ignore"):
        return gfloat.round_ndarray(FORMATS[fmt], np.asarray(x, np.float64), sat=True)


def mismatches(actual, expected):
    """How many values differ, telling -0 from 0 and taking every NaN as equal."""
    a, e = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert a.shape == e.shape
    same = (a == e) & (np.signbit(a) == np.signbit(e)) | np.isnan(a) & np.isnan(e)
    return int((~same).sum())


def by_autograd(t):
    """O, dQ, dK and dV in fp64, from torch's own attention on each unpadded sequence."""
    q, k, v = (x.double().requires_grad_() for x in (t.q, t.k, t.v))
    out = torch.zeros_like(q)
    for i, n in enumerate(t.lengths):
        if n:
            out[i, :, :n] = torch.nn.functional.scaled_dot_product_attention(
                *(x[i, :, :n] for x in (q, k, v)),
                is_causal=t.causal,
                scale=t.softmax_scale,
                enable_gqa=True,
            )
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), t.grad_out.double())]


def one_sequence(t, recipe, scale_of, fault=None):
    """The kernel on whole matrices. `scale_of(name, x, axis)` gives a scale for a sum over axis."""
    group = t.q.shape[1] // t.k.shape[1]
    q, k, v, do = (x[0].double().numpy() for x in (t.q, t.k, t.v, t.grad_out))
    k, v, n, a = k.repeat(group, 0), v.repeat(group, 0), q.shape[1], q.shape[2] ** -0.5

    def cast(name, x, axis=-1):
        scale = 256.0 if name == "expP" else scale_of(name, x, axis)
        scaled = x * scale
        if name in ("S", "dP"):
            scaled = scaled.clip(-65504, 65504).astype(np.float16)
        return rounded(scaled, recipe[name]) / scale

    p = a * cast("QKV", q) @ cast("QKV", k).mT
    if t.causal:
        p = np.where(np.tri(n, dtype=bool), p, -np.inf)
    top = p.max(-1, keepdims=True)
    tile = 128 if fault == "another tile" else 64
    ends = np.minimum((np.arange(n) // tile + 1) * tile, n) - 1
    running = np.maximum.accumulate(p, -1)[..., ends]
    weights = cast("expP", np.exp(p - running)) * np.exp(running - top)
    total = (weights if fault == "sum after the cast" else np.exp(p - top)).sum(-1, keepdims=True)
    uncast = weights @ cast("QKV", v, -2) / total
    out = cast("O", uncast)

    s, do8 = np.exp(p - top) / total, cast("dO", do)
    row_term = (do8 * (uncast if fault == "row term from fp32 O" else out)).sum(-1, keepdims=True)
    dp = (
        (cast("S", s) if fault == "dP from FP8 S" else s) * (do8 @ cast("QKV", v).mT - row_term) * a
    )
    dq = cast("dP", dp) @ cast("QKV", k, -2)
    dk = cast("dP", dp, -2).mT @ cast("QKV", q, -2)
    dv = cast("S", s, -2).mT @ cast("dO", do, -2)
    dk, dv = (x.reshape(-1, group, *x.shape[1:]).sum(1) for x in (dk, dv))
    return [torch.from_numpy(x)[None] for x in (out, *(cast("dQKV", g) for g in (dq, dk, dv)))]
