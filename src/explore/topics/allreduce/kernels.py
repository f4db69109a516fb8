"""The task: its shapes and targets, a kernel and its file, its inputs and the verdict on them."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from explore import validate
from explore.cuda import sources
from explore.errors import InputError, one_of
from explore.files import write_atomically
from explore.measure.comparison import compare_at, error_metrics
from explore.results import Case, Metric, Result
from explore.results.cases import Plain

Shape = tuple[int, int, int]
MAX_THREADS = 16_384
OPS = ("sum", "max")
STRATEGIES = ("warp", "multi-warp", "tree", "copy")
_ROW_LENGTHS = (2, 4, 8, 12, 16, 32, 48, 64, 100, 128, 201, 256, 512, 1024)
SHAPES: tuple[Shape, ...] = tuple(
    shape
    for shape in itertools.product(range(1, 5), range(1, 5), _ROW_LENGTHS)
    if math.prod(shape) < 1024
)
_LABEL = "// explore.topics.allreduce: "
_LABEL_LINE = re.compile(rf"(?m)^[ \t]*{re.escape(_LABEL)}(.*)$")
_MAX_FILE_BYTES = 1 << 20
_BATCH = 82  # kernels to a program and a process


@dataclass(frozen=True)
class Target:
    title: str
    suffix: str
    backend: str  # the runtime that launches it
    max_threads: int  # in TVM's description of the target, which it does not enforce
    for_tvm: dict[str, str]


ARCH = "sm_90"
TARGETS = {
    "cuda": Target("CUDA", ".cu", "cupy:cuda", 1024, {"kind": "cuda", "arch": ARCH}),
    "metal": Target("Metal", ".metal", "tvm:metal", 256, {"kind": "metal"}),
    "opencl": Target("OpenCL", ".cl", "opencl", 256, {"kind": "opencl"}),
}


@dataclass(frozen=True)
class Kernel:
    """Reduces fp32 A[1, d1, d2, d3] to B[1, d1, d2], in one block of (d3, d2, d1) threads.

    To edit one, use `dataclasses.replace(kernel, source=...)`.
    """

    shape: Shape
    op: str
    target: str
    source: str = field(repr=False)
    strategy: str  # what TVM chose; an edit does not change it
    ir: str = field(default="", repr=False, compare=False)  # after LowerThreadAllreduce

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", as_shape(self.shape))
        one_of("op", self.op, OPS)
        one_of("target", self.target, TARGETS)
        one_of("strategy", self.strategy, STRATEGIES)
        if not isinstance(self.source, str):
            raise TypeError(f"A kernel's source is text, not {type(self.source).__name__}")
        object.__setattr__(self, "source", re.sub(r"\r\n?", "\n", self.source.lstrip("\ufeff")))

    def case(self, check: str, backend: str) -> Case:
        return Case(check, case_of(self.shape, self.op, self.target), backend)


Judged = Iterator[tuple[Kernel, Result]]  # what an executor gives


def batches(kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    """Each of one target."""
    by_target = [[kernel for kernel in kernels if kernel.target == target] for target in TARGETS]
    return [some[at : at + _BATCH] for some in by_target for at in range(0, len(some), _BATCH)]


def as_shape(shape: Any) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Iterable) else ()
    if len(sizes) != 3:
        raise InputError(f"A shape is three positive integers (d1, d2, d3), not {shape!r}.")
    d1, d2, d3 = (validate.whole_number(f"Each size in {sizes}", size, 1) for size in sizes)
    validate.whole_number(f"The number of threads in {sizes}", d1 * d2 * d3, 1, MAX_THREADS)
    return d1, d2, d3


def strategy_with(shuffles: bool, barriers: bool) -> str:
    if shuffles:
        return "multi-warp" if barriers else "warp"
    return "tree" if barriers else "copy"


def case_of(shape: Shape, op: str, target: str) -> dict[str, Plain]:
    return {"d1": shape[0], "d2": shape[1], "d3": shape[2], "op": op, "target": target}


def as_kernels(kernels: Kernel | Iterable[Kernel]) -> list[Kernel]:
    listed = list(kernels) if isinstance(kernels, Iterable) else [kernels]
    if not all(isinstance(kernel, Kernel) for kernel in listed):
        raise TypeError(
            "Expected a Kernel, or several, from allreduce.generate or allreduce.load. "
            "For your own text, use dataclasses.replace(kernel, source=text)."
        )
    return listed


Floats = NDArray[np.float32]
TOLERANCE = 1e-6  # relative and absolute, as in TVM's own test


def inputs(kernel: Kernel, seed: int) -> tuple[Floats, Floats]:
    """TVM's data, then signed data. Both are [1, d1, d2, d3], and the same for every target.

    TVM's is uniform on [0, 1), and negated for max, so that an identity of zero shows.
    """
    random, shape = np.random.default_rng([seed, *kernel.shape]), (1, *kernel.shape)
    uniform = random.random(shape, dtype=np.float32)
    signed = random.standard_normal(shape, dtype=np.float32)
    return -uniform if kernel.op == "max" else uniform, signed


def rounding_bound(data: Floats, op: str) -> NDArray[np.float64]:
    """How far a balanced fp32 tree may be from the exact answer. A max never rounds."""
    depth = math.ceil(math.log2(data.shape[-1])) if op == "sum" else 0
    return np.asarray(depth * 2.0**-24 * np.abs(data).sum(-1, dtype=np.float64))


def judge(case: Case, kernel: Kernel, seed: int, outputs: Sequence[Floats]) -> Result:
    (original, signed), (on_original, on_signed) = inputs(kernel, seed), outputs
    reduce: Any = np.sum if kernel.op == "sum" else np.max
    first = compare_at("B", on_original, reduce(original, axis=-1), TOLERANCE, TOLERANCE)

    exact, bound = reduce(signed.astype(np.float64), axis=-1), rounding_bound(signed, kernel.op)
    error = np.nan_to_num(np.abs(on_signed - exact), nan=np.inf, posinf=np.inf)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        used = np.where(error == 0, 0.0, error / bound)
    misses = ~np.isclose(on_signed, reduce(signed, axis=-1), TOLERANCE, TOLERANCE)
    metrics = {
        **error_metrics(first),
        "signed_error": Metric(used.max(), "of the bound", "lower"),
        "signed_misses": Metric(misses.sum()),
    }
    if first.ok and used.max() <= 1:
        detail = f"{first!r}; signed data is within the rounding bound"
        return case.result("pass", detail, metrics)
    worst = np.unravel_index(used.argmax(), used.shape)
    detail = (
        f"on signed data B{list(map(int, worst))} is {on_signed[worst]:.9g}, expected "
        f"{exact[worst]:.9g}, and rounding explains at most {bound[worst]:.2g}"
    )
    return case.result("wrong", detail if first.ok else repr(first), metrics)


def save(
    kernels: Kernel | Iterable[Kernel], folder: str | os.PathLike[str], *, overwrite: bool = False
) -> list[Path]:
    """Write each kernel's source, as in `sum_1x1x48.cu`. A last comment line says what it is.

    Args:
        kernels: One or several.
        folder: Created if it does not exist.
        overwrite: Whether to replace a file whose contents differ, such as one that was edited.
    """
    folder = Path(folder).expanduser()
    if folder.is_file():
        raise InputError(f"{folder} is a file. Name a folder, which gets a file for each kernel.")
    texts: dict[Path, str] = {}
    for kernel in as_kernels(kernels):
        name = f"{kernel.op}_{'x'.join(map(str, kernel.shape))}{TARGETS[kernel.target].suffix}"
        label = {key: getattr(kernel, key) for key in ("shape", "op", "target", "strategy")}
        path, text = folder / name, f"{kernel.source}\n{_LABEL}{json.dumps(label)}\n"
        if texts.setdefault(path, text) != text:
            raise InputError(f"Two different kernels would both be {path}. Use a folder for each.")
        if not overwrite and path.exists() and _read(path) != text:
            raise InputError(f"{path} exists and differs. Pass overwrite=True to replace it.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        write_atomically(path, text)
    return list(texts)


def load(path: str | os.PathLike[str]) -> list[Kernel]:
    """The kernels that `save` wrote, edited or not, from one file or a whole folder.

    Args:
        path: A .cu, .metal or .cl file, or a folder of them.
    """
    path, suffixes = Path(path).expanduser(), [target.suffix for target in TARGETS.values()]
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [_load_file(path)]
    files = [f for f in sorted(path.iterdir()) if f.suffix.lower() in suffixes and f.name[0] != "."]
    if not files:
        raise InputError(f"{path} has no {', '.join(suffixes)} file.")
    return [_load_file(file) for file in files]


def _load_file(path: Path) -> Kernel:
    text = _read(path)
    labels = list(_LABEL_LINE.finditer(text))
    if not labels:
        example = '{"shape": [1, 1, 48], "op": "sum", "target": "cuda", "strategy": "tree"}'
        raise InputError(
            f"{path} does not say what it computes. Add a line like: {_LABEL}{example}"
        )
    label = labels[-1]
    before, after = text[: label.start()], text[label.end() :]
    try:
        source = before + after if after.strip() else before.removesuffix("\n")
        return Kernel(source=source, **json.loads(label[1]))
    except (ValueError, TypeError) as error:
        line = before.count("\n") + 1
        raise InputError(f"{path}, line {line}: this label cannot be read. {error}") from None


def _read(path: Path) -> str:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over {_MAX_FILE_BYTES:,} bytes, the limit for a kernel.")
    return sources.read(path)[0]
