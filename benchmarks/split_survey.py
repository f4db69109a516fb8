"""What `split.survey_ops` costs for a sample, beside a bare loop over the same samples.

The bare loop runs each sample, forward and backward, on the CPU and on XLA, and compares the two.
It has one process for each setting of functionalization, and it shrinks and confirms nothing. Both
sides get one core, their imports are not counted, and neither is making the samples. The
two take turns over parts of the samples, so that a change in the machine's speed meets both.
"""

import functools
import os
import sys
import time

import torch
from torch.utils._pytree import tree_leaves

from explore.running.calls import run_one
from explore.topics.split import cases
from explore.topics.split.cases import Settings
from explore.topics.split.operators import op_survey

TARGET, PARTS = 1.5, 4
EVERY = int(sys.argv[1]) if sys.argv[1:] else 3  # of the ops, in alphabetical order
KILL_THE_BARE_LOOP = ("roll", "nn.functional.nll_loss", "sgn")
CPU = Settings("CPU")
APART = Settings("CPU", None).isolation()


def run(program, snippet, device):
    inputs = [
        t.clone().to(device).requires_grad_(name in snippet.tracked)
        for name, t in snippet.inputs.items()
    ]
    outputs = tree_leaves(program(*inputs))
    if tracked := [t for t in outputs if getattr(t, "requires_grad", False)]:
        torch.autograd.backward(tracked, [torch.rand(t.shape).to(t) for t in tracked])
    sys.modules["torch_xla"].sync()
    return [*outputs, *(t.grad for t in inputs)]


def bare_loop(snippets, functionalization):
    os.environ["XLA_DISABLE_FUNCTIONALIZATION"] = str(int(not functionalization))
    torch.zeros(1).to("xla")  # before the first backward pass
    for snippet in snippets:
        exec(str(snippet), variables := {"torch": torch})
        try:
            torch.default_generator.manual_seed(0)
            expected = run(variables["program"], snippet, "cpu")
            torch.default_generator.manual_seed(0)
            actual = run(variables["program"], snippet, "xla")
            torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True)
        except Exception:
            continue


def bare(samples, flags):
    snippets = [snippet for own in samples.values() for snippet in own]
    for flag in flags:
        run_one("bare", functools.partial(bare_loop, snippets, flag), APART).returned()


def survey(samples, flags):
    op_survey.survey_snippets(samples, CPU.cases("ops", "lazy", flags), CPU)


os.environ["EXPLORE_CORES"] = "1"
listing = cases.in_worker("op_samples.snippets", None, ["float32"], 1, True)
chosen = list(run_one("samples", listing, APART).returned().items())[::EVERY]
chosen = [(key, own) for key, own in chosen if key[1] not in KILL_THE_BARE_LOOP]
for label, flags in (("on and off (the default)", (True, False)), ("on only", (True,))):
    seconds = {bare: 0.0, survey: 0.0}
    for part in range(PARTS):
        for work in (bare, survey) if part % 2 else (survey, bare):
            start = time.perf_counter()
            work(dict(chosen[part::PARTS]), flags)
            seconds[work] += time.perf_counter() - start
    runs, ratio = sum(len(own) for _, own in chosen) * len(flags), seconds[survey] / seconds[bare]
    rates = f"{runs / seconds[survey]:.0f} samples a second, against {runs / seconds[bare]:.0f}"
    outcome = "met" if ratio <= TARGET else "MISSED"
    print(f"functionalization {label}: {rates}; ratio {ratio:.2f}, at most {TARGET}: {outcome}")
