"""The simulation's matrix products, against `torch._scaled_mm` on the same FP8 operands.

`_scaled_mm` is private. This signature was seen on torch 2.9.
"""

import itertools
from dataclasses import replace

import torch

from explore import host
from explore.errors import InputError
from explore.measure.comparison import compare, error_metrics
from explore.measure.sweeps import failed
from explore.results import Result, Results
from explore.topics.fp8.casts import described, quantize
from explore.topics.fp8.exact import solve
from explore.topics.fp8.formats import Recipe, recipe_of
from explore.topics.fp8.scaling import SCALINGS
from explore.topics.fp8.simulation import Caster
from explore.topics.fp8.tensors import Tensors

# By their operands' tensors, in the order in which the kernel runs them.
_PRODUCTS = {
    ("QKV", "QKV"): ["Q Kᵀ"],
    ("expP", "QKV"): ["expP V"],
    ("S", "dO"): ["Sᵀ dO"],
    ("dO", "QKV"): ["dO Vᵀ"],
    ("dP", "QKV"): ["dP K", "dPᵀ Q"],
}
# Of the largest sum of magnitudes. FP8 tensor cores keep fewer bits than fp32 while they add.
_TOLERANCE = {"cpu": 1e-6, "cuda": 2.0**-10}
_ALIGNMENT = 16  # cuBLAS wants every side a multiple of it
_FIRST_WITH_FP8 = (8, 9)

Sample = tuple[tuple[str, str], torch.Tensor, torch.Tensor, torch.Tensor]


class _Sampler(Caster):
    """Keeps the operands and the result of each product's largest tile."""

    def run(self) -> dict[str, torch.Tensor]:
        self.samples: dict[str, Sample] = {}
        self._labels = {names: itertools.cycle(labels) for names, labels in _PRODUCTS.items()}
        return super().run()

    def product(self, names: tuple[str, str], a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        result = super().product(names, a, b)
        label = next(self._labels[names])
        if label not in self.samples or a[0, 0].numel() > self.samples[label][1].numel():
            self.samples[label] = (names, a[0, 0].clone(), b[0, 0].clone(), result[0, 0].clone())
        return result


def check_products(
    tensors: Tensors, *, recipe: str | Recipe = "default", device: str = "auto"
) -> Results:
    """One Result for each of the six products, on the CPU and on an FP8-capable GPU.

    Each takes one tile of the longest sequence, under the harness's scales. With no such GPU, or
    with `device="cpu"`, the GPU's are `skipped`.
    """
    if not isinstance(tensors, Tensors):
        raise InputError(f"Expected fp8.Tensors(q, k, v, grad_out); found {described(tensors)}.")
    obstacle = _gpu_obstacle(host.pick_device(device, among=("cuda", "cpu")))
    sampler = _Sampler(tensors, solve(tensors), recipe_of(recipe), SCALINGS["trunc"])
    sampler.run()
    results = []
    for where, (label, sample) in itertools.product(_TOLERANCE, sampler.samples.items()):
        case = {"recipe": recipe if isinstance(recipe, str) else "yours", "on": where}
        backend = f"torch._scaled_mm:{where}"
        blank = Result("fp8/products", {"product": label, **case}, backend, "none", "skipped")
        formats = [sampler.formats[name] for name in sample[0]]
        if where == "cuda" and obstacle:
            results.append(replace(blank, detail=obstacle))
        elif None in formats:
            results.append(replace(blank, detail="the recipe leaves an operand uncast"))
        elif where == "cuda" and formats == ["e5m2", "e5m2"]:
            why = "cuBLAS has no product of two E5M2 operands"
            results.append(replace(blank, verdict="unsupported", detail=why))
        else:
            try:
                results.append(_check(blank, sampler, sample, where))
            except RuntimeError as error:
                results.append(failed(blank, error))
    return Results(results)


def _gpu_obstacle(device: str) -> str | None:
    if device != "cuda":
        return "needs a GPU with FP8 (Ada, Hopper or later); run there with device auto or cuda"
    if not torch.cuda.is_available():
        return "this build of torch cannot use the GPU; install one with CUDA"
    if torch.cuda.get_device_capability() < _FIRST_WITH_FP8:
        return f"the {torch.cuda.get_device_name()} has no FP8; it needs Ada, Hopper or later"
    return None


def _check(blank: Result, sampler: _Sampler, sample: Sample, device: str) -> Result:
    names, a, b, simulated = sample
    operands, descales = [], []
    for name, x in zip(names, (a, b.T), strict=True):
        aligned = torch.nn.functional.pad(x, (0, -x.shape[1] % _ALIGNMENT, 0, -len(x) % _ALIGNMENT))
        # Exact: the simulation has rounded x already, and the scale is a power of two.
        operands.append(quantize(aligned, str(sampler.formats[name]), sampler.scales[name]))
        descales.append(torch.tensor(1 / sampler.scales[name], dtype=torch.float32))
    left, right, left_descale, right_descale = (x.to(device) for x in (*operands, *descales))
    real = torch._scaled_mm(left, right.T, left_descale, right_descale, out_dtype=torch.float32)
    atol = _TOLERANCE[device] * float((a.abs() @ b.abs()).nan_to_num().max())
    found = compare(real[: len(a), : b.shape[1]], simulated, rtol=0, atol=atol)
    return replace(
        blank,
        evidence=found.evidence or "none",
        verdict="pass" if found.ok else "wrong",
        metrics=error_metrics(found),
        detail=repr(found),
    )
