"""Findings as scripts that need only torch and torch-xla, and that run on the CPU and on XLA."""

import contextlib
import copy
import functools
import math
import re
import sys
import sysconfig
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import nn

from explore.measure.reproducers import arrays
from explore.measure.reproducers.literals import arguments, literal
from explore.measure.reproducers.scripts import attach, calling_again
from explore.measure.reproducers.sources import Source
from explore.packages import find
from explore.results import FINDINGS, Result
from explore.topics.split.cases import Settings, try_scripts
from explore.topics.split.program import Call, capture
from explore.words import listed

_MOST_INDICES = 16
# So that a script on other data cannot fail by rounding alone. An accelerator may multiply in bf16.
_LEAST_TOLERANCE_ON_CPU, _LEAST_TOLERANCE = 0.005, 0.05
_MOST_BYTES = 64 << 20  # past this, trying a script could cost its case the time or the memory
_OWN_NAMES = re.compile(
    r"(?m)^(?:def |class )?"
    r"(?:run|in_mode|outputs|results|expected|actual"
    r"|tracked|weights|kinds|(?:t|module)\d+)\b"
)
# What turns a function into one that runs in a mode. A lazy run is the graph that a trace records.
_WRAPPERS = {
    "compile": """\
def in_mode(fn):
    return torch.compile(fn, backend="openxla", fullgraph={fullgraph}, dynamic=False)""",
    "export": """\
def in_mode(fn):
    from torch_xla.stablehlo import exported_program_to_stablehlo as lower

    class Exported(torch.nn.Module):
        def forward(self, *inputs):
            return fn(*[t.clone() for t in inputs])

    return lambda *inputs: lower(torch.export.export(Exported(), inputs, strict=False))(*inputs)""",
    "neuron": """\
def in_mode(fn):
    import torch_neuronx

    return lambda *inputs: torch_neuronx.trace(fn, inputs)(*inputs)""",
}
# As `check` weights the outputs.
_BACKWARD = """\
tracked = [t for t in outputs if getattr(t, "requires_grad", False)]
weights = [(torch.randint(8, 32, t.shape) / 16).to(t.dtype).to(device) for t in tracked]
torch.autograd.backward(tracked, weights)"""


def of_call(
    case: Mapping[str, Any],
    settings: Settings,
    *,
    definitions: str,
    inputs: Sequence[str],
    call: tuple[str, str],
    trains: bool,
    compared: Sequence[str],
    assertion: str,
    packages: Iterable[str] = (),
) -> str:
    """Make the `inputs` on `device`, and `call` a function on its arguments in the case's mode.

    `compared` are the expressions for the results. They may read `outputs`.
    """
    mode, (fn, given) = case["mode"], call
    kind = "neuron" if (mode, settings.device_type) == ("trace", "NEURON") else mode
    if kind in ("export", "neuron"):  # these take CPU tensors, and are for inference
        inputs, trains = [line.replace(".to(device)", "") for line in inputs], False
    if wrapper := _WRAPPERS.get(kind, "").format(fullgraph=settings.fullgraph):
        fn = f'(in_mode({fn}) if device == "xla" else {fn})'
    top = [
        opening(case["functionalization"], settings.device_type, packages),
        "from torch.utils._pytree import tree_leaves",
        *(["torch_xla.experimental.eager_mode(True)"] if mode == "eager" else []),
        *(["torch_xla.device()  # before the first backward pass"] if trains else []),
    ]
    body = [
        *inputs,
        f"outputs = tree_leaves({fn}({given}))",
        *([_BACKWARD] if trains else []),
        f"results = [{', '.join(compared)}]",
        "torch_xla.sync()",
        "kinds = torch.Tensor, int, float, complex",
        "return [torch.as_tensor(t).cpu() for t in results if isinstance(t, kinds)]",
    ]
    return on_both_devices(["\n".join(top), definitions, wrapper], body, assertion)


def on_both_devices(top: Sequence[str], body: Sequence[str], assertion: str) -> str:
    run = textwrap.indent("\n".join(["torch.manual_seed(0)", *body]), "    ")
    ending = f'expected = run("cpu")\nactual = run("xla")\n{assertion}'.strip()
    return "\n\n".join(filter(None, [*top, f"def run(device):\n{run}", ending])) + "\n"


def is_close(rtol: float | None = None, atol: float | None = None) -> str:
    """The assertion that ends a script. By default it has the tolerances of the dtype."""
    limits = "" if rtol is None else f"rtol={rtol:.2g}, atol={atol:.2g}, "
    return f"torch.testing.assert_close(actual, expected, {limits}equal_nan=True)"


def loose_tolerance(dtypes: Iterable[torch.dtype]) -> float:
    """One that no rounding in these dtypes reaches, whatever the data."""
    inexact = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    return max((4 * math.sqrt(torch.finfo(dtype).eps) for dtype in inexact), default=0.0)


@functools.cache
def releases(*packages: str) -> str:
    """The versions of torch and torch-xla, and of those `packages` that have one."""
    named = dict.fromkeys(["torch", "torch-xla", *packages])
    installed = {name: find(name) for name in named if name != "torch_xla"}
    return listed(f"{name} {package.version}" for name, package in installed.items() if package)


def opening(functionalization: bool, device_type: str, packages: Iterable[str] = ()) -> str:
    """The lines that start torch-xla as a case does."""
    return f"""\
# Fails with {releases(*packages)}.
import os
os.environ["PJRT_DEVICE"] = "{device_type}"
os.environ["XLA_DISABLE_FUNCTIONALIZATION"] = "{int(not functionalization)}"
{_libpython()}import torch, torch_xla"""


def definitions_of(source: Source) -> str:
    """Without the import of torch, which every script has."""
    return f"{source}\n".replace("import torch\n", "", 1).strip()


def copied(fn: Any) -> Any:
    """A function of ours or of PyTorch's tests as a copy, which is written out and not imported."""
    if isinstance(fn, FunctionType) and re.match(r"explore\.|torch\.testing\.", str(fn.__module__)):
        twin = FunctionType(fn.__code__, fn.__globals__, None, fn.__defaults__, fn.__closure__)
        twin.__kwdefaults__ = fn.__kwdefaults__
        return twin
    return fn


def expression(value: object) -> str:
    """An expression for a number, a list, a dtype, or a module that the script imports itself."""
    return Source().write(value)


def like(tensor: torch.Tensor) -> str:
    """An expression for random values of this kind; or for the values, if they may be indices."""
    if tensor.numel() <= (1 if tensor.is_floating_point() else _MOST_INDICES):
        return arrays.listed(tensor, expression)
    if not tensor.is_floating_point():
        return arrays.random_like(tensor, expression)
    typed = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
    return f"torch.randn({list(tensor.shape)}{typed})"


def _libpython() -> str:
    """What a Python that does not load its own shared library has to do first."""
    library = f"libpython{sys.version_info.major}.{sys.version_info.minor}.so.1.0"
    has_library = Path(sysconfig.get_config_var("LIBDIR"), library).exists()
    if not has_library or sysconfig.get_config_var("Py_ENABLE_SHARED"):
        return ""
    return (
        "import contextlib, ctypes, sysconfig\n"
        "with contextlib.suppress(OSError):  # conda's Python hides libpython from torch_xla\n"
        f'    ctypes.CDLL(sysconfig.get_config_var("LIBDIR") + "/{library}")\n'
    )


class CaseScripts:
    """One call's `program`, and the reproducers of its cases.

    The script to have makes its own data, and counts only once it has been seen to fail. Otherwise
    it calls `split.check` again, and `save_reproducer` writes the real tensors beside it.
    """

    def __init__(self, call: Call, settings: Settings) -> None:
        self._call, self.program, self._settings = call, capture(*call), settings
        self._source = Source(new_weights=True)
        self._lines: list[str] = []  # which put its tensors and modules on `device`
        self._names: dict[int, str] = {}
        self._tensors: dict[str, int] = {}  # expressions for the inside of a list, and their counts
        self._written: tuple[str, str] | None = None  # the function and its arguments
        fn, args, kwargs = call
        size = sum(slot.value.nbytes for slot in self.program.slots)
        if size <= _MOST_BYTES and not settings.prepare:
            with contextlib.suppress(Exception):  # an object of the user's may raise when looked at
                self._written = self._write(copied(fn)), arguments(args, kwargs, self._write)

    def standalone(self, case: Mapping[str, Any]) -> str | None:
        """None if the call cannot be written as source."""
        source, slots, tensors = self._source, self.program.slots, [*self._tensors]
        # Any other tensor is in a closure or a global, where the script would leave it on the CPU.
        is_complete = sum(self._tensors.values()) == len(slots) and not source.notes
        if not (self._written and is_complete) or _OWN_NAMES.search(str(source)):
            return None
        least = _LEAST_TOLERANCE_ON_CPU if self._settings.device_type == "CPU" else _LEAST_TOLERANCE
        slack = max(least, loose_tolerance(slot.value.dtype for slot in slots))
        trains = any(slot.requires_grad for slot in slots)
        gradients = [f"*(t.grad for t in [{', '.join(tensors)}])"] if trains else []
        return of_call(
            case,
            self._settings,
            definitions=definitions_of(source),
            inputs=self._lines,
            call=self._written,
            trains=trains,
            compared=["*outputs", *gradients, *tensors],
            assertion=is_close(slack, slack),
            packages=source.packages(),
        )

    def attached(self, result: Result) -> Result:
        """`result` with a script, if it is a finding and has none yet."""
        if result.verdict not in FINDINGS or "reproducer" in result.artifacts:
            return result
        settings, (fn, args, kwargs) = self._settings, self._call
        # A case that died could not try its own script.
        script = self.standalone(result.case) if result.verdict == "crash" else None
        if script and try_scripts([(script, {})], settings.isolation(self.program)) == ["crash"]:
            return attach(result, [script])
        options = {
            "kwargs": kwargs or None,
            "device": settings.device_type.lower(),
            "modes": result.case["mode"],
            "functionalization": result.case["functionalization"],
            "rtol": settings.rtol,
            "atol": settings.atol,
            "fullgraph": settings.fullgraph or None,
            "prepare": settings.prepare,
            "timeout": settings.timeout if result.verdict == "timeout" else None,
        }
        given = {name: value for name, value in options.items() if value is not None}
        check, versions = sys.modules["explore.topics.split"].check, f"# With {releases()}."
        return calling_again([result], check, [fn, *args], given, lines=[versions])[0]

    def _write(self, value: Any) -> str:
        if not isinstance(value, torch.Tensor | nn.Module):
            return literal(value, self._write) or self._source.write(value)
        if id(value) in self._names:
            return self._names[id(value)]
        stem = "t" if isinstance(value, torch.Tensor) else "module"
        name = self._names[id(value)] = f"{stem}{len(self._names)}"
        if isinstance(value, torch.Tensor):
            tracking = ".requires_grad_()" if value.requires_grad else ""
            self._lines.append(f"{name} = {like(value)}.to(device){tracking}")
            self._tensors[name] = 1
            return name
        twin = f"{self._source.write(copy.deepcopy)}({self._source.write(value)})"
        self._lines.append(f"{name} = {twin}.to(device)")
        first_path: dict[int, str] = {}
        for path, weight in value.named_parameters(remove_duplicate=False):
            if first_path.setdefault(id(weight), path) != path:  # moving a module unties weights
                owner, _, attribute = path.rpartition(".")
                tied = f"{name}.get_parameter({first_path[id(weight)]!r})"
                self._lines.append(f"{name}.get_submodule({owner!r}).{attribute} = {tied}")
        count = len([*value.parameters(), *value.buffers()])
        self._tensors[f"*{name}.parameters(), *{name}.buffers()"] = count
        return name
