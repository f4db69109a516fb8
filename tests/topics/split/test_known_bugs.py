"""What torch-xla 2.9.0 is known to do. A failure after an upgrade may be an upstream fix."""

import pytest
import torch

from explore.topics import split

pytestmark = pytest.mark.needs("torch_xla")

LETTERS = {"pass": "R", "wrong": "W", "error": "E"}
THREE_MODES = ("lazy", "eager", "compile")
QKV = torch.randn(2, 128, 96, generator=torch.Generator().manual_seed(0))
# Lazy, eager and compile with functionalization off. Right, wrong or an exception.
OFF = {
    "sizes_3_1": "WWW",
    "sizes_2_4": "WWW",
    "expand_then_write_base": "WWR",
    "write_view_after_sync": "WWW",
    "block_diag": "EEE",
    **dict.fromkeys(["sizes_on_axis_1", "grouped_query", "write_through_split"], "WWW"),
    "quadratic_loss_gradient": "WWW",
    **dict.fromkeys(["split_by_int", "chunk", "tensor_split", "unbind", "narrow"], "RRR"),
    **dict.fromkeys(["sizes_on_axis_0", "one_token", "linear_loss_gradient"], "RRR"),
}


def letters(results):
    return "".join(LETTERS.get(result.verdict, "?") for result in results)


def by_split(x):
    return torch.cat(x.split([32, 32, 32], dim=-1))


def by_slices(x):
    return torch.cat([x[..., :32], x[..., 32:64], x[..., 64:]])


@pytest.mark.slow
def test_the_original_case():
    options = {"device": "cpu", "rtol": 1e-5, "atol": 1e-5, "fullgraph": True}
    assert letters(split.check(by_slices, QKV, **options)) == "RRRRR" + "RRRRR"
    results = split.check(by_split, QKV, name="qkv", **options)
    assert letters(results) == "RRRRR" + "WWWWW"
    assert {(r.check, r.evidence) for r in results} == {("split/qkv", "cpu")}
    for result in results.where(functionalization=False):
        assert result.metrics["mismatches"].value == 24_480
        assert result.cause == "functionalization is off"
        assert "8224" in "".join(result.artifacts.values())
        assert "explore" not in result.artifacts["reproducer"]


@pytest.fixture(scope="module")
def survey():
    return split.survey(device="cpu")


@pytest.mark.parametrize("name", OFF)
def test_the_survey(name, survey):
    results = survey.where(check=f"split/{name}", mode=list(THREE_MODES))
    assert letters(results) == "RRR" + OFF[name]
    for result in results:
        assert ("import torch, torch_xla" in result.artifacts.get("reproducer", "")) == (
            result.verdict != "pass"
        )


def test_functionalization_does_not_save_a_slice_written_after_a_graph_break(survey):
    results = survey.where(check="split/write_slice_after_break", mode=list(THREE_MODES))
    assert letters(results) == "RRW" + "RRW"
    assert {result.cause for result in results} == {None}


def test_export_turns_safe_forms_into_the_unsafe_one(survey):
    assert (
        letters(survey.where(check=["split/chunk", "split/split_by_int"], mode="export")) == "RWRW"
    )


def test_a_probe_ends_in_a_shared_process_as_it_does_alone(survey):
    probe = split.PROBES["expand_then_write_base"]
    x = torch.randn(probe.shape, generator=torch.Generator().manual_seed(0))
    alone = split.check(probe.fn, x, device="cpu", functionalization=False)
    shared = survey.where(check="split/expand_then_write_base", functionalization=False)
    assert [(r.verdict, r.detail) for r in shared] == [(r.verdict, r.detail) for r in alone]


def test_batch_norm_keeps_the_biased_variance():
    norm, x = torch.nn.BatchNorm1d(1, momentum=1.0), torch.tensor([[0.0], [2.0]])
    (result,) = split.check(norm, x, device="cpu", modes="lazy", functionalization=True)
    assert "running_var after the call[0] is 1, expected 2" in result.detail


def test_the_wrong_values_are_one_unbroken_run_of_memory():
    seen = split.observe(by_split, QKV, functionalization=False, device="cpu")
    runs = [QKV.flatten()[start : start + 8192].reshape(2, 128, 32) for start in (0, 32, 64)]
    assert torch.equal(seen.outputs[0], torch.cat(runs))
    right = split.observe(by_slices, QKV, functionalization=False, device="cpu")
    shown = repr(split.show_hlo({"slices": right.hlo, "split": seen.hlo}))
    assert "[0:2], [0:128], [32:64]" in shown
    assert "[32:8224]" in shown


def test_use_slices_mends_values_gradients_and_writes():
    def fn(x):
        y = x * 1
        y.split([32, 64], dim=-1)[1].mul_(2)
        return by_split(y).square()

    options = {"device": "cpu", "functionalization": False, "prepare": split.use_slices}
    assert letters(split.check(fn, QKV, **options)) == "RRRRR"
    trained = split.check(lambda x: by_split(x).square(), QKV.clone().requires_grad_(), **options)
    assert letters(trained) == "RRRRR"
