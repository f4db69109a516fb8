"""The one fault of a random op that shows without statistics: all of its draws are equal."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from explore.topics.split.op_arguments import flattened, mapped

EQUAL_DRAWS = "draws the same number"
_LEAST_DISTINCT = 8  # values on the CPU, for a continuous distribution
_LEAST_UNUSUAL = 16  # values other than the commonest, for a discrete one


def all_equal(op: Any, args: Any, kwargs: Any) -> str | None:
    """What is wrong, if `op` draws one number on XLA where the CPU draws many.

    Each floating-point argument, given on the CPU, is filled with its least or its greatest value.
    Any variety in the result then comes from the draws.
    """
    for pick in (torch.amin, torch.amax):
        with contextlib.suppress(Exception), torch.random.fork_rng([]):  # it refuses such values
            counts = _run(op, args, kwargs, pick, "cpu").unique(return_counts=True)[1]
            varied = len(counts) >= _LEAST_DISTINCT or counts.sum() - counts.max() >= _LEAST_UNUSUAL
            if varied and len(_run(op, args, kwargs, pick, "xla").unique()) == 1:
                return (
                    f"{op.name()} {EQUAL_DRAWS} for all {counts.sum():,} values on XLA, "
                    f"and {len(counts):,} different ones on the CPU"
                )
    return None


def _run(op: Any, args: Any, kwargs: Any, pick: Any, device: str) -> Tensor:
    def placed(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            return torch.full(value.shape, pick(value).item(), dtype=value.dtype).to(device)
        if isinstance(value, Tensor):
            return value.clone().to(device)
        if isinstance(value, torch.Generator):
            return None
        return torch.device(device) if isinstance(value, torch.device) else value

    args, kwargs = mapped(placed, (args, kwargs))
    first: Tensor = flattened(op(*args, **kwargs))[0]
    return first.detach().cpu().double()
