"""What one isolated lazy case of `split.check` costs, beside a fresh `import torch_xla`."""

import os
import subprocess
import sys

import torch

import explore
from explore.topics import split

TARGET = 0.1
# Through the package's own loader, since conda's Python cannot import torch_xla without it.
IMPORT = [sys.executable, "-c", "import os, explore.topics.split.worker.xla; os._exit(0)"]
qkv = torch.randn(2, 128, 96)


def fresh_import() -> None:
    subprocess.run(IMPORT, env=os.environ | {"PJRT_DEVICE": "CPU"}, check=True)


def lazy_case() -> None:
    (result,) = split.check(
        lambda x: torch.cat(x.split([32, 32, 32], dim=-1)),
        qkv,
        device="cpu",
        modes="lazy",
        functionalization=False,
    )
    if result.verdict not in ("pass", "wrong"):
        sys.exit(f"The case did not run: {result.detail}")


results = explore.race({"import torch_xla": fresh_import, "a lazy case": lazy_case}, rounds=8)
for result in results:
    print(f"{result.case['contestant']:<18}{result.metrics['time']}")
ratio = results[1].metrics["ratio"]
print(
    f"ratio {ratio}; the target is at most {TARGET}: {'met' if ratio.value <= TARGET else 'MISSED'}"
)
