"""The checker itself: it catches faults planted on the XLA side, and raises no false alarm."""

import copy
import os
import random
import sys
import time
import types

import pytest
import torch

from explore import Result, host
from explore.errors import InputError
from explore.topics import split

pytestmark = pytest.mark.needs("torch_xla")


def data(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def one(fn, *inputs, mode="lazy", **options):
    options = {"device": "cpu", "functionalization": True, **options}
    (result,) = split.check(fn, *inputs, modes=mode, **options)
    return result


def on_xla(x):
    return x.device.type == "xla"


@pytest.mark.quick
def test_a_wrong_element_deep_in_the_outputs():
    def fn(x):
        y = x.clone()
        y[1, 2] += 1e-3 * on_xla(x)
        return {"fine": x + 1, "pair": (3, y)}

    result = one(fn, data(2, 3))
    assert (result.verdict, result.metrics["mismatches"].value) == ("wrong", 1)
    assert "output['pair'][1][1, 2]" in result.detail


@pytest.mark.parametrize("written_on_xla", [False, True])
def test_a_write_that_is_lost_or_that_should_not_happen(written_on_xla):
    def fn(x, cache):
        if on_xla(x) == written_on_xla:
            cache.add_(1)
        return x * 2

    result = one(fn, data(3), kwargs={"cache": data(4)})
    assert (result.verdict, "cache after the call" in result.detail) == ("wrong", True)


def test_a_gradient_whose_values_are_misplaced():
    def fn(x):
        routed = x.flip(0) if on_xla(x) else x
        return x.detach() + (routed - routed.detach())

    assert one(fn, data(16)).verdict == "pass"
    result = one(fn, data(16).requires_grad_())
    assert (result.verdict, "gradient of input[0]" in result.detail) == ("wrong", True)


def test_a_wrong_dtype():
    result = one(lambda x: x.bfloat16() if on_xla(x) else x + 0, data(8))
    assert (result.verdict, "bfloat16, expected float32" in result.detail) == ("wrong", True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_model_passes_everywhere_and_is_left_untouched(dtype):
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval().to(dtype)
    model.requires_grad_(dtype == torch.float32)  # in bf16 each op is judged too, which takes time
    before = copy.deepcopy(model.state_dict())
    results = split.check(model, data(2, 8, 32).to(dtype), device="cpu", functionalization=True)
    assert results.counts() == {"pass": 5}, results
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_rounding_is_excused_and_a_small_fault_is_not():
    weight = data(2048, 64)
    assert one(lambda x: x @ weight, data(8, 2048)).verdict == "pass"
    assert one(lambda x: x @ weight + 0.01 * on_xla(x), data(8, 2048)).verdict == "wrong"
    assert one(lambda x: x + 1e-6 * on_xla(x), data(8), rtol=0, atol=0).verdict == "wrong"


def test_a_reference_that_is_itself_far_off_proves_nothing():
    def fn(x):
        return x if on_xla(x) else (x + 256) - 256

    result = one(fn, data(64).bfloat16())
    assert (result.verdict, "Try a wider dtype" in result.detail) == ("measured", True)


def test_both_sides_get_the_same_draws_and_a_pass_says_so():
    result = one(lambda x: x + torch.rand_like(x) + random.random(), data(4))
    assert (result.verdict, "the CPU's draws of aten::rand_like" in result.detail) == ("pass", True)


def test_parameters_of_a_captured_module_are_named():
    layer = torch.nn.Linear(4, 12)
    result = one(
        lambda x: layer(x).split([8, 4], -1)[1].square(), data(3, 4), functionalization=False
    )
    assert "gradient of layer.weight" in result.detail


def test_fallbacks_and_compiles_are_noted():
    fallen = one(torch.unique, data(8))
    assert (fallen.metrics["cpu_fallbacks"].value, "_unique2" in fallen.detail) == (1, True)
    compiles = [
        one(lambda x: x.sin().cos(), data(4), mode=m).metrics["compiles"] for m in ("lazy", "eager")
    ]
    assert compiles[0].value == 1
    assert compiles[1].value >= 2  # one for each op


def test_a_trace_that_would_freeze_a_value_is_unsupported():
    assert one(lambda x: x * x.max().item(), data(4), mode="trace").verdict == "unsupported"


def test_a_replay_is_labelled_as_one():
    result = one(lambda x, y: y - 2 * x, data(4), data(3, 4), mode="trace")
    assert (result.verdict, result.backend) == ("pass", "torch-xla:CPU (StableHLO replay)")


def test_each_ending_is_a_verdict_and_the_caller_keeps_its_environment(monkeypatch):
    monkeypatch.setenv("XLA_DISABLE_FUNCTIONALIZATION", "1")
    before = dict(os.environ)
    assert one(lambda x: os.abort() if on_xla(x) else x, data(1)).verdict == "crash"
    assert one(lambda x: time.sleep(600), data(1), timeout=1).verdict == "timeout"
    assert "in CPU eager too" in one(lambda x: x @ x, data(2, 3)).detail
    assert one(lambda x: x.split([3, 1], -1), data(3, 4)).verdict == "pass"
    assert dict(os.environ) == before
    assert "torch_xla" not in sys.modules


def test_with_a_mock_of_neuron_trace_is_torch_neuronx():
    """The real one has never been run; this shows only that it is what gets called."""

    def pretend():
        from explore.topics.split.worker import xla

        def trace(fn, examples):
            return lambda *inputs: tuple(output + 1 for output in fn(*inputs))

        xla.device_type = lambda: "NEURON"
        sys.modules["torch_neuronx"] = types.SimpleNamespace(trace=trace)

    result = one(torch.sin, data(4), mode="trace", prepare=pretend)
    assert (result.verdict, result.metrics["max_abs"].value) == ("wrong", pytest.approx(1))
    assert result.evidence == "cpu"  # read from the runtime, which was not pretended


def test_without_torch_xla_each_case_is_a_skip_that_says_how(monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", lambda **query: [])
    monkeypatch.setattr(host, "pick_device", lambda name, among: "neuron")
    monkeypatch.setattr(host, "obstacle", lambda kind, library: None)
    results = split.check(torch.sin, data(1), modes=["lazy", "trace"], functionalization=False)
    assert [r.backend for r in results] == ["torch-xla:NEURON", "torch-neuronx:NEURON"]
    assert {(r.verdict, r.evidence) for r in results} == {("skipped", "none")}
    assert "pip install" in results[0].detail and "[xla]" in results[0].detail


def test_bad_arguments(monkeypatch):
    monkeypatch.setattr(host, "devices", lambda: {"cpu": "a CPU"})
    for options, said in [
        ({"device": "tpu"}, "no tpu device on this machine. Present: cpu"),
        ({"modes": ["compiled"]}, "Did you mean 'compile'"),
        ({"functionalization": "off"}, "True, False or both"),
    ]:
        with pytest.raises(InputError, match=said):
            split.check(torch.sin, data(1), **options)


def test_mistaken_arguments_are_named_and_never_a_finding():
    for fn, options, said in [
        (torch.nn.Linear, {}, "Pass an instance"),
        (torch.jit.script(torch.nn.ReLU()), {}, "TorchScript"),
        (torch.sin, {"kwargs": [1]}, "kwargs is a dict"),
        (torch.sin, {"prepare": "use_slices"}, "prepare is a function"),
    ]:
        with pytest.raises(TypeError, match=said):
            split.check(fn, data(1), **options)
    with pytest.raises(InputError, match="True or False here"):
        split.observe(torch.sin, data(1), functionalization=(True, False))


def test_a_compiled_module_is_checked_as_the_module():
    result = one(torch.compile(torch.nn.Linear(2, 2), backend="aot_eager"), data(2))
    assert (result.check, result.verdict) == ("split/Linear", "pass")


def test_the_words_follow_the_verdicts():
    def said(*verdicts):
        pairs = zip(("lazy", "eager", "compile"), verdicts, strict=False)
        return split.in_words(Result("a", {"mode": m}, "b", "cpu", v) for m, v in pairs)

    assert said("pass", "pass", "pass") == "is right in all 3 modes"
    assert said("pass", "wrong", "wrong") == "is wrong in eager and compile, and is right in lazy"
