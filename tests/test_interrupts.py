"""One interrupt, sent to each public call that runs many cases, keeps what had finished."""

import signal
import time

import pytest
import torch
from fp8_on_device import quantize_rows

import explore
from explore.results import FINDINGS
from explore.running import progress
from explore.running.outcomes import NOT_FINISHED
from explore.topics import allreduce, coloring, fp8, rotary, split

X = torch.arange(8.0)
Q = torch.randn(1, 1, 64, 32, generator=torch.Generator().manual_seed(0))
SHAPES = [(1, 1, n) for n in (2, 4, 8)]


def inner_sweep(n):
    return explore.sweep(lambda m: {"m": m}, explore.grid(m=range(3)))


def tiny_llama():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    return fp8.rank_model(
        transformers.LlamaForCausalLM(config), torch.arange(512) % 64, context=256
    )


def needing(package, call):
    return pytest.param(call, marks=pytest.mark.needs(package))


CALLS = {
    "sweep": lambda: inner_sweep(0),
    "nested sweep": lambda: explore.sweep(inner_sweep, explore.grid(n=range(3))),
    "isolated sweep": lambda: explore.sweep(
        lambda n: {"n": time.sleep(60 * n) or n}, explore.grid(n=range(3)), isolate=True
    ),
    "split.check": needing("torch_xla", lambda: split.check(torch.sin, X, device="cpu")),
    "split.survey": needing(
        "torch_xla", lambda: split.survey(device="cpu", functionalization=True)
    ),
    "split.survey_ops": needing("torch_xla", lambda: split.survey_ops(["exp", "sin", "tan"])),
    "split.fuzz": needing("torch_xla", lambda: split.fuzz(20, functionalization=True)),
    "allreduce.check": needing(
        "tvm", lambda: allreduce.check([allreduce.generate(s, "sum", "opencl") for s in SHAPES])
    ),
    "allreduce.sweep": needing("tvm", lambda: allreduce.sweep(SHAPES, targets="opencl")),
    "allreduce.sweep_workloads": needing("tvm", lambda: allreduce.sweep_workloads(threads=[128])),
    "rotary.check": lambda: rotary.check(rotary.apply_rotary),
    "rotary.check_triton": needing("triton", rotary.check_triton),
    "rotary.diagnose_model": needing(
        "transformers",
        lambda: explore.sweep(
            lambda model: rotary.diagnose_model(model), explore.grid(model=["llama", "qwen2"])
        ),
    ),
    "fp8.rank": lambda: fp8.rank(Q, Q, Q).ranked,
    "fp8.rank_model": needing("transformers", tiny_llama),
    "fp8.flash3_table": lambda: fp8.flash3_table(seq=256, heads=1),
    "fp8.diagnose": lambda: fp8.diagnose(quantize_rows, device="cpu"),
    "coloring.survey": needing("jaxlib", coloring.survey),
    "coloring.compile_originals": needing("jaxlib", coloring.compile_originals),
    "coloring.execute_originals": needing("jaxlib", coloring.execute_originals),
}


@pytest.fixture
def interrupted(monkeypatch):
    """Sends a real SIGINT once any progress bar has counted a step. Yields the list of those."""
    sent = []

    def draw(at_once):
        if not sent and any(bar.done for bar in progress._bars):
            sent.append(progress._bars[-1].label)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(progress, "_draw", draw)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)

    def call(work):
        try:
            returned = work()
        except KeyboardInterrupt:
            pytest.fail(f"The interrupt in {sent} was raised.")
        assert sent
        return returned

    yield call
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
def test_the_rest_is_counted_and_is_no_finding(interrupted, call):
    results = interrupted(call)
    assert any(r.verdict == "skipped" and NOT_FINISHED in r.detail for r in results)
    assert [r for r in results if r.verdict in FINDINGS] == []
    assert "Interrupted" in repr(results)


def test_the_inner_cases_of_a_nested_sweep_are_kept(interrupted):
    first, *rest = interrupted(CALLS["nested sweep"])
    assert (first.case, first.verdict) == ({"n": 0, "m": 0}, "measured")
    assert [r.case for r in rest] == [{"n": 0, "m": 1}, {"n": 0, "m": 2}, {"n": 1}, {"n": 2}]


@pytest.mark.needs("tvm")
def test_generate_all_returns_the_kernels_that_it_has(interrupted):
    assert 0 < len(interrupted(allreduce.generate_all)) < 984


def test_a_race_keeps_its_rounds():
    calls = []

    def contestant():
        calls.append(time.sleep(0.002))
        if len(calls) == 60:
            raise KeyboardInterrupt

    (result,) = explore.race({"slow": contestant}, rounds=1000)
    assert (result.verdict, len(calls)) == ("measured", 60)
