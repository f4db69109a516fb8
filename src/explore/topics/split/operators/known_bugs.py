"""The bugs that torch-xla 2.9 is known to have, those that hurt most first.

A survey of an op always runs that op's calls from here, whichever other samples it takes. It runs
a workaround too, and shows it only if it gives what the call gives on the CPU.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from explore.topics.split.operators.snippets import Snippet, counting


@dataclass(frozen=True)
class KnownBug:
    where: str  # the OpInfo's name, or for a program of views, the cause that the fuzzer gives
    call: str  # an expression in x
    instead: str = ""  # the workaround
    met_in: str = ""
    x: list[Any] | tuple[int, ...] = (2, 2, 3)  # its values, or the shape of 1, 2, 3 and so on
    in_gradient: bool = False

    def sample(self, dtype: torch.dtype = torch.float32) -> Snippet:
        x = torch.tensor(self.x) if isinstance(self.x, list) else counting(self.x)
        aliases = "F = torch.nn.functional" if "F." in self.call + self.instead else ""
        tracked = frozenset("x" if self.in_gradient else "")
        return Snippet(f"return {self.call}", {"x": x.to(dtype)}, aliases, tracked, is_minimal=True)

    def workaround(self) -> Snippet:
        """Runs the workaround on XLA, and the call itself on the CPU."""
        return replace(
            self.sample(), body=f"return ({self.instead}) if x.is_xla else ({self.call})"
        )


def _gradient(name: str, call: str, instead: str = "", met_in: str = "") -> KnownBug:
    return KnownBug(name, call, instead, met_in, [-2.0, -1.0, 1.0], in_gradient=True)


_NN = "nn.functional."
_ELU = "x.relu() + x.clamp(max=0).expm1()"
_SELU = "1.050700987 * (x.relu() + 1.673263242 * x.clamp(max=0).expm1())"
_NAN = [[torch.nan, 1.0], [-2.0, 3.0]]
_STATISTICS = "(v := x.new_ones(2), F.{}(x, v * 0, v, None, None, True))[0]"

KNOWN_BUGS = (
    _gradient(f"{_NN}elu", "F.elu(x)", _ELU, "Training any model that has an ELU, CELU or SELU."),
    _gradient(f"{_NN}celu", "F.celu(x)", _ELU),
    _gradient(f"{_NN}selu", "F.selu(x)", _SELU),
    # These pass a gradient on at their very corners, where PyTorch does not.
    _gradient(f"{_NN}relu6", "F.relu6(x + 1)", met_in="ReLU6 of exactly 0, as in padding."),
    _gradient(f"{_NN}hardtanh", "F.hardtanh(x)", "x.where(x.abs() < 1, x.detach().sign())"),
    _gradient(f"{_NN}hardswish", "F.hardswish(3 * x)"),
    _gradient(f"{_NN}hardsigmoid", "F.hardsigmoid(3 * x)"),
    KnownBug(
        f"{_NN}max_pool2d",
        "F.max_pool2d(x, 2, dilation=2)",
        "F.max_pool2d(x, 2, dilation=2, return_indices=True)[0]",
        "Training with dilated max pooling. The backward pass ignores the dilation.",
        (1, 3, 3),
        in_gradient=True,
    ),
    KnownBug(f"{_NN}max_pool3d", "F.max_pool3d(x, 2, 2, 0, 2)", x=(1, 3, 3, 3), in_gradient=True),
    KnownBug("diag_embed", "x.diag_embed(0, 0, 1)", x=(2, 2), in_gradient=True),
    _gradient("std", "x.std(0)"),
    KnownBug(
        "as_strided_copy", "torch.as_strided_copy(x, (2, 2), (1, 1))", x=(4,), in_gradient=True
    ),
    KnownBug(
        f"{_NN}batch_norm",
        _STATISTICS.format("batch_norm"),
        "0.9 + 0.1 * x.var((0, 2))",
        "BatchNorm and InstanceNorm in training. Each update of the running variance is too small "
        "by (n - 1) / n, for n values in a channel.",
    ),
    KnownBug(f"{_NN}instance_norm", _STATISTICS.format("instance_norm")),
    KnownBug(
        f"{_NN}dropout",
        "torch.native_dropout(x, 0.2, True)[0].max()",
        met_in="Any dropout in training under torch.compile or torch.export, which turn it into "
        "this op. It divides by p, and not by 1 - p.",
        x=[1.0] * 64,
    ),
    KnownBug(
        "norm.inf",
        "x.norm(torch.inf)",
        "x.abs().max()",
        "Logging or clipping by the largest absolute value.",
        [2.0, 8.0],
    ),
    KnownBug("norm.inf", "x.norm(-torch.inf)", "x.abs().min()", x=[2.0, 8.0]),
    KnownBug(f"{_NN}pdist", "F.pdist(x, torch.inf)", x=(2, 2)),
    KnownBug("amax", "x.amax()", "x.max()", "Per-tensor scales for FP8 and int8.", (2,)),
    KnownBug("amin", "x.amin()", "x.min()", "The zero point of asymmetric quantization.", (2,)),
    KnownBug("amax", "x.amax(0)", "x.amax(0) + 0 * x.sum(0)", x=_NAN),
    KnownBug("amin", "x.amin(0)", "x.amin(0) + 0 * x.sum(0)", x=_NAN),
    KnownBug("argmax", "x.argmax(0)", x=_NAN),
    KnownBug("argmin", "x.argmin(0)", x=_NAN),
    KnownBug("masked.argmax", "torch.masked.argmax(x, 0)", x=_NAN),
    KnownBug("masked.argmin", "torch.masked.argmin(x, 0)", x=_NAN),
    KnownBug("masked.norm", "torch.masked.norm(x, torch.inf, 0)", x=_NAN),
    KnownBug("count_nonzero", "x.count_nonzero()", "(x != 0).sum()", "Counting a mask.", (2,)),
    KnownBug(
        "split_with_sizes",
        "x.split([2, 1], -1)",
        "x.tensor_split([2], -1)",
        "Cutting a fused QKV projection, as grouped-query attention does.",
    ),
    KnownBug("split.list_args", "x.split([2, 1], -1)"),
    KnownBug("as_strided", "x.as_strided((2, 2), (3, 1))", x=(6,)),
    KnownBug("as_strided_scatter", "x.as_strided_scatter(-x[:, :2], (2, 2), (3, 1))", x=(2, 3)),
    KnownBug("diagonal", "x.diagonal()", "x.permute(2, 0, 1).diagonal(0, 1, 2)", x=(2, 2, 2)),
    KnownBug("diagonal_scatter", "x.diagonal_scatter(-x[0])", x=(2, 2, 2)),
    KnownBug(f"{_NN}interpolate.nearest", "F.interpolate(x, None, 1.7)", x=(1, 1, 4, 4)),
    KnownBug(f"{_NN}upsample_nearest", "F.upsample_nearest(x, None, 1.7)", x=(1, 1, 4, 4)),
    KnownBug(
        f"{_NN}interpolate.bilinear", "F.interpolate(x, None, 1.7, 'bilinear')", x=(1, 1, 2, 2)
    ),
    KnownBug(
        f"{_NN}avg_pool2d",
        "F.avg_pool2d(x, 2, 1, 1, count_include_pad=False, divisor_override=1)",
        "F.avg_pool2d(x, 2, 1, 1) * 4",
        "Sum pooling with padding.",
    ),
    KnownBug(f"{_NN}avg_pool3d", "F.avg_pool3d(x[None], 2, 1, 1, False, False, 1)"),
    KnownBug(
        f"{_NN}embedding_bag",
        "F.embedding_bag(x[:1].long() - 1, -x, mode='max')",
        x=(2, 2),
    ),
    KnownBug("masked.logsumexp", "torch.masked.logsumexp(x, 1, mask=x > 1)", x=(2, 1)),
    KnownBug("masked.amax", "torch.masked.amax(x, 1, mask=x > 2)", x=(2, 2)),
    KnownBug("masked.amin", "torch.masked.amin(x, 1, mask=x > 2)", x=(2, 2)),
    KnownBug("linalg.svd", "torch.linalg.svd(x).Vh", x=(3, 2, 2)),
    KnownBug("linalg.svdvals", "torch.linalg.svdvals(x)", x=(2, 2, 2), in_gradient=True),
    KnownBug("norm.nuc", "torch.norm(x, 'nuc', (1, 2))", x=(2, 2, 2)),
    KnownBug("linalg.matrix_norm", "torch.linalg.matrix_norm(x, 'nuc')", x=(2, 2, 2)),
    KnownBug("linalg.matrix_rank", "torch.linalg.matrix_rank(x, 1.0)", x=(3, 2, 2)),
    KnownBug("linalg.inv_ex", "torch.linalg.inv_ex(x).info", x=(2, 2)),
    KnownBug(
        "_chunk_cat",
        "torch._chunk_cat([x], 0, 2)",
        "F.pad(x, (0, 1)).view(2, 2)",
        "FSDP2, which packs gradients with it. It is wrong where a tensor needs padding.",
        (3,),
    ),
    KnownBug(
        f"{_NN}pixel_shuffle", "F.pixel_shuffle(x, 1).cpu(), F.pixel_shuffle(x, 3)", x=(1, 9, 2, 2)
    ),
    KnownBug(f"{_NN}rrelu", "F.rrelu(x, training=True)", x=[-1.0] * 16),
    KnownBug("quantile", "x.quantile(x[:2] / 4, keepdim=True)", x=(3,)),
    KnownBug("nanquantile", "x.nanquantile(x[:2] / 4, keepdim=True)", x=(3,)),
    KnownBug("repeat", "x.repeat(0)", x=(2,)),
    KnownBug("roll", "x.roll(1, 0)", x=(0,)),
    KnownBug(f"{_NN}nll_loss", "F.nll_loss(x, x[0].long())", x=(2,)),
    KnownBug("split: wrong values", "x.split([2, 1], -1)", "x.tensor_split([2], -1)"),
    KnownBug(
        "contiguous, write: wrong values",
        "x.mT.contiguous().zero_()",
        "x.mT.clone().zero_()",
        "Code that takes .contiguous() of a transposed tensor for a copy, and writes to it.",
    ),
    KnownBug(
        "unfold, write to the view: wrong values",
        "x.unfold(2, 2, 2).zero_().sum()",
        "x[..., :2].zero_().sum()",
        "Masking patches or windows in place.",
    ),
    KnownBug(
        "expand, write to the view: wrong values",
        "x[0].expand(3, 2, 3).fill_(1)",
        "x[0].fill_(1).expand(3, 2, 3)",
        "Filling position ids or a mask that was broadcast with expand.",
    ),
)


def known_at(where: object) -> list[KnownBug]:
    return [bug for bug in KNOWN_BUGS if bug.where == where]
