"""`split.check` and `split.locate` on training steps, measured both ways.

Right steps of three models run over many seeds, and none may raise an alarm. Then each op that a
step runs on XLA is made wrong in turn: its kernel returns every second value 1.5 times too large.
The step has to be `wrong`, and `locate` has to name that op.

    split_training.py [SEEDS [MUTANTS]]     seeds of each right step, and a sample of the mutants
"""

import collections
import functools
import itertools
import random
import sys
import warnings

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from explore.running.calls import run_one
from explore.topics import split
from explore.topics.split import cases, checks
from explore.topics.split.program import as_call, capture
from explore.topics.split.settings import Settings

SEEDS = int(sys.argv[1]) if sys.argv[1:] else 17
MUTANTS = int(sys.argv[2]) if sys.argv[2:] else None
TARGET = 0.95
CPU = Settings("CPU")
ONE_CASE = {"device": "cpu", "functionalization": True}


def mlp():
    layers = [nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 32), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(32, 5)), torch.randn(8, 16)


def convnet():  # without batch norm, whose running variance torch-xla 2.9 really has wrong
    first = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(8, 8, 3), nn.SiLU(), nn.Flatten(), nn.Dropout(0.1)]
    return nn.Sequential(*first, *second, nn.Linear(32, 5)), torch.randn(8, 3, 8, 8)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 16), layer, nn.Flatten(), nn.Linear(96, 5))
    return model, torch.randint(20, (8, 6))


def training_step(build, precision, kind, seed):
    """The step and its inputs."""
    torch.manual_seed(seed)
    model, x = build()
    if precision == "bf16":
        model, x = model.bfloat16(), x.bfloat16() if x.is_floating_point() else x
    optimizer = kind(model.parameters(), lr=1e-2)

    def step(x, y):
        with torch.autocast("xla", torch.bfloat16, enabled=precision == "autocast"):
            loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step, x, torch.randint(5, (8,))


def arithmetic_of(program):
    """The ops with an XLA kernel that compute floating-point values in this program."""
    seen = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            returned = op(*args, **(kwargs or {}))
            first = returned[0] if isinstance(returned, tuple) else returned
            is_lowered = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "XLA")
            moves = any(word in op.name() for word in ("copy", "empty", "fill", "zero", "clone"))
            draws = torch.Tag.nondeterministic_seeded in op.tags
            is_inexact = torch.is_tensor(first) and first.is_xla and first.is_floating_point()
            if op.namespace == "aten" and is_lowered and is_inexact and not (moves or draws):
                seen[op] = None
            return returned

    fn, args, _ = program.bind(program.tensors("xla")[1])
    with Recorder():
        fn(*args)
    return list(map(str, seen))


def plant(name):
    _, packet, overload = name.split(".")
    op = getattr(getattr(torch.ops.aten, packet), overload)
    torch.ones(1).to("xla")  # torch-xla registers its kernels at their first use
    original, inside = torch.library.get_kernel(op, "XLA"), []

    def kernel(keys, *args, **kwargs):
        args = [  # a number that stands for a tensor has reached Python as a number
            torch.tensor(value, dtype=args[0].dtype)
            if isinstance(value, int | float) and str(declared.type) == "Tensor"
            else value
            for declared, value in zip(op._schema.arguments, args, strict=False)
        ]
        returned = original.call_boxed(keys, *args, **kwargs)
        first, *rest = returned if isinstance(returned, tuple) else [returned]
        if inside or first is None or not first.is_floating_point():
            return returned
        scale = (1.5 - torch.arange(first.numel()) % 2 / 2).view(first.shape).to(first.dtype)
        inside.append(True)  # the op that is planted may be this multiplication
        wrong = first * scale.to("xla")
        inside.clear()
        return (wrong, *rest) if rest else wrong

    plant.library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        plant.library.impl(op, kernel, "XLA", with_keyset=True)


def right_steps(setups):
    total = collections.Counter()
    for setup in setups:
        steps = [training_step(*setup, seed) for seed in range(SEEDS)]
        named = cases.cases_of("step", "lazy", True, "CPU")
        calls = [(as_call(step, inputs, None), named) for step, *inputs in steps]
        results = checks.check_calls(calls, CPU, None, shared=True)  # so that each compiles once
        print(label(*setup), dict(results.counts()), flush=True)
        for seed, result in enumerate(results):
            if result.verdict != "pass":
                print(f"  seed {seed}: {result.verdict}: {result.detail}")
        total.update(results.counts())
    alarms = total.total() - total["pass"] - total["measured"]
    print(f"{total.total()} right steps: {dict(total)}; {'MISSED' if alarms else 'met'}")


def wrong_steps(setups):
    mutants = []
    for setup in setups:
        step, *inputs = training_step(*setup, seed=0)
        listing = functools.partial(arithmetic_of, capture(step, inputs, {}))
        ops = run_one(None, listing, cases.isolation(CPU, None)).returned()
        mutants += [(setup, op) for op in ops]
    sample = random.Random(0).sample(mutants, MUTANTS or len(mutants))
    total = collections.Counter()
    for seed, (setup, op) in enumerate(sample):
        step, options = training_step(*setup, seed), {"prepare": functools.partial(plant, op)}
        (result,) = split.check(*step, modes="lazy", **options, **ONE_CASE)
        fault = result.verdict == "wrong" and split.locate(*step, **options, **ONE_CASE)
        if not fault:
            outcome = "not located" if result.verdict == "wrong" else result.verdict
        else:  # the overloads of an op share a kernel
            is_planted = fault.op.removeprefix("aten::").split(".")[0] == op.split(".")[1]
            outcome = "located" if is_planted else "blamed on another"
        print(label(*setup), op, outcome, fault.op if fault else result.detail, flush=True)
        total[outcome] += 1
    is_met = total["located"] >= TARGET * len(sample) and not total["blamed on another"]
    print(
        f"{len(sample)} of {len(mutants)} mutants: {dict(total)}; {'met' if is_met else 'MISSED'}"
    )


def label(build, precision, kind):
    return f"{build.__name__}, {precision}, {kind.__name__}:"


SETUPS = list(
    itertools.product(
        (mlp, convnet, transformer),
        ("fp32", "bf16", "autocast"),
        (torch.optim.SGD, torch.optim.AdamW),
    )
)
if SEEDS:
    right_steps(SETUPS)
if MUTANTS != 0:
    wrong_steps(SETUPS)
