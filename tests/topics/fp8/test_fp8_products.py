import pytest
import torch

from explore import host
from explore.topics import fp8
from explore.topics.fp8 import flash

TENSORS = fp8.generate(mask="RANDOM", seq=100, head_dim=24, causal=True)  # no side is aligned
HAS_FP8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


@pytest.mark.parametrize("recipe", ["default", "all_e5m2"])
def test_all_six_match_on_the_cpu_and_the_gpus_are_labelled_skips(recipe):
    results = fp8.check_products(TENSORS, recipe=recipe, device="cpu")
    assert [(r.verdict, r.evidence) for r in results.where(on="cpu")] == [("pass", "cpu")] * 6
    assert [(r.verdict, r.evidence) for r in results.where(on="cuda")] == [("skipped", "none")] * 6
    assert "needs a GPU with FP8" in results[-1].detail


def test_a_product_that_adds_in_fp16_is_caught(monkeypatch):
    monkeypatch.setattr(flash.Hooks, "product", lambda _, names, a, b: (a @ b).half().to(a.dtype))
    assert fp8.check_products(TENSORS, device="cpu").where(on="cpu").counts() == {"wrong": 6}


def test_a_gpu_without_fp8_is_named(monkeypatch):
    monkeypatch.setattr(host, "pick_device", lambda *_, **__: "cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A100")
    assert "A100 has no FP8" in fp8.check_products(TENSORS)[-1].detail


def test_the_operands_meet_the_rules_of_cublas(monkeypatch):
    calls, real = [], torch._scaled_mm

    def spy(a, b, *scales, **options):
        calls.append((a, b))
        return real(a, b, *scales, **options)

    monkeypatch.setattr(torch, "_scaled_mm", spy)
    fp8.check_products(TENSORS, device="cpu")
    assert len(calls) == 6
    for a, b in calls:
        assert a.is_contiguous() and b.T.is_contiguous()
        assert all(side % 16 == 0 for side in (*a.shape, *b.shape))


@pytest.mark.skipif(not HAS_FP8, reason="needs a GPU with FP8: Ada, Hopper or later")
def test_all_six_match_on_the_gpu():
    results = fp8.check_products(TENSORS, device="cuda").where(on="cuda")
    assert [(r.verdict, r.evidence) for r in results] == [("pass", "accelerator")] * 6
