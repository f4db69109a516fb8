"""FP8 casts, a quantizer and a model on a GPU. The hardware bundle runs this by `on_device`."""

import torch

from explore import compare, host, packages, sweep
from explore.results import Case
from explore.topics import fp8
from explore.topics.fp8.formats import FORMATS


def checks():
    yield from casts_on("cuda", host.obstacle("cuda"))
    if host.obstacle("cuda"):
        return
    yield from fp8.diagnose(quantize_rows, device="cuda")
    if not packages.missing(["transformers"]):
        yield from tiny_model_on("cuda")


def casts_on(device, obstacle):
    check, backend = "fp8/device_cast", f"torch:{device}"
    if obstacle:
        return [Case(check, {"fmt": fmt}, backend).skipped(obstacle) for fmt in FORMATS]
    dtypes = {fmt: form.dtype for fmt, form in FORMATS.items()}
    cases = [{"fmt": fmt} for fmt in dtypes]
    return sweep(
        lambda fmt: device_cast(fmt, dtypes[fmt], device), cases, check=check, backend=backend
    )


def device_cast(fmt, dtype, device):
    """The device's cast against explore's: every code and midpoint, and their neighbours."""
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    x = torch.cat([codes, (codes[1:] + codes[:-1]) / 2])
    x = torch.cat([x, x.nextafter(2 * x), x.nextafter(x / 2)]).to(device)
    largest = torch.finfo(dtype).max
    theirs = x.clamp(-largest, largest).to(dtype).float()
    ours = [fp8.fake_quantize(x, fmt), fp8.dequantize(fp8.quantize(x, fmt))]
    return compare([theirs, theirs], ours, rtol=0, atol=0)


def tiny_model_on(device):
    """`rank_model` on random weights, which shows that it runs there and nothing about FP8."""
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    return fp8.rank_model(model, torch.randint(256, (384,)), name="a tiny random Llama")


def quantize_rows(x):
    """A right quantizer, made of torch's own operators."""
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (x.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales
