"""A finding of `check` as a script.

The one to have needs only torch and torch-xla, and makes its own data. It counts only once it has
been seen to fail. Otherwise the script calls `split.check`, on the program as it was given.
"""

import collections
import functools
import inspect
import re
import sys
import textwrap
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import nn

from explore.measure.reproducers.literals import arguments, literal
from explore.measure.reproducers.scripts import script
from explore.measure.reproducers.sources import Source, comment
from explore.results import Result
from explore.topics.split.op_history import describe
from explore.topics.split.program import Call, Program, Slot
from explore.topics.split.reproducers import script_parts
from explore.topics.split.settings import Settings

_LEAST_TOLERANCE = 0.05  # so that a script on other data cannot fail by rounding alone
_MOST_BYTES = 64 << 20  # past this, trying a script could cost its case the time or the memory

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
_OWN_NAMES = re.compile(
    r"(?m)^(?:def |class )?(?:run|in_mode|outputs|results|expected|actual|(?:t|module)\d+)\b"
)


class _Unwritable(Exception):
    pass


class CaseScripts:
    """The reproducers of one call's cases."""

    def __init__(self, call: Call, program: Program, settings: Settings) -> None:
        self._call, self._program, self._settings = call, program, settings

    def standalone(self, case: Result) -> str | None:
        """None if the call cannot be written as source."""
        if self._settings.prepare or not (draft := self._draft):
            return None
        mode, device_type = str(case.case["mode"]), self._settings.device_type
        kind = "neuron" if (mode, device_type) == ("trace", "NEURON") else mode
        takes_cpu_tensors = kind in ("export", "neuron")
        fn = f'(in_mode({draft.fn}) if device == "xla" else {draft.fn})'
        body = [
            "torch.manual_seed(0)",
            *(
                line.replace(".to(device)", "") if takes_cpu_tensors else line
                for line in draft.lines
            ),
            f"outputs = {fn if kind in _WRAPPERS else draft.fn}({draft.arguments})",
            "results = [t for t in tree_leaves(outputs) if torch.is_tensor(t)]",
        ]
        trains = any(slot.requires_grad for slot in self._program.slots) and not takes_cpu_tensors
        if draft.tensors and not takes_cpu_tensors:
            given = f"[{', '.join(draft.tensors)}]"
            if trains:
                body += [
                    "sum(t.square().sum() for t in results if t.requires_grad).backward()",
                    f"results += [t.grad for t in {given} if t.grad is not None]",
                ]
            body.append(f"results += {given}")
        body += ["torch_xla.sync()", "return [t.detach().cpu() for t in results]"]
        opening = [
            script_parts.opening(bool(case.case["functionalization"]), device_type),
            "from torch.utils._pytree import tree_leaves",
            *(["torch_xla.experimental.eager_mode(True)"] if mode == "eager" else []),
            *(["torch_xla.device()  # before the first backward pass"] if trains else []),
        ]
        slack = max([_LEAST_TOLERANCE, *map(_slack, self._program.slots)])
        parts = [
            "\n".join(opening),
            str(draft.source).removeprefix("import torch\n").strip(),
            _WRAPPERS.get(kind, "").format(fullgraph=self._settings.fullgraph),
            "def run(device):\n" + textwrap.indent("\n".join(body), "    "),
            'expected = run("cpu")\nactual = run("xla")\n'
            f"torch.testing.assert_close(actual, expected, rtol={slack:.2g}, atol={slack:.2g}, "
            "equal_nan=True)",
        ]
        return "\n\n".join(filter(None, parts))

    def through_check(self, result: Result, timeout: float | None) -> str:
        settings, (fn, args, kwargs) = self._settings, self._call
        source = Source()
        given = [source.write(fn), *map(source.write, args)]
        keywords = source.write(kwargs)
        lines = []
        if source.notes:
            source, given, keywords = Source(), ["fn", "*inputs"], "kwargs"
            lines = self._unpickling
        options = {
            "device": settings.device_type.lower(),
            "modes": result.case["mode"],
            "functionalization": result.case["functionalization"],
            "rtol": settings.rtol,
            "atol": settings.atol,
            "fullgraph": settings.fullgraph or None,
            "prepare": settings.prepare,
            "timeout": timeout if result.verdict == "timeout" else None,
        }
        given += [f"kwargs={keywords}"] * bool(kwargs)
        given += [f"{name}={source.write(v)}" for name, v in options.items() if v is not None]
        ending = [
            f"# With {script_parts.releases()}.",
            f"(result,) = {source.write(sys.modules[__package__])}.check({', '.join(given)})",
            f"assert result.verdict != {result.verdict!r}, result.detail",
        ]
        return script(result, source, [*lines, *ending])

    @functools.cached_property
    def _draft(self) -> "_Draft | None":
        if sum(slot.value.nbytes for slot in self._program.slots) > _MOST_BYTES:
            return None
        try:
            draft = _Draft(self._call)
        except Exception:  # `_Unwritable`, or whatever an object of the user's does when looked at
            return None
        # Any other tensor is in a closure or a global, where the script would leave it on the CPU.
        complete = not draft.source.notes and draft.count == len(self._program.slots)
        return draft if complete else None

    @functools.cached_property
    def _unpickling(self) -> list[str]:
        fn, slots = self._call[0], self._program.slots
        classes = [type(part) for part in fn.modules()] if isinstance(fn, nn.Module) else []
        shown = Source()
        for value in dict.fromkeys(classes) or [inspect.unwrap(fn)]:
            if not str(getattr(value, "__module__", "")).startswith("torch."):
                shown.write(value)
        shown.notes.clear()
        exact = sum(slot.value.nbytes for slot in slots) <= script_parts.MAX_EMBEDDED_BYTES
        about = (
            "Its tensors are the real ones: look before you publish them."
            if exact
            else "Its tensors were too large to include. These random ones may not show the fault."
        )
        lead = f"The program is pickled below, and needs its packages and this Python. {about}"
        return [
            comment(f"{textwrap.fill(lead, 98)}\n{shown}".strip()),
            "import base64, io, pickle, torch, zlib",
            "torch.manual_seed(0)",
            "tensors = [",
            *(f"    {_slot_source(slot, exact)},  {comment(slot.name)}" for slot in slots),
            "]",
            "class Loader(pickle.Unpickler):\n    persistent_load = tensors.__getitem__",
            f"pickled = {script_parts.unpacking(self._program.pickled)}",
            "(fn, inputs, kwargs), _ = Loader(io.BytesIO(pickled)).load()",
        ]


def with_script(result: Result, text: str) -> Result:
    return replace(result, artifacts={**result.artifacts, "reproducer": text})


def with_standalone(result: Result, text: str) -> Result:
    """`text` goes under a heading that names the finding."""
    return with_script(result, script(result, Source(), [text]))


class _Draft:
    """A call as source. `lines` make its tensors and modules anew, on `device`."""

    def __init__(self, call: Call) -> None:
        fn, args, kwargs = call
        self.source = Source()
        self.lines: list[str] = []
        self.tensors: list[str] = []  # expressions, for the inside of a list
        self.count = 0
        self._names: dict[int, str] = {}
        if isinstance(fn, FunctionType) and str(fn.__module__).startswith("explore."):
            # A copy cannot be imported, and so is written out.
            fn = FunctionType(fn.__code__, fn.__globals__, None, fn.__defaults__, fn.__closure__)
        self.fn = self._write(fn)
        self.arguments = arguments(args, kwargs, self._write)
        if _OWN_NAMES.search(str(self.source)):
            raise _Unwritable

    def _write(self, value: Any) -> str:
        if not isinstance(value, torch.Tensor | nn.Module):
            return literal(value, self._write) or self.source.write(value)
        if id(value) in self._names:
            return self._names[id(value)]
        stem = "t" if isinstance(value, torch.Tensor) else "module"
        name = self._names[id(value)] = f"{stem}{len(self._names)}"
        if isinstance(value, torch.Tensor):
            made = f"{script_parts.tensor_source(describe(value), None)}.to(device)"
            self.lines.append(f"{name} = {made}{'.requires_grad_()' * value.requires_grad}")
            self.tensors.append(name)
            self.count += 1
            return name
        weights = [weight for _, weight in value.named_parameters(remove_duplicate=False)]
        dtypes = {weight.dtype for weight in weights} or {torch.float32}
        if len(dtypes) > 1 or len(set(weights)) < len(weights):  # moving unties weights
            raise _Unwritable
        settings = "".join(f".to({dtype})" for dtype in dtypes - {torch.float32})
        settings += ".eval()" * (not value.training)
        settings += ".requires_grad_(False)" * (not any(w.requires_grad for w in weights))
        self.lines.append(f"{name} = {self._constructor(value)}{settings}.to(device)")
        self.tensors += [f"*{name}.parameters()", f"*{name}.buffers()"]
        self.count += len([*value.parameters(), *value.buffers()])
        return name

    def _constructor(self, module: nn.Module) -> str:
        """A module does not keep its arguments. Those of torch's own layers are in their repr."""
        kind, children = type(module), dict(module.named_children())
        if kind is nn.Sequential:
            layers = {name: self._constructor(child) for name, child in children.items()}
            if all(name.isdigit() for name in layers):
                return f"torch.nn.Sequential({', '.join(layers.values())})"
            named = arguments((), layers, str)
            return f"torch.nn.Sequential({self.source.write(collections.OrderedDict)}({named}))"
        if kind is getattr(nn, kind.__name__, None) and not children:
            return f"torch.nn.{module!r}"
        if kind.__init__ is nn.Module.__init__ or not inspect.signature(kind).parameters:
            return f"{self.source.write(kind)}()"
        raise _Unwritable


def _slack(slot: Slot) -> float:
    inexact = slot.value.is_floating_point() or slot.value.is_complex()
    return float(4 * torch.finfo(slot.value.dtype).eps ** 0.5) if inexact else 0.0


def _slot_source(slot: Slot, exact: bool) -> str:
    value = slot.value
    kept = exact or value.numel() <= script_parts.MOST_LITERALS
    text = script_parts.tensor_source(describe(value), value if kept else None)
    if not kept and value.is_floating_point():
        spread, middle = (t.nan_to_num(0, 0, 0).item() for t in torch.std_mean(value.float()))
        text = f"({text} * {spread:.3g} + {middle:.3g})"
    if slot.is_parameter:
        return f"torch.nn.Parameter({text}, {slot.requires_grad})"
    return text + ".requires_grad_()" * slot.requires_grad + ".clone()" * (not slot.is_leaf)
