"""A `split_with_sizes` for XLA tensors that is made of slices."""

import functools
import itertools
from collections.abc import Sequence

import torch


@functools.cache
def use_slices() -> None:
    """Make `split([...])` right on XLA with functionalization off, for the rest of this process.

    Call it once, before the model runs. CPU and CUDA tensors are not affected.
    """
    torch.library.impl("aten::split_with_sizes", "XLA", _split_by_slices)


def _split_by_slices(x: torch.Tensor, sizes: Sequence[int], dim: int = 0) -> list[torch.Tensor]:
    if min(sizes, default=0) < 0 or sum(sizes) != x.size(dim):
        raise RuntimeError(
            f"split_with_sizes expects sizes that are not negative and sum to {x.size(dim)}, "
            f"the size of dimension {dim}, but got {list(sizes)}"
        )
    starts = itertools.accumulate(sizes, initial=0)
    return [x.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=False)]
