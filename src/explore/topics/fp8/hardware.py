"""The topic's GPU paths: FP8 products, casts, a quantizer and a model that live on the GPU."""

import inspect
from collections.abc import Iterator
from dataclasses import replace

import torch

from explore import host, packages
from explore.measure import compare, sweep
from explore.measure.comparison import Comparison
from explore.measure.reproducers.scripts import attach
from explore.measure.reproducers.sources import Source
from explore.results import Result, Results
from explore.results.result import FINDINGS
from explore.topics import fp8
from explore.topics.fp8.checks import gpu_obstacle, products_on
from explore.topics.fp8.formats import FORMATS


def checks() -> Iterator[Result]:
    obstacle = gpu_obstacle()
    tensors = fp8.generate(batch=1, heads=1, seq=512, head_dim=64)
    for recipe in ("default", "all_e5m2"):
        yield from products_on(tensors, recipe, {"cuda": obstacle})
    yield from casts_on("cuda", host.obstacle("cuda"))
    if not host.obstacle("cuda"):
        yield from fp8.diagnose(quantize_rows, device="cuda")
        if not packages.missing(["transformers"]):
            yield from tiny_model_on("cuda")


def quantize_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A right quantizer, made of torch's own operators."""
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (x.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def tiny_model_on(device: str) -> Results:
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


def casts_on(device: str, obstacle: str | None) -> Iterator[Result]:
    for fmt, form in FORMATS.items():
        template = Result("fp8/device_cast", {"fmt": fmt}, f"torch:{device}", "none", "skipped")
        if obstacle:
            yield replace(template, detail=obstacle)
            continue
        case = {"fmt": fmt, "dtype": form.dtype, "device": device}
        (result,) = sweep(device_cast, [case], check=template.check, backend=template.backend)
        result = replace(result, case=template.case)
        if result.verdict in FINDINGS:
            source = Source()
            source.write(torch)
            lines = [
                "from explore import compare\nfrom explore.topics import fp8\n",
                inspect.getsource(device_cast).replace(" -> Comparison", ""),
                f"found = device_cast({fmt!r}, {form.dtype}, {device!r})\nassert found.ok, found",
            ]
            result = attach(result, lines, source)
        yield result


def device_cast(fmt: str, dtype: torch.dtype, device: str) -> Comparison:
    """The device's cast against explore's: every code and midpoint, and their neighbours."""
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    x = torch.cat([codes, (codes[1:] + codes[:-1]) / 2])
    x = torch.cat([x, x.nextafter(2 * x), x.nextafter(x / 2)]).to(device)
    largest = torch.finfo(dtype).max
    theirs = x.clamp(-largest, largest).to(dtype).float()
    ours = [fp8.fake_quantize(x, fmt), fp8.dequantize(fp8.quantize(x, fmt))]
    return compare([theirs, theirs], ours, rtol=0, atol=0)
