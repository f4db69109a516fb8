"""The findings of a survey or of the fuzzer, shown once for each cause, with a way round it."""

from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from explore.figures import SideBySide
from explore.results import Result
from explore.results.verdicts import VERDICTS
from explore.words import plural, some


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


def show_bugs(results: Iterable[Result]) -> "Bugs":
    """Each distinct bug, with its minimal program, the right and wrong values, and a workaround.

    Args:
        results: From `survey_ops` or `fuzz`. Those that have no cause are left out.
    """
    by_cause: dict[str, list[Result]] = {}
    for result in results:
        if result.cause and "program" in result.artifacts:
            by_cause.setdefault(result.cause, []).append(result)
    return Bugs(tuple(sorted(map(tuple, by_cause.values()), key=_importance)))


def _importance(findings: tuple[Result, ...]) -> tuple[int, bool, bool, str]:
    """Silent wrong results first, and of those the ones that the default settings have."""
    cause = str(findings[0].cause)
    return VERDICTS.index(findings[0].verdict), _only_off(findings), cause not in ADVICE, cause


def _only_off(findings: tuple[Result, ...]) -> bool:
    return not any(finding.case["functionalization"] for finding in findings)


@dataclass(frozen=True, repr=False)
class Bugs:
    groups: tuple[tuple[Result, ...], ...]  # the findings of each cause

    def __repr__(self) -> str:
        return "\n".join(map(_title, self.groups)) or "No bug was found."

    def _repr_html_(self) -> str:
        return "".join(map(_card, self.groups)) or "<p>No bug was found.</p>"


def _title(findings: tuple[Result, ...]) -> str:
    ops = list(dict.fromkeys(str(f.case["op"]) for f in findings if "op" in f.case))
    programs = {finding.case.get("program") for finding in findings}
    setting = ", only with functionalization off" if _only_off(findings) else ""
    return f"{findings[0].cause} ({some(ops, 4) or plural(len(programs), 'program')}{setting})"


def _card(findings: tuple[Result, ...]) -> str:
    example = min(findings, key=lambda finding: len(finding.artifacts["program"]))
    listings = {
        "On the CPU (right)": example.artifacts.get("right"),
        "On XLA (wrong)": example.artifacts.get("wrong"),
    }
    outcome = {title: text for title, text in listings.items() if text} or {
        "On XLA": example.detail
    }
    workaround = "Run it on the CPU: move its inputs there with .cpu(), and the result back."
    if _only_off(findings):
        workaround = "Turn functionalization on."
    notes = ""
    if advice := ADVICE.get(str(example.cause)):
        notes, workaround = (
            f"<p><b>Where it is met.</b> {escape(advice.met_in)}</p>",
            advice.workaround,
        )
    notes += f"<p><b>Workaround.</b> {escape(workaround)}</p>"
    unfolded = " open" if advice and example.verdict == "wrong" else ""
    return (
        f"<details{unfolded}><summary><b>{escape(_title(findings))}</b></summary>"
        f'<pre style="white-space:pre-wrap">{escape(example.artifacts["program"])}</pre>'
        f"{SideBySide(outcome, '(?!)')._repr_html_()}{notes}</details>"
    )
