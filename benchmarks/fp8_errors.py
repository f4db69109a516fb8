"""The simulation's errors, beside FlashAttention-3's Table 3 and fixed reference figures."""

import inspect
import pickle
import statistics
import textwrap
from pydoc_data.topics import topics

from explore.topics import fp8

MODEL = "HuggingFaceTB/SmolLM2-135M"
TOLERANCE = 0.15
# Relative L2 errors of O, dQ, dK and dV, from an independent implementation of the kernel.
REFERENCE = {
    "default": (0.058, 0.086, 0.084, 0.060),
    "all_e5m2": (0.058, 0.107, 0.106, 0.089),
    MODEL: (0.071, 0.168, 0.153, 0.088),
}
# The reference's text is not known, and the errors move with it.
TEXTS = {
    "the built-in passage": None,
    "Python's manual, on types": topics["types"],
    "Python's manual, on imports": topics["import"],
    "the source of pickle": inspect.getsource(pickle._Pickler),
    "the source of textwrap": inspect.getsource(textwrap.TextWrapper),
}


def report(label: str, errors: list[float], expected: tuple[float, ...]) -> None:
    gaps = [ours / theirs - 1 for ours, theirs in zip(errors, expected, strict=True)]
    cells = "".join(f"{e:7.3f} ({gap:+4.0%})" for e, gap in zip(errors, gaps, strict=True))
    print(f"{label:<30}{cells}  {'within' if max(map(abs, gaps)) <= TOLERANCE else 'outside'}")


print("RMSE of O at N = 8192; the target is within 25% of the paper")
for result in fp8.flash3_table():
    ours, paper = result.metrics["rmse"].value, result.metrics["paper"].value
    verdict = "met" if result.verdict == "pass" else "MISSED"
    figures = f"{ours:.2e}, paper {paper:.1e} ({ours / paper - 1:+4.0%})"
    print(f"{result.case['method']:<18}{figures}  {verdict}")

print(f"\nErrors of O, dQ, dK and dV; the target is within {TOLERANCE:.0%} of the reference")
for recipe in ("default", "all_e5m2"):
    errors = fp8.attention(fp8.generate(seq=512, head_dim=64), recipe=recipe).errors
    report(f"NORMAL, {recipe}", list(errors.values()), REFERENCE[recipe])

print(f"\n{MODEL}, layer 29, on 512 tokens of")
try:
    rows = []
    for label, text in TEXTS.items():
        rows.append(list(fp8.attention(fp8.capture(MODEL, text, layer=29)).errors.values()))
        report(label, rows[-1], REFERENCE[MODEL])
    report("(the median)", list(map(statistics.median, zip(*rows, strict=True))), REFERENCE[MODEL])
except fp8.ModelUnavailable as why:
    print(f"skipped: {why}")
