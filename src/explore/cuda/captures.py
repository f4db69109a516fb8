"""`capture`: every kernel that a program launches runs on the simulator, and gets a verdict."""

import contextlib
import importlib.util
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from explore import host, validate
from explore.cuda import arguments, checks, launcher, private_apis, triton_kernels
from explore.cuda.launcher import MAX_CONFIGS, MAX_STEPS, Call, Search
from explore.cuda.private_apis import Tuning
from explore.errors import InputError
from explore.results import Case, Result, Results
from explore.results.cases import case_key
from explore.words import clauses, dtype_name

_PLUMBING = ("explore.cuda.", "triton.", "contextlib")


class Captured:
    """What `capture` has seen so far."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[Result, Tuning, int]] = {}
        self._variants: dict[str, list[Any]] = {}  # the kernels that have one name

    @property
    def results(self) -> Results:
        """A `cuda/hazards` for each kernel, configuration and shape of launch."""
        return Results(
            replace(
                result,
                detail=clauses(result.detail, tuning),
                metrics={**result.metrics, "launches": launches},  # type: ignore[dict-item]
            )
            for result, tuning, launches in self._seen.values()
        )

    def add(self, call: Call | str, outcome: Search | InputError) -> None:
        """Of launches that are alike, the first is kept, or the first that does not pass."""
        case = self._case(call)
        result, tuning, launches = self._seen.get(key := case_key(case.values), (None, None, 0))
        is_fine = isinstance(outcome, Search) and not outcome.hazards
        if not result or not tuning or (result.verdict == "pass" and not is_fine):
            result, tuning = _judge(case, call, outcome), getattr(call, "tuning", Tuning())
            result = replace(result, detail=f"{result.detail}; launched on {_launch_site()}")
        self._seen[key] = result, tuning, launches + 1

    def _case(self, call: Call | str) -> Case:
        if isinstance(call, str):
            unknown = dict.fromkeys(["config", "grid", "arrays"], "any")
            return Case("cuda/hazards", {"kernel": call, **unknown}, "simulator")
        shapes = (f"{dtype_name(a.dtype)}{list(a.shape)}" for a in arguments.arrays_in(call.values))
        config = call.triton.config if call.triton else f"block={call.grid.block}"
        code = call.triton.compiled.src.fn.cache_key if call.triton else call.kernel.ptx
        values: dict[str, Any] = {"kernel": call.kernel.name, "config": config}
        values |= {"grid": call.grid.blocks, "arrays": ", ".join(shapes)}
        variants = self._variants.setdefault(call.kernel.name, [])
        if code not in variants:
            variants.append(code)
        if number := variants.index(code):
            values["variant"] = number + 1
        return Case("cuda/hazards", values, "simulator")


def _judge(case: Case, call: Call | str, outcome: Search | InputError) -> Result:
    if isinstance(outcome, InputError):
        return checks.unfinished(case, outcome, "" if isinstance(call, str) else call.kernel.source)
    assert isinstance(call, Call)
    return checks.judge_search(case, call, outcome)


def _launch_site() -> str:
    """The innermost line that is not Triton's or ours, nor in a subclass of Triton's autotuner."""
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__", "").startswith(_PLUMBING) or triton_kernels.is_triton(
        frame.f_locals.get("self")
    ):
        frame = frame.f_back
    return f"line {frame.f_lineno} of {triton_kernels.file_name(frame.f_code)}"


@contextlib.contextmanager
def recording() -> Iterator[Captured]:
    """Collect the launches that are simulated, and pretend nothing."""
    captured = Captured()
    launcher.listeners.append(captured.add)
    try:
        yield captured
    finally:
        launcher.listeners.remove(captured.add)


@contextlib.contextmanager
def capture(*, max_configs: int = MAX_CONFIGS, max_steps: int = MAX_STEPS) -> Iterator[Captured]:
    """Run a program as if it had an H100, and check each kernel that it launches for hazards.

    Triton's launches and `cuda.launch` go to the simulator, and write their outputs. One that
    cannot be simulated raises its reason. The value of the `with` has the attribute `results`.

    A tensor is on the GPU if the program puts it there, or if it was made before the capture.
    What `torch.empty` and its like return is undefined until it is written.

    Args:
        max_configs: How many of an autotuner's configurations are checked for each shape of launch.
        max_steps: The instructions that the simulator issues for a block before it gives up.
    """
    from explore.cuda import pretend_gpu

    validate.whole_number("max_configs", max_configs, 1)
    validate.whole_number("max_steps", max_steps, 1)

    def launch(function: Any, args: Any, grid: Any, **given: Any) -> Any:
        def extents(named: Any) -> list[int]:
            """Triton takes a tensor for a number."""
            return [operator.index(size) for size in (grid(named) if callable(grid) else grid)]

        with launcher.telling(function.__name__):
            pretend_gpu.require_pretence(function.__name__)
        call = launcher.prepare(function, args, extents, None, 0, max_steps=max_steps, **given)
        with private_apis.real_tensors():
            for parameter, value in zip(call.kernel.parameters, call.values, strict=True):
                pretend_gpu.require_reach(call.kernel.name, parameter.name, value)
        launcher.run(call)
        return call.triton and call.triton.compiled

    with contextlib.ExitStack() as stack:
        if not host.simulation.is_pretending:
            stack.enter_context(pretend_gpu.pretending())
        if importlib.util.find_spec("triton"):
            triton_kernels.require_compiler()
            stack.enter_context(private_apis.h100_driver())
            interception = private_apis.Interception(launch, launcher.specialize, max_configs)
            stack.enter_context(interception.installed())
        yield stack.enter_context(recording())


class Anywhere:
    """A user's function of tensors, for a checker to call. It gets a simulated GPU if it needs one.

    That shows when it fails on tensors in the CPU's memory. It is then called again, in a capture.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.needs_gpu = fn, False

    def __call__(self, *args: Any) -> Any:
        if not args[0].is_cpu:
            return self.fn(*args)
        triton_kernels.require_compiler()
        failure = None
        if not self.needs_gpu:
            restore = arguments.snapshot(args)
            try:
                return self.fn(*args)
            except Exception as error:
                failure = error
            restore()
        with capture() as captured:
            returned = self.fn(*args)
        self.needs_gpu |= bool(captured.results)
        if failure and not self.needs_gpu and args[0].numel():
            raise failure  # it was not for want of a GPU, since it launches nothing
        return returned

    def as_in_its_calls(self) -> contextlib.AbstractContextManager[Any]:
        """For the backward pass."""
        return capture() if self.needs_gpu else contextlib.nullcontext()


def with_launches(examine: Callable[..., Result], *args: Any) -> Result:
    """The result of `examine(*args)`, with the label and the hazards of what it had simulated."""
    with recording() as captured:
        result = examine(*args)
    if captured.results:
        result = replace(result, evidence="simulated")
    for launch in captured.results.where(lambda each: each.verdict != "pass")[:1]:
        detail = f"In {launch.case['kernel']}: {launch.detail}"
        if launch.verdict != "hazard" or result.verdict in ("pass", "measured"):
            result = replace(result, verdict=launch.verdict, cause=launch.cause)
        else:
            detail = f"{result.detail.rstrip('.')}. {detail}"
        result = replace(result, detail=detail, artifacts=launch.artifacts | result.artifacts)
    return result
