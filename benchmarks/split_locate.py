"""How the time of `split.locate` grows with the number of ops before the wrong one."""

import functools
import sys

import torch

import explore
from explore.topics import split

TARGET = 12.0  # for ten times the ops; time that grew with their square would give 100
OPS = (100, 1000)


def layers(x: torch.Tensor, weight: torch.Tensor, ops: int) -> tuple[torch.Tensor, ...]:
    for _ in range(ops // 4):
        x = (x @ weight.t()).tanh() + x
    return x.split([24, 8], dim=-1)


def cache_writes(x: torch.Tensor, weight: torch.Tensor, ops: int) -> tuple[torch.Tensor, ...]:
    for step in range(ops // 4):
        x[step % 8].add_(weight[0].sin())
    return x.split([24, 8], dim=-1)


def locate(program, ops: int) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(8, 32), torch.randn(32, 32) / 64, ops
    fault = split.locate(program, *inputs, device="cpu", functionalization=False)
    if not fault or (fault.op, fault.position) != ("aten::split_with_sizes", ops + 1):
        sys.exit(f"Expected the split after {ops} ops, and found: {fault}")


for program in (layers, cache_writes):
    contestants = {f"{ops} ops": functools.partial(locate, program, ops) for ops in OPS}
    results = explore.race(contestants, rounds=8)
    for result in results:
        print(f"{program.__name__}, {result.case['contestant']:<10}{result.metrics['time']}")
    ratio = results[1].metrics["ratio"]
    outcome = "met" if ratio.value <= TARGET else "MISSED"
    print(f"ratio {ratio}; the target is at most {TARGET}: {outcome}")
