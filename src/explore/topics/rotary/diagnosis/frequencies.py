"""Measuring from a function's output how fast it turns each pair."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from explore.topics.rotary.diagnosis.reference import Observation, Rope
from explore.words import some

ARTIFACT = "frequencies"
_MEASURING_SLACK = 3  # times the tolerance, since a measured frequency has an error of its own


def measure_turns(rope: Rope, seen: Observation) -> tuple[Tensor, Tensor]:
    """Ascending positions `[seq]`, and `[seq, pairs]` complex numbers whose angles are the turns.

    Of a long run of tokens, it keeps only as many as it takes to count whole turns.
    """
    positions = rope.positions(seen)[..., 0, 0]
    turns = (rope.pairs_out(seen) * rope.pairs_in(seen).conj()).sum(2)
    turns = turns.sum(0) if len(positions) == 1 else turns[0]
    _, kept = np.unique(positions[0].numpy(), return_index=True)
    if len(kept) > 64:
        kept = kept[np.unique(np.geomspace(1, len(kept), 32).round().astype(int)) - 1]
    return positions[0, kept], turns[kept] if rope.sign == 1 else turns[kept].conj()


def measure_frequencies(rope: Rope, seen: Observation) -> tuple[Tensor, Tensor]:
    """Radians a token for each pair, and the uncertainty of each. One token gives NaN."""
    positions, turns = measure_turns(rope, seen)
    measured = torch.zeros(turns.shape[1], dtype=torch.float64)
    # Each estimate tells how many whole turns lie in the next, longer distance.
    for turn, distance in zip(turns[1:], (positions - positions[0])[1:], strict=True):
        predicted = turns[0] * torch.exp(1j * distance * measured)
        measured += (turn * predicted.conj()).angle() / distance
    span = positions[-1] - positions[0]
    noise = measured.abs() * torch.finfo(torch.float32).eps + torch.finfo(seen.dtype).eps / span
    return measured if span else measured * torch.nan, noise


def measure_gain(rope: Rope, seen: Observation) -> float:
    return float(rope.pairs_out(seen).norm() / rope.pairs_in(seen).norm())


def describe(right: Rope, seen: Observation) -> tuple[str, dict[str, str]]:
    """What is off in an output that no known fault predicts, and any frequencies as CSV."""
    measured, gain = measure_frequencies(right, seen)[0], measure_gain(right, seen)
    fitted = replace(right, own_frequencies=measured.numpy())
    fitted = fitted.rescaled(attention_factor=gain, short_mscale=0, long_mscale=0)
    if not (0 < gain < np.inf and fitted.predict(seen).excess(seen.y).max() <= _MEASURING_SLACK):
        return _where(right, seen), {}

    expected, expected_gain = right.frequencies(seen), right.scaling.gain(right.length(seen))
    excess = replace(fitted, own_frequencies=expected.numpy()).predict(seen).excess(seen.y)
    is_off = torch.stack(right.halves_out(excess)).flatten(0, -2).amax(0) > 1
    sentences = []
    if is_off.any():
        ratios = (measured / expected)[is_off]
        low, high = (f"{float(ratio):.5g}" for ratio in (ratios.min(), ratios.max()))
        how = f"at {low if low == high else f'{low} to {high}'} times the right frequency"
        sentences.append(
            f"It turns {_spans('pair', is_off)} of {len(is_off)} "
            f"{how if ratios.isfinite().all() else 'although some of these should stand still'}."
        )
    if abs(gain / expected_gain - 1) > max(torch.finfo(seen.dtype).eps, 1e-6):
        sentences.append(f"It multiplies each pair by {gain:.5g}, not by {expected_gain:.5g}.")
    rows = enumerate(zip(expected.tolist(), measured.tolist(), is_off.tolist(), strict=True))
    table = "".join(f"{pair},{row[0]:.9g},{row[1]:.9g},{row[2]:d}\n" for pair, row in rows)
    artifacts = {ARTIFACT: f"pair,right,measured,off\n{table}"}
    return " ".join(sentences) or _where(right, seen), artifacts


def shares_tables(rope: Rope, seen: Observation) -> bool:
    """Whether every head of a token has its pairs multiplied by the same cos + i sin."""
    before, after = rope.pairs_in(seen), rope.pairs_out(seen)
    fitted = (after * before.conj()).sum(2, True) / before.abs().square().sum(2, True)
    misfit = (after - before * fitted).norm() / after.norm()
    return before.shape[2] > 1 and bool(misfit < max(4 * torch.finfo(seen.dtype).eps, 1e-6))


def _where(right: Rope, seen: Observation) -> str:
    """Which values are wrong, and whether the cosines or the sines that made them are."""
    expected = right.predict(seen)
    is_wrong, places = expected.excess(seen.y) > 1, []
    for axis, noun in enumerate(("sequence", "token", "head", "channel")):
        affected = is_wrong.movedim(axis, 0).flatten(1).any(1)
        if not affected.all():
            places.append(f"{_spans(noun, affected)} of {len(affected):,}")
    where = f"confined to {'; '.join(places)}" if places else "in every token, head and channel"
    # An output pair over its input pair is the cos + i sin that it was multiplied by.
    before = right.pairs_in(seen)
    error = torch.complex(*right.halves_out(seen.y - expected.values)) / before
    allowed = 2 * right.halves_out(expected.allowed)[0] / before.abs()
    cos_fits, sin_fits = (bool((part.abs() <= allowed).all()) for part in (error.real, error.imag))
    if not error.isfinite().all():
        why = " Some values are NaN or infinite."
    elif cos_fits != sin_fits:
        good, bad = ("cosines", "sines") if cos_fits else ("sines", "cosines")
        why = f" Its {good} are right, and its {bad} are wrong."
    elif cos_fits or seen.x.shape[2] == 1:
        why = ""
    elif shares_tables(right, seen):
        why = " Its cosines and its sines are both wrong, and alike for all heads."
    else:
        why = " No cos and sin that all heads share would give it, so look at how it reads x."
    return f"Its errors are {where}.{why}"


def _spans(noun: str, chosen: Tensor) -> str:
    """The indices that are true, as in "pairs 3, 9 to 17"."""
    indices = chosen.nonzero().flatten().numpy()
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    spans = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"{noun if len(indices) == 1 else noun + 's'} {some(spans, 4)}"
