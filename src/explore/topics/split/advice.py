"""For each known cause of wrong results on torch-xla 2.9: where it is met, and a way round it."""

from typing import NamedTuple


class Advice(NamedTuple):
    met_in: str
    workaround: str


_NAN_IS_LOST = Advice(
    "Loss scaling and health checks that expect a NaN to reach the largest or the least value.",
    "Add 0 * x.sum(dim) to the result, which brings the NaN back.",
)
_SUM_POOLING = Advice(
    "Sum pooling with padding, written with divisor_override and count_include_pad=False.",
    "Leave both arguments out, and multiply the result by the size of the window.",
)
_RESIZING = Advice(
    "Resizing images or feature maps by a scale_factor that is not a whole number.",
    "Resize on the CPU.",
)
_SPLIT = Advice(
    "Cutting a fused QKV projection, as grouped-query attention does.",
    "Use tensor_split, or call split.use_slices() first.",
)
_DIAGONAL = Advice(
    "The diagonal of a batch of matrices whose batch axis is not the first.",
    "Permute the two axes of the diagonal to the end first.",
)

ADVICE = {
    "norm: wrong values": Advice(
        "Logging or clipping by the largest absolute value.", "Write x.abs().max()."
    ),
    "amax: wrong shape": Advice(
        "Per-tensor scales for FP8 and int8, which start from x.abs().amax().", "Write x.max()."
    ),
    "amin: wrong shape": Advice("The zero point of asymmetric quantization.", "Write x.min()."),
    "amax: wrong NaN or infinity": _NAN_IS_LOST,
    "amin: wrong NaN or infinity": _NAN_IS_LOST,
    "native_batch_norm: wrong values": Advice(
        "BatchNorm and InstanceNorm in training. Each update of the running variance is too small "
        "by (n - 1) / n, for n values in a channel.",
        "Update the running variance yourself, from x.var().",
    ),
    "count_nonzero: wrong dtype": Advice(
        "Counting the tokens in a mask, or the weights that pruning left.", "Write (x != 0).sum()."
    ),
    "avg_pool2d: wrong values": _SUM_POOLING,
    "upsample_bilinear2d: wrong values": _RESIZING,
    "upsample_nearest2d: wrong values": _RESIZING,
    "diagonal: wrong shape": _DIAGONAL,
    "diagonal: wrong values": _DIAGONAL,
    "chunk_cat: wrong values": Advice(
        "FSDP2, which packs gradients with it. It is wrong where a tensor needs padding.",
        "Pad each tensor yourself, and view it as its chunks.",
    ),
    "linalg_inv_ex: wrong shape": Advice(
        "Code that reads its info result to learn whether a matrix was singular.",
        "Invert on the CPU.",
    ),
    "split: wrong values": _SPLIT,
    "split_with_sizes: wrong values": _SPLIT,
    "contiguous, write: wrong values": Advice(
        "Code that takes .contiguous() of a transposed tensor for a copy, and writes to it.",
        "Write .clone() where you need a copy.",
    ),
    "unfold, write to the view: wrong values": Advice(
        "Masking patches or windows in place.", "Write through a slice."
    ),
    "expand, write to the view: wrong values": Advice(
        "Filling position ids or a mask that was broadcast with expand.",
        "Write to the tensor before you expand it.",
    ),
}
