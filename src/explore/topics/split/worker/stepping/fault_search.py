"""One `locate`, inside its own process: step through the program, and describe what was found.

`torch.compile` and `torch.export` rewrite a program before XLA sees it, so their ops are not those
of a lazy run. Private calls, seen on torch 2.9: `aot_autograd`, `_graph_module_flat_inputs` and
`fx.traceback.current_meta`.
"""

import contextlib
import functools
import linecache
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from explore.errors import one_line
from explore.results import Case, Result
from explore.topics.split.cases import ONLY_XLA_ACCEPTS, Settings
from explore.topics.split.fault import Fault, Place, Search, Suspect
from explore.topics.split.program import Call, Program
from explore.topics.split.worker import judging, modes, training, xla
from explore.topics.split.worker.operands import mapped, tensors_of
from explore.topics.split.worker.stepping import writes
from explore.topics.split.worker.stepping.history import Finding, Ref, Step
from explore.topics.split.worker.stepping.replay import Replay
from explore.topics.split.worker.stepping.source_lines import Places, is_users
from explore.topics.split.worker.stepping.stepper import Found, Stepper

_WHOLES = ("einsum", "max_pool2d", "max_pool3d")


def search(
    program: Program, whole: Result, settings: Settings, how: Search
) -> tuple[list[Suspect], str]:
    """The faults that bear on `whole`, the verdict on the program, and what to tell the user.

    That verdict has called any large error wrong. Its excuse is looked for only if no op is wrong.
    """
    flag, mode = bool(whole.case["functionalization"]), str(whole.case["mode"])
    xla.configure(flag, settings.device_type)
    if settings.prepare:
        settings.prepare()
    if whole.detail.startswith(ONLY_XLA_ACCEPTS):
        refused = _refused_line(program)
        return ([(refused, {})], "") if refused else ([], _why_none(Stepper(how), whole))
    stepper = _step_through(program, mode, how, whole.verdict in ("error", "crash"))
    findings = stepper.findings
    if whole.verdict == "wrong" and stepper.is_searching:
        case = Case(whole.check, whole.case, whole.backend)
        prepared = replace(settings, prepare=None)
        whole, _ = judging.against(program, modes.reference(program), case, prepared, shared=True)
        whole = replace(whole, verdict="measured") if whole.verdict == "pass" else whole
    line = stepper.raising_line if whole.detail.endswith(stepper.cut_short) else None
    if whole.verdict == "wrong" and mode == "lazy" and stepper.is_searching:
        line = writes.misdirected_write(program)
    known = {(f.step.place.filename, f.step.place.lineno) for f in findings}
    lines = [line] if line and (line.filename, line.lineno) not in known else []
    # A loss of precision is a fault only if the result as a whole suffers from it.
    if not (findings or lines) and stepper.least_precise and whole.verdict == "wrong":
        findings = [stepper.least_precise]
    if whole.verdict == "pass" or not (findings or lines):
        return [], _why_none(stepper, whole)
    suspects = [f.suspect(stepper.history, flag) for f in findings]
    remark = f"The list may be incomplete. The run could not go on past {stepper.cut_short}"
    suspects += [(fault, {}) for fault in lines]
    return suspects, remark if how.go_on and stepper.cut_short else ""


def _why_none(stepper: Stepper, whole: Result) -> str:
    if stepper.findings:
        step = stepper.findings[0].step
        return (
            f"The result is right on these inputs. {step.op.name()} ({step.place._where()}) "
            "departs from the CPU, but moves no output or gradient further than rounding does."
        )
    text = f"No single op is wrong: of {stepper.ops:,} run on XLA, each matches the CPU to rounding"
    if stepper.uncompared:
        text += f", except that {', '.join(stepper.uncompared)} could not be compared"
    if whole.verdict in ("pass", "measured"):
        return f"{text}."
    if whole.verdict != "wrong":
        return f"{text}. Yet the run as a whole ends in {whole.verdict}: {whole.detail}"
    suspects = "how the ops are fused, and for code that depends on the device"
    if whole.case["mode"] == "compile":
        suspects = f"writes to tensors that were made outside their graph, at {suspects}"
    return f"{text}. Yet the result as a whole is wrong ({whole.detail}). Look at {suspects}."


def behind_an_excuse(program: Program, mode: str, deadline: float) -> str:
    """Why an excused difference may be a fault all the same, or nothing if each op is right.

    Rounding that has added up, or has tipped a maximum or a ReLU, can move a result as far as a
    wrong op does. One op by itself leaves no such room.
    """
    xla.use_eager_mode(False)
    if mode == "trace":  # which has no backward pass
        frozen = tuple(replace(slot, requires_grad=False) for slot in program.slots)
        program = replace(program, slots=frozen)
    stepper = _step_through(program, mode, Search(deadline=deadline), may_raise=True)
    if not stepper.findings:
        return stepper.cut_short and f"its ops cannot be judged one by one ({stepper.cut_short})"
    op = stepper.findings[0].step.op
    return f"{op.name()} is wrong, as split.locate shows, but the result alone does not tell"


def first_op(program: Program, mode: str, flag: bool) -> str:
    """The name of the first op that is plainly wrong, and wrong by itself too; or else nothing."""
    with contextlib.suppress(Exception):
        stepper = _step_through(program, mode, Search(), may_raise=False)
        fault, scripts = stepper.findings[0].suspect(stepper.history, flag)
        if not scripts or any(judging.run_script(*s)[0] == "wrong" for s in scripts.items()):
            return fault.op
    return ""


def _refused_line(program: Program) -> Fault | None:
    places = Places((run := modes.Run(program, "cpu")).call)
    try:
        with training.cpu_as_xla(set()):
            run.with_gradients()
    except Exception as error:
        return places.of_error(error, "the CPU refuses this call, and XLA accepts it:")
    return None


def _step_through(program: Program, mode: str, search: Search, may_raise: bool) -> Stepper:
    stepper = Stepper(search)
    try:
        left = {"compile": _compiled, "export": _exported}.get(mode, _lazily)(program, stepper)
        stepper.finish(tensors_of(vars(left) if isinstance(left, modes.Outcome) else left))
    except Exception as error:  # `Found`, what the program has made of it, or an op's own
        if stepper.raised and stepper.raised[0] in (error, error.__cause__, error.__context__):
            stepper.note(stepper.raised[1])
        if not stepper.findings and not may_raise:
            raise
        stepper.cut_short = "" if isinstance(error, Found) else one_line(error)
    return stepper


def _lazily(program: Program, stepper: Stepper) -> modes.Outcome:
    places = Places((run := modes.Run(program, "xla")).call)
    stepper.here = places.here
    try:
        with stepper, _Wholes(stepper):
            return run.with_gradients()
    except Exception as error:
        if stepper.is_searching and not (stepper.raised and stepper.raised[0] is error):
            stepper.raising_line = places.of_error(error, "only XLA raises")
        raise


def _exported(program: Program, stepper: Stepper) -> Any:
    """Export and decompose the program as torch-xla does, and step through the result."""
    flat = modes.Flattened(program, modes.reference(program), on_xla=False, watcher=_Labeller)
    with fx.traceback.preserve_node_meta():
        exported = modes.exported_program(flat)
    exported = xla.decomposed(exported)
    inputs = exported._graph_module_flat_inputs(flat.inputs(), {})
    on_xla = [t.detach().to("xla") if torch.is_tensor(t) else t for t in inputs]
    with stepper:
        return _Interpreter(exported.graph_module, stepper, "export").step_through(*on_xla)


def _compiled(program: Program, stepper: Stepper) -> modes.Outcome:
    """Step through each graph of `torch.compile` in place of XLA, and the ops between them."""

    def compiler(phase: str) -> Callable[..., Any]:
        return lambda graph, _: make_boxed_func(_Interpreter(graph, stepper, phase).step_through)

    backend = aot_autograd(fw_compiler=compiler("forward"), bw_compiler=compiler("backward"))
    compiled = functools.partial(torch.compile, backend=backend, dynamic=False)
    stepper.here = Places((run := modes.Run(program, "xla", compiled)).call).here
    with stepper:
        return run.with_gradients()


class _Wholes(TorchFunctionMode):
    """Compares each call that torch-xla lowers without the dispatcher as a whole.

    The stepper sees no op of theirs, forward or backward, that the CPU could repeat. Nor does it
    see a backward op that is missing, so those are reported here too.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(fn, "__name__", "")
        ops = self._stepper.ops
        returned = fn(*args, **kwargs)
        node = getattr(returned, "grad_fn", None)
        if node and torch.is_grad_enabled() and self._stepper.ops > ops:
            self._watch_gradient(self._stepper.history[-1], node)
        if name not in _WHOLES or not xla.is_xla(returned) or not self._stepper.is_searching:
            return returned
        self._stepper.ops += 1
        op, operands = getattr(torch.ops.aten, name).default, tensors_of((args, kwargs))
        step = Step("make", op, place=self._stepper.here(), position=self._stepper.ops)
        with _disable_current_modes():  # the cast is the one that autocast has made
            values = [xla.read(tensor).to(returned.dtype) for tensor in operands]

        def forward(*tensors: Tensor) -> Any:
            given = iter(tensors)  # in order, so that a tensor that is given twice counts twice
            placed, named = mapped(lambda _: next(given), (args, kwargs), only=Tensor)
            return fn(*placed, **named)

        def backward(gradient: Tensor, *tensors: Tensor) -> Any:
            leaves = [tensor.detach().requires_grad_() for tensor in tensors]
            with torch.enable_grad():
                return torch.autograd.grad(forward(*leaves), leaves, gradient)

        def after_backward(results: Any, gradients: Any) -> Any:
            with _disable_current_modes():
                given = [xla.read(gradients[0]), *values]
            return self._mended(step.in_backward(), backward, given, list(results))

        if type(returned.grad_fn).__name__ == "CppFunction":  # or else it is made of other ops
            returned.grad_fn.register_hook(after_backward)
        if not (right := self._mended(step, forward, values, [returned])):
            return returned
        return right[0] + (returned - returned.detach())

    def _watch_gradient(self, step: Step, node: Any) -> None:
        """Report `step` once a gradient gets to its result, if autograd has not recorded it.

        Autograd knows a composite op only by its parts, and a kernel for the whole hides those.
        """
        name, has_kernel = step.op.name(), torch._C._dispatch_has_kernel_for_dispatch_key
        has_backward = has_kernel(name, "Autograd") or has_kernel(name, "AutogradXLA")
        if has_kernel(name, "CompositeImplicitAutograd") and not has_backward:
            lost = "its derivative is lost, since XLA's kernel has no backward"
            finding = Finding(step.in_backward(), lost, is_repeatable=False)
            node.register_prehook(lambda _: self._stepper.report(finding))

    def _mended(self, step: Step, fn: Any, values: list[Tensor], results: list[Any]) -> Any:
        """Report `results` if they are not those of `fn`, and return right ones to go on with."""
        with _disable_current_modes(), torch.autocast("cpu", enabled=False):
            replay = Replay(fn, values, {}, {id(value): value for value in values})
            differences = replay.differences(mapped(xla.read, results, only=Tensor))
            step.args = list(map(Ref, values))
            for mismatch in differences.values():
                self._stepper.report(Finding(step, *mismatch, is_repeatable=False))
            if all(mismatch.excess for mismatch in differences.values()):
                return None
            pairs = zip(replay.expected or (), results, strict=False)
            return tuple(None if own is None else right.to("xla") for right, own in pairs)


class _Labeller(TorchFunctionMode):
    """Notes the module and the source line on each node, while `torch.export` traces a call."""

    def __init__(self, call: Call) -> None:
        self._places = Places(call)

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fx.traceback.current_meta["custom"] = {"place": self._places.from_stack()}
        return fn(*args, **(kwargs or {}))


class _Interpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, stepper: Stepper, kind: str) -> None:
        """`kind` is "export", or else the phase of a compiled graph."""
        super().__init__(graph)
        self.extra_traceback = False
        self._stepper, self._kind = stepper, kind

    def step_through(self, *inputs: Any) -> Any:
        with torch.no_grad():
            return self.run(*inputs, enable_io_processing=False)

    def run_node(self, node: fx.Node) -> Any:
        place = node.meta.get("custom", {}).get("place") or _place_of(node)
        if self._kind == "backward":
            place = replace(place, phase="backward")
        with mock.patch.object(self._stepper, "here", lambda: place):
            return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if "device" in kwargs and self._kind == "export":  # it was traced on the CPU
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
