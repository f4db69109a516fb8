"""The view operations worth asking about, each as the smallest program that asks."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Probe:
    fn: Callable[[Tensor], Any]
    shape: tuple[int, ...]
    about: str
    report: str = ""  # a public bug report of this program


def _write_through_split(x: Tensor) -> Tensor:
    x.split([2, 4], dim=-1)[1].mul_(2)
    return x


def _expand_then_write_base(x: Tensor) -> Tensor:
    expanded = x.expand(3, 4)
    x.add_(1)
    return expanded


def _write_view_after_sync(x: Tensor) -> tuple[Tensor, Tensor]:
    view = x.view(-1)
    if x.device.type == "xla":
        sys.modules["torch_xla"].sync()
    view.add_(1)
    return view, x


def _write_slice_after_break(x: Tensor) -> Tensor:
    view = x[:, 1:]
    torch._dynamo.graph_break()
    view.add_(1)
    return x


def _gradient_of(loss: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def total(x: Tensor) -> Tensor:
        q, k, v = x.split([4, 4, 4], dim=-1)
        return loss(q) + 2 * loss(k) + 3 * loss(v)

    # Not torch.autograd.grad: torch-xla 2.9 segfaults on that inside a compiled function.
    return lambda x: torch.func.grad(total)(x)


_FUSED = (2, 3, 12)

PROBES = {
    "sizes_3_1": Probe(
        lambda x: x.split([3, 1], dim=-1), (3, 4), "split([3, 1], -1)", "pytorch/xla#8640"
    ),
    "sizes_2_4": Probe(
        lambda x: x.split([2, 4], dim=-1),
        (2, 6),
        "split([2, 4], -1)",
        "aws-neuron/aws-neuron-sdk#1140",
    ),
    "sizes_on_axis_1": Probe(lambda x: x.split([1, 2], dim=1), _FUSED, "split([1, 2], 1)"),
    "grouped_query": Probe(lambda x: x.split([8, 2, 2], dim=-1), _FUSED, "split([8, 2, 2], -1)"),
    "write_through_split": Probe(
        _write_through_split, (2, 6), "a piece of split([2, 4], -1) is written in place"
    ),
    "quadratic_loss_gradient": Probe(
        _gradient_of(lambda t: t.square().sum()), _FUSED, "gradient of the pieces' squares"
    ),
    "expand_then_write_base": Probe(
        _expand_then_write_base,
        (3, 1),
        "expand(3, 4), then the base is written",
        "pytorch/xla#3394",
    ),
    "write_view_after_sync": Probe(
        _write_view_after_sync,
        (2, 3),
        "a view, a sync, then the view is written",
        "pytorch/xla#3291",
    ),
    "write_slice_after_break": Probe(
        _write_slice_after_break, (2, 3), "a slice, a graph break, then the slice is written"
    ),
    "block_diag": Probe(
        lambda x: torch.block_diag(x), (1, 4), "block_diag(x)", "aws-neuron/aws-neuron-sdk#855"
    ),
    "split_by_int": Probe(lambda x: x.split(4, dim=-1), _FUSED, "split(4, -1)"),
    "chunk": Probe(lambda x: x.chunk(3, dim=-1), _FUSED, "chunk(3, -1)"),
    "tensor_split": Probe(
        lambda x: x.tensor_split([8, 10], dim=-1), _FUSED, "tensor_split([8, 10], -1)"
    ),
    "unbind": Probe(lambda x: x.unbind(1), _FUSED, "unbind(1)"),
    "narrow": Probe(lambda x: x.narrow(-1, 4, 4), _FUSED, "narrow(-1, 4, 4)"),
    "sizes_on_axis_0": Probe(lambda x: x.split([1, 1], dim=0), _FUSED, "split([1, 1], 0)"),
    "one_token": Probe(lambda x: x.split([4, 4, 4], dim=-1), (1, 1, 12), "split([4, 4, 4], -1)"),
    "linear_loss_gradient": Probe(
        _gradient_of(lambda t: t.sum()), _FUSED, "gradient of the pieces' sums"
    ),
}
