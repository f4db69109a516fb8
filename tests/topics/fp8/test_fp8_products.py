import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import fp8_on_device
import pytest
import torch

from explore import host
from explore.topics import fp8
from explore.topics.fp8 import checks, hardware
from explore.topics.fp8.kernel import flash

TENSORS = fp8.generate(mask="RANDOM", seq=100, head_dim=24, causal=True)  # no side is aligned
HAS_FP8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


def python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


@pytest.mark.parametrize("recipe", ["default", "all_e5m2"])
def test_all_six_match_on_the_cpu_and_the_gpus_are_labelled_skips(recipe):
    results = fp8.check_products(TENSORS, recipe=recipe, device="cpu")
    assert [(r.verdict, r.evidence) for r in results.where(on="cpu")] == [("pass", "cpu")] * 6
    assert [(r.verdict, r.evidence) for r in results.where(on="cuda")] == [("skipped", "none")] * 6
    assert "needs a GPU with FP8" in results[-1].detail


def test_a_product_that_adds_in_fp16_is_caught(monkeypatch, tmp_path):
    monkeypatch.setattr(flash.Hooks, "product", lambda _, name, a, b: (a @ b).half().to(a.dtype))
    results = fp8.check_products(TENSORS, device="cpu").where(on="cpu")
    assert results.counts() == {"wrong": 6}
    for result in results:
        assert "torch agrees with fp64" in result.artifacts["reproducer"]
        with pytest.raises(AssertionError, match="not close"):
            runpy.run_path(result.save_reproducer(tmp_path / "bug.py"))


def test_a_gpu_without_fp8_is_named(monkeypatch):
    monkeypatch.setattr(host, "devices", lambda: {"cuda": "A100", "cpu": "any"})
    monkeypatch.setattr(host, "_trial", lambda library, kind: None)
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


def raises(out):
    raise RuntimeError("no kernel")


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (lambda out: out.bfloat16().float(), "wrong"),
        (lambda out: out * (1.01 if out.count_nonzero() > 1 else 1), "wrong"),
        (raises, "error"),
    ],
    ids=["rounds", "only when dense", "raises"],
)
def test_a_fault_in_torch_has_a_reproducer_of_torch_alone(monkeypatch, tmp_path, fault, verdict):
    real = torch._scaled_mm
    with monkeypatch.context() as patch:
        patch.setattr(torch, "_scaled_mm", lambda *a, **k: fault(real(*a, **k)))
        results = fp8.check_products(TENSORS, device="cpu").where(on="cpu")
        assert results.counts() == {verdict: 6}
        scripts = [r.save_reproducer(tmp_path / f"{i}.py") for i, r in enumerate(results)]
        for script in scripts:
            with pytest.raises((AssertionError, RuntimeError), match=r"not close|no kernel"):
                runpy.run_path(script)
    for script in scripts:
        text = script.read_text()
        assert "import explore" not in text and f"torch {torch.__version__}" in text
        assert len(text) < 3000
        runpy.run_path(script)  # passes once torch is mended


def test_nan_is_refused_since_it_would_match_anything():
    with pytest.raises(ValueError, match=r"grad_out has .* NaN"):
        fp8.check_products(replace(TENSORS, grad_out=TENSORS.grad_out * torch.nan))


def test_the_hardware_checks_need_only_what_a_bare_gpu_host_has():
    blocked = "IPython matplotlib pydantic click safetensors pycparser tvm transformers"
    done = python(
        f"import sys; sys.modules.update(dict.fromkeys({blocked.split()}))\n"
        "from explore import host; host.devices = lambda: {'cpu': 'any'}\n"
        f"sys.path.append({str(Path(fp8_on_device.__file__).parent)!r})\n"
        "import fp8_on_device; from explore.topics.fp8 import hardware\n"
        "for r in [*hardware.checks(), *fp8_on_device.casts_on('cpu', None)]:\n"
        "    print(r.verdict, r.evidence, 'GPU' in r.detail)"
    )
    expected = ["skipped none True"] * 12 + ["pass cpu False"] * 4
    assert done.stdout.splitlines() == expected, done.stderr


def test_the_hardware_checks_ask_the_gpu_for_all_that_cublas_has(monkeypatch):
    """With a mock that computes on the CPU, which the evidence gives away."""
    asked, run = [], checks._multiply

    def mock(a, b, descales, device):
        asked.append(device)
        return run(a, b, descales, "cpu")

    monkeypatch.setattr(host, "obstacle", lambda kind: None)
    monkeypatch.setattr(host, "pick_device", lambda name, among: name)
    monkeypatch.setattr(checks, "gpu_obstacle", lambda: None)
    monkeypatch.setattr(checks, "_multiply", mock)
    results = list(hardware.checks())
    assert [(r.verdict, r.evidence) for r in results] == [("pass", "cpu")] * 12
    assert asked.count("cuda") == 12


def test_a_device_whose_cast_differs_is_caught(monkeypatch):
    monkeypatch.setattr(fp8, "fake_quantize", lambda x, fmt: x.half().float())
    results = list(fp8_on_device.casts_on("cpu", None))
    assert [r.verdict for r in results] == ["wrong"] * 4
    with pytest.raises(AssertionError, match="expected"):
        exec(results[0].artifacts["reproducer"], {})
