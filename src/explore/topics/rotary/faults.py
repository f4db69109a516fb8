"""The faults that `diagnose` knows. Each turns the right model into faulty ones to try.

A fault is named only if its model predicts every value seen, as closely as a right function must
match the right model. Where a fault has a parameter, that is first measured from the output.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from explore.topics.rotary.reference import Model, Observation
from explore.topics.rotary.scaling import Scaling
from explore.words import dtype_name, listed

Guesses = Iterator[tuple[Model, str]]
_FURTHEST_OFFSET = 4096
_NARROW = (torch.bfloat16, torch.float16)


def _layout(model: Model, seen: Observation) -> Guesses:
    pairings = ["channel i with i + rotary_dim/2 (half)", "neighbouring channels (interleaved)"]
    said = f"It pairs {pairings[not model.interleaved]}, not {pairings[model.interleaved]}."
    yield replace(model, interleaved=not model.interleaved), said


def _sign(model: Model, seen: Observation) -> Guesses:
    yield replace(model, sign=-1), "It rotates the other way."


def _off_by_one(model: Model, seen: Observation) -> Guesses:
    for offset in (1, -1):
        yield replace(model, offset=offset), f"It uses each position {offset:+d}."


def _offset(model: Model, seen: Observation) -> Guesses:
    frequencies = model.frequencies(seen.positions)
    left_over = _turns(model, seen)[0].angle() - model.positions(seen.positions)[0] * frequencies
    offsets = torch.arange(-_FURTHEST_OFFSET, _FURTHEST_OFFSET + 1)
    offset = int(offsets[(left_over - offsets[:, None] * frequencies).cos().sum(1).argmax()])
    if abs(offset) > 1:
        yield replace(model, offset=offset), f"It uses each position {offset:+d}."


def _ignored_positions(model: Model, seen: Observation) -> Guesses:
    yield replace(model, counts_from="zero"), "It counts the tokens from 0."
    yield replace(model, counts_from="first"), "It counts the tokens from the first position."


def _partial(model: Model, seen: Observation) -> Guesses:
    head_dim, right = seen.x.shape[-1], model.rotary_dim
    changed = (seen.x != seen.y).flatten(0, -2).any(0).nonzero()
    least = int(changed.max()) // 2 * 2 + 2 if len(changed) else head_dim + 2
    # The slowest pairs may turn by less than a rounding, so a wider rotation can look the same.
    for width in range(least, min(head_dim, 2 * least) + 1, 2):
        for spread in dict.fromkeys([width, right, head_dim]):
            if spread >= width and (width, spread) != (right, right):
                said = [f"It rotates {width} channels, not {right}."] * (width != right)
                said += [f"Its frequencies are those of a width of {spread}."] * (spread != width)
                yield replace(model, rotary_dim=width, spread_over=spread), " ".join(said)


def _scaling(model: Model, seen: Observation) -> Guesses:
    kind, base = model.scaling.rope_type, model.scaling.rope_theta
    if kind != "default":
        said = f"It uses the plain frequencies, without {kind} scaling."
        for gain in dict.fromkeys([1.0, model.scaling.attention_factor]):
            yield replace(model, scaling=Scaling(rope_theta=base, attention_factor=gain)), said


def _attention_factor(model: Model, seen: Observation) -> Guesses:
    if model.scaling.rope_type == "yarn":
        right = model.scaling.attention_factor
        for gain in _roundings(float(model.pairs(seen.y).norm() / model.pairs(seen.x).norm())):
            said = f"It multiplies cos and sin by {gain:.8g}, not by {right:.8g}."
            yield replace(model, scaling=replace(model.scaling, attention_factor=gain)), said


def _base(model: Model, seen: Observation) -> Guesses:
    turns, positions = _turns(model, seen), model.positions(seen.positions)
    # Each estimate tells how many whole turns lie in the next, longer distance.
    measured = torch.zeros(turns.shape[1], dtype=torch.float64)
    for turn, distance in zip(turns[1:], (positions - positions[0])[1:], strict=True):
        predicted = turns[0] * torch.exp(1j * distance * measured)
        measured += (turn * predicted.conj()).angle() / distance
    if not measured.isfinite().all():
        return
    noise = (
        measured.abs() * torch.finfo(torch.float32).eps
        + torch.finfo(seen.dtype).eps / positions[-1]
    )
    width, length = model.spread_over or model.rotary_dim, float(positions[-1]) + 1
    target, weights = measured.numpy(), 1 / noise.numpy()

    def misfit(log_base: float) -> float:
        scaling = replace(model.scaling, rope_theta=math.exp(log_base))
        return float(
            np.abs((scaling.frequencies(width, length)[: len(target)] - target) * weights).sum()
        )

    best, reach = 14.0, 13.5  # bases from 1.6 to 10^12
    while reach > 1e-8:
        best = min(np.linspace(best - reach, best + reach, 21).clip(0.5), key=misfit)
        reach /= 5
    for base in _roundings(math.exp(best)):
        said = f"Its base is {base:,.10g}, not {model.scaling.rope_theta:,.10g}."
        yield replace(model, scaling=replace(model.scaling, rope_theta=base)), said


def _precision(*required: str) -> Callable[[Model, Observation], Guesses]:
    """Faults whose first narrow stage is one of `required`, with any of the later ones."""
    stages = ("positions", "angles", "exponents", "frequencies", "tables")

    def guesses(model: Model, seen: Observation) -> Guesses:
        for count, narrow in itertools.product(range(1, len(stages) + 1), _NARROW):
            for narrowed in itertools.combinations(stages, count):
                if narrowed[0] in required:
                    said = f"It holds its {listed(narrowed)} in {dtype_name(narrow)}."
                    yield replace(model, narrow=narrow, narrowed=narrowed), said

    return guesses


# Where two explain the same output, the earlier is the likelier: NTK scaling left out is also a
# smaller base, and so are frequencies computed for another width.
SUSPECTS = {
    "wrong layout": _layout,
    "flipped sign": _sign,
    "position off by one": _off_by_one,
    "missing scaling": _scaling,
    "wrong partial dimension": _partial,
    "wrong attention factor": _attention_factor,
    "positions ignored": _ignored_positions,
    "position offset": _offset,
    "wrong base": _base,
    "low-precision tables": _precision("tables"),
    "low-precision positions": _precision("positions", "angles"),
    "low-precision frequencies": _precision("exponents", "frequencies"),
}
_MAY_COME_WITH_ANOTHER = 4  # the first so many, which have no parameter to measure


def name_the_fault(right: Model, seen: Sequence[Observation]) -> tuple[str, str]:
    """The cause and a sentence on it. The positions of the first observation must ascend."""

    def fitting(model: Model, causes: Sequence[str]) -> Iterator[tuple[str, str]]:
        for cause in causes:
            for guess, said in SUSPECTS[cause](model, seen[0]):
                if all(guess.predict(one).fits(one.y) for one in seen):
                    yield cause, said
                    break

    causes = list(SUSPECTS)
    if found := list(fitting(right, causes)):
        (cause, said), *others = found
        return cause, said + "".join(f" Or, to the same effect: {other}" for _, other in others)
    for index, first in enumerate(causes[:_MAY_COME_WITH_ANOTHER]):
        for model, said in SUSPECTS[first](right, seen[0]):
            for second, also in fitting(model, causes[index + 1 :]):
                return f"{first} and {second}", f"{said} {also}"
    if all(torch.equal(one.x, one.y) for one in seen):
        return "unknown", "It returns its input unchanged."
    return "unknown", "No known fault predicts its output."


def _turns(model: Model, seen: Observation) -> Tensor:
    """`[seq, pairs]` complex numbers, whose angles are how far each pair was turned."""
    turns = (model.pairs(seen.y) * model.pairs(seen.x).conj()).sum((0, 2))
    return turns if model.sign == 1 else turns.conj()


def _roundings(value: float) -> list[float]:
    """Roundest first, since people type round numbers."""
    if not 0 < value < math.inf:
        return []
    return list(dict.fromkeys(float(f"{value:.{digits}g}") for digits in range(1, 10)))
