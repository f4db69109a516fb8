"""The simulated attention, against `torch._scaled_mm` and FlashAttention-3 (arXiv 2407.08608).

`_scaled_mm` is private. This signature was seen on torch 2.9 and 2.16.
"""

import functools
import itertools
import math
from collections.abc import Callable

import torch

from explore import host, validate
from explore.errors import InputError, one_line
from explore.measure.comparison import compare, judge
from explore.measure.jobs import Job, run_jobs
from explore.measure.reproducers.scripts import attach, calling_again
from explore.measure.reproducers.sources import Source
from explore.results import Case, Metric, Result, Results
from explore.topics.fp8.arguments import Tensors, described, on_cpu
from explore.topics.fp8.casts import fake_quantize, quantize
from explore.topics.fp8.formats import Recipe, recipe_of
from explore.topics.fp8.kernel import flash
from explore.topics.fp8.kernel.simulation import BACKEND, Caster, Exact, solve
from explore.topics.fp8.scaling import SCALINGS, scale_for

_OPERANDS = {  # of each product, by their names in a recipe
    "Q Kᵀ": ("QKV", "QKV"),
    "expP V": ("expP", "QKV"),
    "Sᵀ dO": ("S", "dO"),
    "dO Vᵀ": ("dO", "QKV"),
    "dP K": ("dP", "QKV"),
    "dPᵀ Q": ("dP", "QKV"),
}
# Of the largest sum of magnitudes. FP8 tensor cores keep fewer bits than fp32 while they add.
_TOLERANCE = {"cpu": 1e-6, "cuda": 2.0**-10}
_ALIGNMENT = 16  # cuBLAS wants every side a multiple of it
_FIRST_WITH_FP8 = (8, 9)

NO_GPU = "needs a GPU with FP8 (Ada, Hopper or later); run there with device auto or cuda"
_SCRIPT = """\
a = {a}
b = {b}
device, scales = {device!r}, {descales!r}
on_device = [torch.tensor(x, dtype=torch.float32, device=device) for x in scales]
out = torch._scaled_mm(a.to(device), b.to(device).T, *on_device, out_dtype=torch.float32).cpu()
expected = {expected}
torch.testing.assert_close(out, expected, rtol=0, atol={atol!r}, check_dtype=False)"""

PAPER = {
    "fp16 baseline": 3.2e-4,
    "fp16 flash": 1.9e-4,
    "FP8 baseline": 2.4e-2,
    "FA3 FP8": 9.1e-3,
    "no block scales": 9.3e-3,
    "no incoherent": 2.4e-2,
}
# The paper gives no shape for this table. This one comes closest to its figures.
SEQ, HEAD_DIM = 8192, 128
_FROM_THE_PAPER = 0.25  # how far an error may be, and pass
_FP8_SCALINGS = {
    "FA3 FP8": "hadamard_128x128",
    "no block scales": "hadamard",
    "no incoherent": "128x128",
}
_ROWS = 256


class _Sampler(Caster):
    """Keeps the operands and the result of each product's largest tile."""

    def __init__(self, tensors: Tensors, recipe: str | Recipe) -> None:
        super().__init__(tensors, solve(tensors), recipe_of(recipe), SCALINGS["trunc"])
        self.samples: dict[str, list[torch.Tensor]] = {}

    def product(self, name: str, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        result = super().product(name, a, b)
        if name not in self.samples or a[0, 0].numel() > self.samples[name][0].numel():
            self.samples[name] = [x[0, 0].clone() for x in (a, b, result)]
        return result


@on_cpu()
def check_products(
    tensors: Tensors, *, recipe: str | Recipe = "default", device: str = "auto"
) -> Results:
    """One Result for each of the six products, on the CPU and on an FP8-capable GPU.

    Each takes one tile of the longest sequence, under the harness's scales. With no such GPU, or
    with `device="cpu"`, the GPU's are `skipped`.
    """
    if not isinstance(tensors, Tensors):
        raise InputError(f"Expected fp8.Tensors(q, k, v, grad_out); found {described(tensors)}.")
    tensors.require_judgeable()
    is_on_cpu = host.pick_device(device, among=("cuda", "cpu")) == "cpu"
    obstacle, sampler = _why_no_gpu() if is_on_cpu else gpu_obstacle(), _Sampler(tensors, recipe)
    sampler.run()
    jobs, named = [], recipe if isinstance(recipe, str) else "yours"
    for where, product in itertools.product(("cpu", "cuda"), sampler.samples):
        values = {"product": product, "recipe": named, "on": where}
        case = Case("fp8/products", values, f"torch._scaled_mm:{where}")
        jobs.append(Job(case, functools.partial(_judged, case, sampler, obstacle)))
    return run_jobs("fp8/products", jobs)


def _why_no_gpu() -> str:
    return ("cuda" in host.devices() and host.obstacle("cuda")) or NO_GPU


def gpu_obstacle() -> str | None:
    """Why no GPU here can multiply in FP8, if none can."""
    if host.obstacle("cuda"):
        return _why_no_gpu()
    if torch.cuda.get_device_capability() < _FIRST_WITH_FP8:
        return f"the {torch.cuda.get_device_name()} has no FP8; it needs Ada, Hopper or later"
    return None


def _multiply(a: torch.Tensor, b: torch.Tensor, descales: list[float], device: str) -> torch.Tensor:
    """descales × a bᵀ, for FP8 `[m, k]` and `[n, k]`."""
    d_a, d_b = (torch.tensor(x, dtype=torch.float32, device=device) for x in descales)
    return torch._scaled_mm(a.to(device), b.to(device).T, d_a, d_b, out_dtype=torch.float32)


def _aligned(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[1] % _ALIGNMENT, 0, -len(x) % _ALIGNMENT))


def _judged(case: Case, sampler: _Sampler, no_gpu: str | None) -> Result:
    product, device = case.values["product"], case.values["on"]
    names, (left, right, simulated) = _OPERANDS[product], sampler.samples[product]
    formats = [sampler.formats[name] for name in names]
    if device == "cuda" and no_gpu:
        return case.skipped(no_gpu)
    if None in formats:
        return case.skipped("the recipe leaves an operand uncast")
    if device == "cuda" and formats == ["e5m2", "e5m2"]:
        return case.result("unsupported", "cuBLAS has no product of two E5M2 operands")
    # Exact: the simulation has rounded the operands already, and the scales are powers of two.
    a, b = (
        quantize(_aligned(x), str(sampler.formats[name]), sampler.scales[name])
        for name, x in zip(names, (left, right.T), strict=True)
    )
    descales = [1 / sampler.scales[name] for name in names]
    atol = _TOLERANCE[device] * float((left.abs() @ right.abs()).nan_to_num().max())
    source, expected = Source(), "a.double() @ b.double().T * scales[0] * scales[1]"
    try:
        out = _multiply(a, b, descales, device)
        found = compare(out, _aligned(simulated), rtol=0, atol=atol)
    except NotImplementedError as error:
        return case.result("unsupported", one_line(error))
    except RuntimeError as error:
        result = case.failed(error)
    else:
        result = judge(case.ran_on(found.evidence), found)
        if found.ok:
            return result
        if compare(out, a.double() @ b.double().T * math.prod(descales), rtol=0, atol=atol):
            saved = source.saved(_aligned(simulated))
            expected = f"{saved}  # the simulation's; torch agrees with fp64"
    # With torch alone. The shapes choose the kernel, so random operands are likely to show it too.
    operands = {"a": source.write(a), "b": source.write(b), "expected": expected}
    script = _SCRIPT.format(**operands, device=device, descales=descales, atol=atol)
    return attach(result, [script], source)


@on_cpu()
def flash3_table(seq: int = SEQ, *, heads: int = 8, seed: int = 0) -> Results:
    """The RMSE of O against fp64 for the six methods of FlashAttention-3's Table 3, and theirs.

    Values are N(0, 1), and one in a thousand has N(0, 100) added.

    Args:
        seq: The number of tokens. At 8192 a method passes if it is within 25% of the paper. At any
            other length it is only `measured`.
        heads: How many heads to average over, since a few outliers carry most of the error.
        seed: For the values.
    """
    validate.whole_number("seq", seq, 1)
    validate.whole_number("heads", heads, 1)
    rng = torch.Generator().manual_seed(validate.whole_number("seed", seed, -(2**63), 2**64 - 1))
    inputs = [_with_outliers(seq, rng) for _ in range(heads)]
    exact = functools.cache(solve)

    def run(case: Case, method: str) -> Result:
        errors = (_output(method, x, exact(x)) - exact(x).outputs["O"] for x in inputs)
        rmse = sum(float(error.square().mean()) / heads for error in errors) ** 0.5
        ratio = rmse / PAPER[method]
        return case.ran_on("simulated").result(
            "measured" if seq != SEQ else "pass" if abs(ratio - 1) <= _FROM_THE_PAPER else "wrong",
            f"{ratio:.2f} times the paper's figure",
            {"rmse": Metric(rmse, better="lower"), "paper": Metric(PAPER[method])},
        )

    table = Case("fp8/flash3_table", {"seq": seq, "heads": heads}, BACKEND)
    cases = {method: table.having(method=method) for method in PAPER}
    jobs = [Job(case, functools.partial(run, case, method)) for method, case in cases.items()]
    results = run_jobs(table.check, jobs)
    return calling_again(results, flash3_table, [seq], {"heads": heads, "seed": seed})


def _with_outliers(seq: int, rng: torch.Generator) -> Tensors:
    def draw(kind: Callable[..., torch.Tensor]) -> torch.Tensor:
        return kind((3, 1, 1, seq, HEAD_DIM), generator=rng, dtype=torch.float32)

    outliers = 10 * draw(torch.randn) * (draw(torch.rand) < 1e-3)
    return Tensors(*(draw(torch.randn) + outliers), layout="bhsd")


def _output(method: str, inputs: Tensors, exact: Exact) -> torch.Tensor:
    if method == "fp16 flash":
        return flash.run(inputs, _Half())["O"]
    if method.endswith("baseline"):
        return _unfused(inputs, _half if method == "fp16 baseline" else _per_tensor)
    recipe = recipe_of("default") | {"O": None}  # FlashAttention-3 writes O in 16 bits
    return _half(Caster(inputs, exact, recipe, SCALINGS[_FP8_SCALINGS[method]]).run()["O"])


def _half(x: torch.Tensor) -> torch.Tensor:
    return x.half().float()


def _per_tensor(x: torch.Tensor) -> torch.Tensor:
    return fake_quantize(x, "e4m3", scale_for(x, "e4m3", "exact"))


class _Half(flash.Hooks):
    def cast(self, name: str, x: torch.Tensor, along: int = -1) -> torch.Tensor:
        return _half(x)


def _unfused(inputs: Tensors, cast: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Separate kernels, each of which writes fp16: Q Kᵀ, its scaling, the softmax, and O."""
    q, k, v = map(cast, (inputs.q, inputs.k, inputs.v))
    logits = (_half(_half(rows @ k.mT) * inputs.logit_scale) for rows in q.split(_ROWS, -2))
    return _half(torch.cat([_half(p.softmax(-1)) @ v for p in logits], -2))
