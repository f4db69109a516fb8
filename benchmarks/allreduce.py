"""Generating, simulating and race-checking the 328 CUDA kernels, beside a plain loop that only
parses and compiles them with TVM. Nothing is kept from one round to the next."""

import sys

import explore
from explore.topics import allreduce
from explore.topics.allreduce import compiler

TARGET = 0.6
ROUNDS = 8
OPS = ("sum", "max")
tvm = compiler.load_tvm()


def script_with_sizes(op: str, shape: tuple[int, int, int]) -> str:
    text = allreduce.script(op).replace(", d1: T.int32, d2: T.int32, d3: T.int32", "")
    for name, size in zip(("d1", "d2", "d3"), shape, strict=True):
        text = text.replace(name, str(size))
    return text


def plain_loop(shapes) -> list[str]:
    sources = []
    for op in OPS:
        for shape in shapes:
            function = tvm.script.from_source(script_with_sizes(op, shape), {"T": tvm.script.tirx})
            module = tvm.IRModule({"main": function}, attrs={"s_tir": True})
            built = tvm.compile(module, tvm.target.Target({"kind": "cuda", "arch": "sm_90"}))
            sources.append(built.mod.imports[0].inspect_source())
    return sources


def sweep(shapes, executors=("simulator",)) -> None:
    compiler._parsed.cache_clear()
    results = allreduce.sweep(shapes, targets="cuda", executors=executors)
    if len(results.where(check="allreduce/values", verdict="pass")) != len(shapes) * len(OPS):
        sys.exit(f"The sweep did not run: {results}")


# A whole sweep is too long to repeat, so each timed call takes the next eighth of the shapes.
# Between them, the timed rounds cover every kernel exactly once.
def in_slices(contestant):
    calls = iter(range(10**6))
    return lambda: contestant(allreduce.SHAPES[next(calls) % ROUNDS :: ROUNDS])


few = allreduce.SHAPES[::16]
if plain_loop(few) != [allreduce.generate(s, op, "cuda").source for op in OPS for s in few]:
    sys.exit("The two loops do not compile the same kernels.")
contestants = {
    "parse and compile": plain_loop,
    "allreduce.sweep": sweep,
    "with NVRTC as well": lambda shapes: sweep(shapes, ("simulator", "nvrtc")),
}
results = explore.race({name: in_slices(fn) for name, fn in contestants.items()}, rounds=ROUNDS)
for result in results:
    print(f"{result.case['contestant']:<20}{result.metrics['time']} for an eighth of the kernels")
print(f"ratio with NVRTC, which has no target: {results[2].metrics['ratio']}")
ratio = results[1].metrics["ratio"]
print(
    f"ratio {ratio}; the target is at most {TARGET}: {'met' if ratio.value <= TARGET else 'MISSED'}"
)
