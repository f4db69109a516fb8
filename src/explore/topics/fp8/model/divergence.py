"""How far a model's predictions have moved, token by token, and the interval of a mean."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from explore.results import Metric
from explore.topics.fp8.model.text import FEWEST_PREDICTIONS

Samples = NDArray[np.float64]
_STRETCHES = FEWEST_PREDICTIONS
_STUDENT_T = 2.131  # for 95%, with the 15 degrees of freedom of 16 stretches
_LOWEST_LOG = -80.0  # keeps exp() of a difference finite in fp32, also where a logit is -inf
_VALUES_AT_ONCE = 1 << 20


def by_token(reference: Tensor, logits: Tensor, ids: Tensor) -> Samples:
    """`[2, tokens - 1]`: KL(reference ‖ logits), and the change in the loss on `ids`, in nats."""
    rows = max(1, _VALUES_AT_ONCE // logits.shape[1])
    targets = ids[1:, None].to(logits.device)
    pieces = []
    for *pair, target in zip(*(x.split(rows) for x in (reference, logits, targets)), strict=True):
        before, after = (x.float().log_softmax(-1).clamp_(min=_LOWEST_LOG) for x in pair)
        change = after.sub_(before)
        # The added terms sum to zero. They cancel the first-order rounding error of the softmax.
        kl = change.expm1().sub_(change).mul_(before.exp_()).sum(-1)
        pieces.append(torch.stack([kl, -change.gather(1, target)[:, 0]]))
    return torch.cat(pieces, 1).cpu().numpy().astype(np.float64)


def mean_of(samples: Samples, least: float = -math.inf) -> Metric:
    """The mean with its 95% interval. Neighbouring tokens are alike, so it is from stretches."""
    means = [stretch.mean() for stretch in np.array_split(samples, _STRETCHES)]
    mean, reach = samples.mean(), _STUDENT_T * np.std(means, ddof=1) / math.sqrt(_STRETCHES)
    return Metric(float(mean), "nats", "lower", (max(mean - reach, least), mean + reach))
