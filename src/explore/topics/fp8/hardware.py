"""The topic's part of the hardware command: FP8 products on the GPU."""

from collections.abc import Iterator

from explore import host
from explore.results import Result
from explore.topics import fp8


def checks() -> Iterator[Result]:
    device = "cpu" if host.obstacle("cuda") else "cuda"
    tensors = fp8.generate(batch=1, heads=1, seq=512, head_dim=64)
    for recipe in ("default", "all_e5m2"):
        yield from fp8.check_products(tensors, recipe=recipe, device=device).where(on="cuda")
