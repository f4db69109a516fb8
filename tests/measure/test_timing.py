"""No test here reads a real clock: contestants advance a pretend one."""

import itertools
import random
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from explore import race
from explore.measure import runtimes, timing
from explore.measure.isolation import run_isolated


class Clock:
    now = 0.0

    def taking(self, seconds, noise=0.0, seed=0):
        draws = random.Random(seed)

        def contestant():
            self.now += seconds * draws.lognormvariate(0, noise)

        return contestant


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    return clock


def test_median_spread_and_ratio(clock):
    contestants = {
        "base": clock.taking(0.01),
        "slow": clock.taking(0.03),
        "quick": clock.taking(1e-5),
    }
    base, slow, quick = race(contestants, check="demo/race", case={"n": 4})
    assert (slow.check, slow.case) == ("demo/race", {"n": 4, "contestant": "slow"})
    assert (slow.verdict, slow.evidence) == ("measured", "cpu")
    assert slow.metrics["time"].value == pytest.approx(0.03)
    assert slow.metrics["spread"].value == pytest.approx(0, abs=1e-12)
    assert slow.metrics["ratio"].interval == pytest.approx((3, 3))
    assert base.metrics["ratio"].value == 1
    assert (slow.detail, quick.detail) == ("3.00x slower than base", "1000.00x faster than base")


def test_noise_is_inconclusive_and_a_real_slowdown_is_not(clock):
    def verdicts(slowdown):
        return [
            race({"a": clock.taking(1, 0.1, seed), "b": clock.taking(slowdown, 0.1, -seed)})[
                1
            ].detail
            for seed in range(1, 101)
        ]

    assert all(detail.startswith("inconclusive") for detail in verdicts(1.0))
    assert all("slower" in detail for detail in verdicts(1.3))


def test_warm_up_and_setup_are_not_timed(clock):
    costs = itertools.chain([100.0], itertools.repeat(1e-5))
    calls = []

    def compiles_first():
        calls.append("call")
        clock.now += next(costs)

    def setup():
        calls.append("setup")
        clock.now += 5

    (result,) = race({"a": compiles_first}, setup=setup, rounds=8)
    assert result.metrics["time"].interval == pytest.approx((1e-5, 1e-5))
    assert calls == ["setup", "call"] * 11


def test_a_machine_that_slows_down_favours_nobody(clock):
    def drifting():
        clock.now += 1 + clock.now / 50

    assert race({"a": drifting, "b": drifting})[1].metrics["ratio"].value == pytest.approx(1, 0.03)


@given(st.integers(timing.MIN_ROUNDS, 400))
def test_the_interval_is_the_narrowest_that_the_sign_test_allows(n):
    low, high = timing.median_interval(range(n))
    assert high == n - 1 - low
    assert 2 * stats.binom.cdf(low, n, 0.5) <= 0.01 < 2 * stats.binom.cdf(low + 1, n, 0.5)


def test_a_contestant_that_raises_does_not_stop_the_others(clock):
    broken, fine = race({"broken": lambda: 1 / 0, "fine": clock.taking(1)})
    assert (broken.verdict, fine.verdict) == ("error", "measured")
    assert "ratio" not in fine.metrics


def test_bad_input():
    with pytest.raises(TypeError, match="Pass the function, not its result"):
        race({"a": torch.ones(1)})
    with pytest.raises(ValueError, match="rounds must be 8 or more"):
        race({"a": int}, rounds=3)


def test_on_a_mock_gpu_the_kernel_is_timed_and_the_cache_flush_is_not(clock, monkeypatch):
    queue, launched_after = [], []

    def synchronize():
        clock.now += sum(queue)
        queue.clear()

    def flush():
        queue.append(7.0)
        launched_after.append("flush")

    def launch():
        queue.append(0.002)
        launched_after.append("launch")

    cuda = types.SimpleNamespace(
        synchronize=synchronize,
        current_device=int,
        get_device_properties=lambda _: types.SimpleNamespace(L2_cache_size=50),
    )
    monkeypatch.setattr(runtimes, "_cuda", lambda: cuda)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: types.SimpleNamespace(zero_=flush))
    (result,) = race({"kernel": launch}, rounds=8)
    assert result.metrics["time"].value == pytest.approx(0.002)
    assert launched_after[3:] == ["flush", "launch"] * 8
    assert result.evidence == "none"  # it returned no tensor, so it may have run anywhere


@pytest.mark.needs("torch_xla")
def test_lazy_xla_really_executes_each_call():
    def in_case():
        from explore.topics.split.worker import xla

        x = torch.ones(8, 8).to("xla")
        (result,) = race({"matmul": lambda: x @ x}, rounds=8)
        return xla.metrics.metric_data("ExecuteTime")[0], result.evidence

    preload, variables = ["explore.topics.split.worker.case"], {"PJRT_DEVICE": "CPU"}
    ((_, reply, seen),) = run_isolated([in_case], preload=preload, variables=variables)
    assert seen == (3 + 8, "cpu"), reply
