"""Stepping through the graphs that `torch.compile` and `torch.export` hand to torch-xla.

Both rewrite a program before XLA sees it, so their ops are not those of a lazy run. Private calls,
seen on torch 2.9: `aot_autograd`, `_graph_module_flat_inputs` and `fx.traceback.current_meta`.
"""

import functools
import linecache
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.overrides import TorchFunctionMode

from explore.topics.split.locating.fault import Place
from explore.topics.split.program import Call, Program
from explore.topics.split.worker import modes, xla
from explore.topics.split.worker.stepping.source_lines import Places, is_users
from explore.topics.split.worker.stepping.stepper import Stepper


def step_exported(program: Program, stepper: Stepper) -> None:
    """Export and decompose the program as torch-xla does, and step through the result."""
    flat = modes.Flattened(program, modes.reference(program), on_xla=False, watcher=_Labeller)
    with fx.traceback.preserve_node_meta():
        exported = modes.exported_program(flat)
    exported = xla.decomposed(exported)
    inputs = exported._graph_module_flat_inputs(flat.inputs(), {})
    on_xla = [t.detach().to("xla") if torch.is_tensor(t) else t for t in inputs]
    _Interpreter(exported.graph_module, stepper, "forward").step_through(*on_xla)


def step_compiled(program: Program, stepper: Stepper) -> None:
    """Run the program under `torch.compile`, and step through each graph in place of XLA."""

    def compiler(phase: Literal["forward", "backward"]) -> Callable[..., Any]:
        return lambda graph, _: make_boxed_func(_Interpreter(graph, stepper, phase).step_through)

    backend = aot_autograd(fw_compiler=compiler("forward"), bw_compiler=compiler("backward"))
    roots, tensors = program.tensors("xla")
    compiled = functools.partial(torch.compile, backend=backend, dynamic=False)
    modes.with_gradients(program, roots, program.bind(tensors), {}, compiled)


class _Labeller(TorchFunctionMode):
    """Notes the module and the source line on each node, while `torch.export` traces a call."""

    def __init__(self, call: Call) -> None:
        self._places = Places(call)

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fx.traceback.current_meta["custom"] = {"place": self._places.from_stack()}
        return fn(*args, **(kwargs or {}))


class _Interpreter(fx.Interpreter):
    def __init__(
        self, graph: fx.GraphModule, stepper: Stepper, phase: Literal["forward", "backward"]
    ) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._stepper, self._phase = stepper, phase

    def step_through(self, *inputs: Any) -> Any:
        self._stepper.forget_tensors()  # what ran between two graphs was not watched
        with torch.no_grad(), self._stepper:
            return self.run(*inputs, enable_io_processing=False)

    def run_node(self, node: fx.Node) -> Any:
        place = node.meta.get("custom", {}).get("place") or _place_of(node)
        self._stepper.here = lambda: replace(place, phase=self._phase)
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if "device" in kwargs and self._stepper.mode == "export":  # it was traced on the CPU
            kwargs = {**kwargs, "device": torch.device("xla")}
        return super().call_function(target, args, kwargs)


def _place_of(node: fx.Node) -> Place:
    """From what `torch.compile` notes on a node."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    if not frames:
        return Place()
    filename, lineno = ([frame for frame in frames if is_users(frame[0])] or frames)[-1]
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    source, kind = list(modules.values())[-1] if modules else ("", "")
    # Such as "getattr(L['self'].blocks, '0').qkv", or "L['self']._modules['blocks']".
    names = re.findall(r"\w+", source)
    path = ".".join(name for name in names if name not in ("getattr", "_modules"))
    return Place(
        path.split(".", 2)[2] if path.count(".") > 1 else "",
        getattr(kind, "__name__", str(kind).rpartition(".")[2]),
        filename,
        int(lineno),
        linecache.getline(filename, int(lineno)).strip(),
    )
