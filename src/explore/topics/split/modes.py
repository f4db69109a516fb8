"""The ways to run a program: on the CPU as the reference, and in each mode of torch-xla."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from explore.measure.nesting import leaves
from explore.topics.split import xla
from explore.topics.split.program import Program

Values = dict[str, Any]


class Unsupported(Exception):
    """This mode cannot express the program, so its values would prove nothing."""


@dataclass(frozen=True)
class Outcome:
    """What a run produced, on the CPU, each value under its name."""

    outputs: Values
    after: dict[int, torch.Tensor]  # the program's tensors after the call, by slot
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    stablehlo: str = ""


def reference(program: Program, wide: bool = False) -> Outcome:
    return _call(program, "cpu", wide=wide)


def lazy(program: Program, expected: Outcome, fullgraph: bool) -> Outcome:
    return _call(program, "xla")


def eager(program: Program, expected: Outcome, fullgraph: bool) -> Outcome:
    xla.use_eager_mode()
    return _call(program, "xla")


def compiled(program: Program, expected: Outcome, fullgraph: bool) -> Outcome:
    def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(fn, backend="openxla", fullgraph=fullgraph, dynamic=False)

    outcome = _call(program, "xla", wrap)
    if not xla.dynamo_graphs():
        note = "torch.compile handed XLA no graph, so this ran lazily"
        return replace(outcome, notes=(*outcome.notes, note))
    return outcome


def trace(program: Program, expected: Outcome, fullgraph: bool) -> Outcome:
    flat = _Flattened(program, expected)
    if xla.device_type() == "NEURON":
        import torch_neuronx

        traced = torch_neuronx.trace(flat.run, flat.inputs())
        return flat.outcome(traced(*flat.inputs()), "")
    # Traced on other values than it is replayed on, so an input frozen into the graph shows.
    shuffled = [t.flatten().roll(1).view_as(t) for t in flat.inputs()]
    replay, text = xla.trace(flat.run, shuffled)
    if xla.has_computed():
        raise Unsupported(
            "the function computes values while it is traced (a sync, .item(), a branch on data "
            "or a CPU fallback), and a trace would freeze them"
        )
    return flat.outcome(replay(*flat.inputs()), text, "a lazy trace, replayed as StableHLO")


def export(program: Program, expected: Outcome, fullgraph: bool) -> Outcome:
    flat = _Flattened(program, expected)

    class Exportable(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return flat.run(*tensors)

    try:
        exported = torch.export.export(Exportable(), flat.inputs(), strict=False)
    except Exception as error:
        why = str(error).strip().partition("\n")[0][:200]
        raise Unsupported(f"torch.export cannot capture the function: {why}") from error
    run, text = xla.lower(exported)
    return flat.outcome(run(*flat.inputs()), text)


RUNNERS = {"lazy": lazy, "eager": eager, "compile": compiled, "trace": trace, "export": export}


def _call(
    program: Program,
    device: str,
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda fn: fn,
    wide: bool = False,
) -> Outcome:
    roots = [slot.leaf(device, wide) for slot in program.slots]
    # An argument that was not a leaf may be written in place, which autograd forbids of a leaf.
    tensors = [t if s.is_leaf else t.clone() for t, s in zip(roots, program.slots, strict=True)]
    fn, args, kwargs = program.bind(tensors)
    outputs, notes = _named(wrap(fn)(*args, **kwargs))
    gradients = _backward(outputs, roots)
    if device == "xla":
        xla.sync()
    return Outcome(_on_cpu(outputs), _on_cpu(dict(enumerate(tensors))), _on_cpu(gradients), notes)


def _named(returned: Any) -> tuple[Values, tuple[str, ...]]:
    outputs, opaque = {}, []
    for path, leaf in leaves(returned, "output"):
        if leaf is None or isinstance(leaf, torch.Tensor | numbers.Number | str):
            outputs[path] = leaf
        elif hasattr(leaf, "__array__"):
            outputs[path] = torch.as_tensor(leaf)
        else:
            opaque.append(f"{path} is a {type(leaf).__name__} and was not compared")
    return outputs, tuple(opaque)


def _backward(outputs: Values, roots: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Gradients of a random weighting of the outputs: equal weights would hide misplaced values."""
    tracked = [t for t in outputs.values() if isinstance(t, torch.Tensor) and t.requires_grad]
    wanted = {slot: root for slot, root in enumerate(roots) if root.requires_grad}
    if tracked and wanted and all(root.grad is None for root in wanted.values()):
        generator = torch.Generator().manual_seed(0)
        # Multiples of 1/16, so that every dtype holds the same weights exactly.
        weights = [
            (torch.randint(8, 32, t.shape, generator=generator) / 16).to(t.dtype).to(t.device)
            for t in tracked
        ]
        torch.autograd.backward(tracked, weights)
    return {
        slot: torch.zeros(root.shape, dtype=root.dtype) if root.grad is None else root.grad
        for slot, root in wanted.items()
    }


def _on_cpu(values: dict[Any, Any]) -> dict[Any, Any]:
    return {k: v.detach().cpu() if isinstance(v, torch.Tensor) else v for k, v in values.items()}


class _Flattened:
    """The program as tracers want it: tensors in, tensors out, and no writes to its inputs.

    A tensor that the reference changed is copied first, and its last value is one more output.
    """

    def __init__(self, program: Program, expected: Outcome) -> None:
        self._program = program
        self._written = [
            position
            for position, slot in enumerate(program.slots)
            if not identical(slot.value, expected.after[position])
        ]
        self._names: list[str] = []
        self._constants: Values = {}
        self._notes: tuple[str, ...] = ()

    def inputs(self) -> tuple[torch.Tensor, ...]:
        return tuple(slot.value.clone() for slot in self._program.slots)

    def run(self, *given: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = [t.clone() if i in self._written else t for i, t in enumerate(given)]
        fn, args, kwargs = self._program.bind(tensors)
        outputs, self._notes = _named(fn(*args, **kwargs))
        self._names = [name for name, value in outputs.items() if isinstance(value, torch.Tensor)]
        flat = (*map(outputs.pop, self._names), *(tensors[slot] for slot in self._written))
        self._constants = outputs
        if not flat:
            raise Unsupported("the function returns no tensor, so there is no graph to keep")
        return flat

    def outcome(self, flat: Any, stablehlo: str, *notes: str) -> Outcome:
        values = [flat] if isinstance(flat, torch.Tensor) else list(flat)
        outputs = dict(zip(self._names, values, strict=False)) | self._constants
        after = dict(zip(self._written, values[len(self._names) :], strict=True))
        if any(slot.requires_grad for slot in self._program.slots):
            notes += ("inference only, so gradients were not checked",)
        return Outcome(_on_cpu(outputs), _on_cpu(after), {}, notes + self._notes, stablehlo)


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
