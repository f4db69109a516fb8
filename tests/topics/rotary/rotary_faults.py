"""A right kernel, and faulty ones with the verdict, the cause and the cases of each."""

import torch


def naive(x1, x2, cos, sin, out1, out2, conj):
    """Right, with every step rounded to the dtype."""
    sin = -sin if conj else sin
    first, second = x1 * cos - x2 * sin, x1 * sin + x2 * cos
    out1.copy_(first)
    out2.copy_(second)


def ignores_conj(*call):
    naive(*call[:6], False)


def backwards(*call):
    naive(*call[:6], not call[6])


def swaps(x1, x2, cos, sin, out1, out2, conj):
    naive(x1, x2, cos, sin, out2, out1, conj)


def returns(x1, x2, cos, sin, out1, out2, conj):
    return x1 * cos - x2 * sin, x1 * sin + x2 * cos


def writes_early(x1, x2, cos, sin, out1, out2, conj):
    sin = -sin if conj else sin
    out1.copy_(x1 * cos - x2 * sin)
    out2.copy_(x1 * sin + x2 * cos)


def drops_the_tail(*call):
    naive(*(t[..., :-1] for t in call[:6]), call[6])


def rounds_to_half(x1, x2, cos, sin, *rest):
    naive(x1, x2, cos.half().float(), sin.half().float(), *rest)


def assumes_contiguous(*call):
    naive(*(t.as_strided(t.shape, torch.empty(t.shape).stride()) for t in call[:6]), call[6])


def squares(x1, x2, cos, sin, *rest):
    naive(x1, x2, cos * cos, sin, *rest)


def a_little_large(x1, x2, cos, sin, *rest):
    naive(x1, x2, 1.001 * cos, 1.001 * sin, *rest)


def overruns(*call):
    naive(*call)
    out2 = call[5]
    end = sum((size - 1) * stride for size, stride in zip(out2.shape, out2.stride(), strict=True))
    out2.as_strided((), (), out2.storage_offset() + end + 1).neg_()


def scribbles_on_sin(x1, x2, cos, sin, out1, out2, conj):
    naive(x1, x2, cos, sin.neg_() if conj else sin, out1, out2, False)


FAULTS = {
    ignores_conj: ("wrong", "conj has no effect", {"conj": True}),
    backwards: ("wrong", "flipped sign", {}),
    swaps: ("wrong", "swapped outputs", {}),
    returns: ("wrong", "outputs not written", {}),
    writes_early: ("wrong", "write before read", {"outputs": "in place"}),
    drops_the_tail: ("wrong", "elements skipped", {}),
    rounds_to_half: ("wrong", "low-precision arithmetic", {}),
    assumes_contiguous: ("wrong", "wrong strides", {"layout": "halves"}),
    squares: ("wrong", "unknown", {}),
    a_little_large: ("wrong", "unknown", {}),
    overruns: ("hazard", "stray write", {}),
    scribbles_on_sin: ("hazard", "stray write", {"conj": True}),
}
