"""Right quantizers in five styles, and a large test of them that shares no code with `diagnose`."""

import functools

import torch
from python_mutants import DTYPES
from torch.nn.functional import max_pool2d, pad

from explore.topics import fp8


def by_tensor(x):
    sizes = x.float().abs()
    amax = sizes.amax()
    amax = amax.clamp(min=1e-12)
    multiplier = 448.0 / amax
    scaled = x.float() * multiplier
    scaled = scaled.clamp(-448.0, 448.0)
    return scaled.to(torch.float8_e4m3fn), 1.0 / multiplier


def by_row(x):
    wide = x.float()
    sizes = wide.abs()
    amax = sizes.amax(1, keepdim=True)
    scales = amax / 448.0
    scales = scales.clamp(min=1e-10)
    scaled = wide / scales
    scaled = scaled.clamp(-448.0, 448.0)
    return scaled.to(torch.float8_e4m3fn), scales


def by_group(x):
    padded = pad(x.float(), (0, -x.shape[1] % 128))
    groups = padded.view(x.shape[0], -1, 128)
    sizes = groups.abs()
    amax = sizes.amax(2).clamp(min=1e-4)
    scaled = groups * (448.0 / amax)[..., None]
    codes = scaled.flatten(1)[:, : x.shape[1]]
    return codes.to(torch.float8_e4m3fn), amax / 448.0


def by_tile(x):
    padded = pad(x.float(), (0, -x.shape[1] % 64, 0, -x.shape[0] % 64))
    tiles = padded.view(padded.shape[0] // 64, 64, -1, 64)
    sizes = tiles.abs()
    scales = sizes.amax((1, 3)).clamp(min=1e-8) / 448.0
    scaled = tiles / scales[:, None, :, None]
    codes = scaled.reshape(padded.shape)[: x.shape[0], : x.shape[1]]
    return codes.clamp(-448.0, 448.0).to(torch.float8_e4m3fn), scales


def by_power_of_two(x):
    groups = pad(x.float(), (0, -x.shape[1] % 32)).view(x.shape[0], -1, 32)
    amax = groups.abs().amax(2)
    exponents = (amax.double() / 448.0).log2()
    exponents = exponents.ceil()
    exponents = exponents.clamp(-126, 127)
    scaled = groups * (-exponents).exp2().float()[..., None]
    codes = scaled.flatten(1)[:, : x.shape[1]].clamp(-448.0, 448.0)
    return codes.to(torch.float8_e4m3fn), (exponents + 127).to(torch.uint8)


WHOLE = 1 << 20
PROGRAMS = {
    by_tensor: (WHOLE, WHOLE),
    by_row: (1, WHOLE),
    by_group: (1, 128),
    by_tile: (64, 64),
    by_power_of_two: (1, 32),
}
# Shapes, each with the size of its values: everyday ones, every magnitude, and a model's largest.
INPUTS = [((128, 256), 1.0), ((1, 128), 3.0), ((333, 700), 0.02), ((64, 256), 0.0)]
INPUTS += [((70, 256), 1.7**n) for n in (*range(-45, 40, 4), 120)]
INPUTS += [((5, 18944 + 35), 1.0), ((7001, 64), 1.0), ((300, 1100), 1.0)]


def check(fn, program, dtype, seed):
    return fp8.diagnose(fn, dtypes=dtype, device="cpu", seed=seed)


@functools.cache
def example(shape, size, dtype):
    """Heavy tails, rows of different sizes, a row of zeros, and at times an outlier last."""
    random = torch.Generator().manual_seed(sum(shape))
    x = torch.randn(shape, generator=random) * torch.randn(shape, generator=random).exp()
    x *= size * (2 * torch.randn(shape[0], 1, generator=random)).exp()
    x[3:4] = 0
    if shape[0] % 2:
        x[-1, -1] = 2 * x.abs().max()
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def grade(x, codes, scales, block):
    """As a matrix product would read them: 0 if they are right, 2 if wrong, and 1 in between."""
    eps, x = max(torch.finfo(x.dtype).eps, 1e-6), x.double()
    sides = [min(side, whole) for side, whole in zip(block, x.shape, strict=True)]
    amax = max_pool2d(x.abs()[None], sides, ceil_mode=True)[0]
    scales = (scales.double() - 127).exp2() if scales.dtype == torch.uint8 else scales.double()
    if scales.ndim == 2 and (len(x) % 128 or x.shape[1] % 128):  # a product skips their padding
        scales = scales[: amax.shape[0], : amax.shape[1]]
    scales = scales.reshape(amax.shape)
    if not torch.equal(codes.float(), codes.to(torch.float8_e4m3fn).float()):
        return 2
    each = scales.repeat_interleave(sides[0], 0).repeat_interleave(sides[1], 1)
    each = each[: len(x), : x.shape[1]]
    nearest = (x / each).nan_to_num(0).clamp(-448, 448).to(torch.float8_e4m3fn).double()
    avoidable = (codes.double().view(x.shape) * each - x).abs() - (nearest * each - x).abs()
    excess = float(((avoidable - 1e-9) / (x.abs() + 1e-300)).max())
    # A scale may have a margin and a floor. It must not clip amax, or waste the format's range.
    top, floored = (amax / scales)[amax > 1e-7], scales[amax > 1e-7]
    highest = float(top.max()) if len(top) else 0
    if not excess <= max(4 * eps, 1e-4) or highest > 520 or ((top < 1) & (floored > 1e-3)).any():
        return 2
    is_snug = highest <= 448 * 1.01 and not ((top < 4) & (floored > 1e-4) | (top < 0)).any()
    return 0 if excess <= eps and is_snug else 1


def oracle(fn, program):
    worst = 0
    for shape, size in INPUTS:
        for dtype in DTYPES:
            x = example(shape, size, dtype)
            try:
                worst = max(worst, grade(x, *fn(x.clone()), PROGRAMS[program]))
            except Exception:
                return "broken" if ((shape, size), dtype) == (INPUTS[0], DTYPES[0]) else "faulty"
            if worst == 2:
                return "faulty"
    return "borderline" if worst else "harmless"
