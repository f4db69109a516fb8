"""`split.check` and `split.locate` on training steps, measured both ways.

Right steps of three models run over many seeds, and none may raise an alarm. Then each op that the
steps run on XLA is made wrong in turn, in one of those steps: its kernel returns every second
value 1.5 times too large. The step has to be `wrong`, and the search has to name that op.

The cases of one step share a process, and so its compiled graphs. That is why the mutants go to
the two functions that `split.locate` runs in processes of their own. No reproducer is tried.

    split_training.py [SEEDS [MUTANTS]]     seeds of each right step; mutants, by default one an op
"""

import collections
import contextlib
import functools
import itertools
import random
import sys
import warnings

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from explore.running.calls import run_calls
from explore.topics.split import checks
from explore.topics.split.cases import Settings
from explore.topics.split.fault import Search
from explore.topics.split.program import as_call, capture

SEEDS = int(sys.argv[1]) if sys.argv[1:] else 17
MUTANTS = int(sys.argv[2]) if sys.argv[2:] else None
TARGET = 0.95
CPU = Settings("CPU")
(CASE,) = CPU.cases("step", "lazy", True)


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

    fn, args, _ = program.bind([slot.leaf("xla") for slot in program.slots])
    with Recorder():
        fn(*args)
    return list(map(str, seen))


@contextlib.contextmanager
def planted(name):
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

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl(op, kernel, "XLA", with_keyset=True)
        yield


def hunt(program, op):
    """How the search for a planted op ends, and what it says."""
    from explore.topics.split.worker import trials
    from explore.topics.split.worker.stepping import fault_search

    torch.set_num_threads(1)
    with planted(op):
        whole = trials.judge_case(program, CASE, CPU, None, shared=True)
        if whole.verdict != "wrong":
            return whole.verdict, whole.detail
        suspects, remark = fault_search.search(program, whole, CPU, Search())
    if not suspects:
        return "not located", remark
    fault, _ = suspects[0]
    # The overloads of an op share a kernel.
    is_planted = fault.op.removeprefix("aten::").split(".")[0] == op.split(".")[1]
    return ("located", "") if is_planted else ("blamed on another", repr(fault))


def right_steps(setups):
    total = collections.Counter()
    for setup in setups:
        steps = [training_step(*setup, seed) for seed in range(SEEDS)]
        calls = [(as_call(step, inputs, None), [CASE]) for step, *inputs in steps]
        results = checks.check_calls(calls, CPU, shared=True)  # so that each compiles once
        print(label(*setup), dict(results.counts()), flush=True)
        for seed, result in enumerate(results):
            if result.verdict != "pass":
                print(f"  seed {seed}: {result.verdict}: {result.detail}")
        total.update(results.counts())
    alarms = total.total() - total["pass"] - total["measured"]
    print(f"{total.total()} right steps: {dict(total)}; {'MISSED' if alarms else 'met'}")


def wrong_steps(setups):
    def program(setup, seed):
        step, *inputs = training_step(*setup, seed)
        return capture(step, inputs, {})

    calls = [functools.partial(arithmetic_of, program(setup, 0)) for setup in setups]
    listings = run_calls(None, calls, CPU.isolation(), batches=[range(len(calls))])
    hosts = collections.defaultdict(list)  # by op, the steps that run it
    for setup, listing in zip(setups, listings, strict=True):
        for op in listing.returned():
            hosts[op].append(setup)
    rng = random.Random(0)
    ops = rng.sample(list(hosts), len(hosts))
    turns = itertools.zip_longest(*(rng.sample(hosts[op], len(hosts[op])) for op in ops))
    mutants = [(setup, op) for turn in turns for setup, op in zip(turn, ops, strict=True) if setup]
    sample = mutants[: MUTANTS or len(ops)]
    calls = [functools.partial(hunt, program(s, seed), op) for seed, (s, op) in enumerate(sample)]
    batches = [[i for i, (own, _) in enumerate(sample) if own[:2] == s[:2]] for s in setups[::2]]
    total = collections.Counter()

    def count(index, end):
        (setup, op), (outcome, detail) = sample[index], end.value or (end.ending, end.detail)
        print(label(*setup), op, outcome, detail, flush=True)
        total[outcome] += 1

    run_calls(None, calls, CPU.isolation(), batches=batches, until=count)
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
