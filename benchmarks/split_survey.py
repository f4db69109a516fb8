"""What `split.survey_ops` costs for a sample, beside a bare loop over the same samples.

The bare loop runs each sample on the CPU and on XLA in one process, and compares the two. It has
one process for each setting of functionalization, and it shrinks and confirms nothing. Both sides
get one core, their imports are not counted, and neither is making the samples.
"""

import functools
import os
import sys
import time

import torch

from explore.running.calls import run_one
from explore.topics.split import cases
from explore.topics.split.operators import op_survey
from explore.topics.split.settings import Settings

TARGET = 1.5
EVERY = int(sys.argv[1]) if sys.argv[1:] else 3  # of the ops, in alphabetical order
CPU = Settings("CPU")
APART = cases.isolation(CPU, None)


def bare_loop(snippets, functionalization):
    os.environ["XLA_DISABLE_FUNCTIONALIZATION"] = str(int(not functionalization))
    for snippet in snippets:
        exec(str(snippet), variables := {"torch": torch})
        try:
            expected = variables["program"](*(t.clone() for t in snippet.inputs.values()))
            actual = variables["program"](*(t.to("xla") for t in snippet.inputs.values()))
            torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True)
        except Exception:
            continue


def bare(flags):
    for flag in flags:
        run_one("bare", functools.partial(bare_loop, snippets, flag), APART).returned()


def survey(flags):
    op_survey.survey_snippets(samples, cases.cases_of("ops", "lazy", flags, "CPU"), CPU, 120)


def seconds(work, flags):
    start = time.perf_counter()
    work(flags)
    return time.perf_counter() - start


os.environ["EXPLORE_CORES"] = "1"
listing = cases.in_worker("op_samples.snippets", None, ["float32"], 1)
samples = run_one("samples", listing, APART).returned()[::EVERY]
snippets = [snippet for of_op in samples for snippet in of_op.snippets]
for label, flags in (("on and off (the default)", (True, False)), ("on only", (True,))):
    before, ours, after = (seconds(work, flags) for work in (bare, survey, bare))
    runs, ratio = len(snippets) * len(flags), 2 * ours / (before + after)
    rates = f"{runs / ours:.0f} samples a second, against {2 * runs / (before + after):.0f}"
    outcome = "met" if ratio <= TARGET else "MISSED"
    print(f"functionalization {label}: {rates}; ratio {ratio:.2f}, at most {TARGET}: {outcome}")
