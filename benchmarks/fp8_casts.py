"""What `fake_quantize` of 16M floats into `out` costs, beside a copy and beside torch's casts."""

import sys

import torch

import explore
from explore.topics import fp8
from explore.topics.fp8.formats import FORMATS

TARGET = 1.3
SCALE = 100.0  # not a power of two, and large enough that some values saturate
x = torch.randn(1 << 24)
out = torch.empty_like(x)


def through_torch(fmt: str) -> torch.Tensor:
    form = FORMATS[fmt]
    return torch.div((x * SCALE).clamp_(-form.max, form.max).to(form.dtype).float(), SCALE, out=out)


for fmt in FORMATS:
    if not torch.equal(fp8.fake_quantize(x, fmt, SCALE), through_torch(fmt)):
        sys.exit(f"fake_quantize and torch disagree in {fmt}")

results = explore.race(
    {
        "copy": lambda: out.copy_(x),
        "e4m3": lambda: fp8.fake_quantize(x, "e4m3", SCALE, out=out),
        "e5m2": lambda: fp8.fake_quantize(x, "e5m2", SCALE, out=out),
        "e4m3, by torch": lambda: through_torch("e4m3"),
    }
)
for result in results:
    name, ratio = result.case["contestant"], result.metrics["ratio"]
    verdict = f"; the target is at most {TARGET}: {'met' if ratio.value <= TARGET else 'MISSED'}"
    print(f"{name:<16}{result.metrics['time']}, ratio {ratio}{verdict * (name in FORMATS)}")
