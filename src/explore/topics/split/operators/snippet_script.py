"""A failing snippet as a script of a few lines that needs only torch and torch-xla."""

import math
import textwrap
from dataclasses import replace

import torch

from explore.measure.reproducers import arrays
from explore.topics.split.operators.snippets import Snippet, Trial, counting
from explore.topics.split.reproducers import script_parts


def readable(snippet: Snippet) -> str:
    """The inputs and the function, as a reader wants to see them."""
    return "\n".join([*_inputs(snippet, ""), "", str(snippet)])


def _inputs(snippet: Snippet, move: str) -> list[str]:
    return [
        f"{name} = {_tensor(tensor)}{move}{'.requires_grad_()' if name in snippet.tracked else ''}"
        for name, tensor in snippet.inputs.items()
    ]


# As `check` weights the outputs.
_BACKWARD = """\
torch.manual_seed(0)
outputs = [t for t in outputs if getattr(t, "requires_grad", False)]
weights = [(torch.randint(8, 32, t.shape) / 16).to(t.dtype).to(device) for t in outputs]
torch.autograd.backward(outputs, weights)"""


def script(snippet: Snippet, trial: Trial, device_type: str) -> str:
    """Runs the snippet on the CPU and then on XLA, and fails as `trial` did."""
    case, names = trial.result.case, ", ".join(snippet.inputs)
    wrapper = script_parts.mode_wrapper(str(case["mode"]), device_type)
    on_cpu = script_parts.takes_cpu_tensors(str(case["mode"]), device_type)
    program = '(in_mode(program) if device == "xla" else program)' if wrapper else "program"
    gradients = [f"{name}.grad" for name in snippet.inputs if name in snippet.tracked]
    error = trial.result.metrics["max_abs"].value if "max_abs" in trial.result.metrics else 0
    # Half of the error that was seen, so that the script cannot fail by rounding alone.
    limits = f", rtol=0, atol={error / 2:.2g}" if 0 < error < math.inf else ""
    assertion = f"torch.testing.assert_close(actual, expected, equal_nan=True{limits})"
    if trial.symptom == "equal draws":  # on constant inputs, any variety comes from the draws
        inputs = {name: torch.full_like(t, t.min().item()) for name, t in snippet.inputs.items()}
        snippet = replace(snippet, inputs=inputs)
        assertion = "assert len(actual[0].unique()) > 1 or len(expected[0].unique()) == 1, actual"
    elif trial.result.verdict != "wrong":
        assertion = ""
    body = [
        *_inputs(snippet, "" if on_cpu else ".to(device)"),
        f"outputs = tree_leaves({program}({names}))",
        *([_BACKWARD] if gradients else []),
        f"results = [{', '.join(gradients) or f'*outputs, {names}'}]",
        "torch_xla.sync()",
        "return [torch.as_tensor(t).cpu() for t in results if t is not None]",
    ]
    opening = [
        script_parts.opening(bool(case["functionalization"]), device_type),
        "from torch.utils._pytree import tree_leaves",
        *(["torch_xla.experimental.eager_mode(True)"] if case["mode"] == "eager" else []),
        *(["torch_xla.device()  # before the first backward pass"] if gradients else []),
    ]
    parts = [
        "\n".join(opening),
        str(snippet),
        wrapper,
        "def run(device):\n" + textwrap.indent("\n".join(body), "    "),
        f'expected = run("cpu")\nactual = run("xla")\n{assertion}'.strip(),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _tensor(tensor: torch.Tensor) -> str:
    shape, typed = (
        list(tensor.shape),
        "" if tensor.dtype == torch.float32 else f".to({tensor.dtype})",
    )
    if tensor.numel() > 3 and tensor.is_floating_point():
        if torch.equal(tensor, counting(tensor.shape, tensor.dtype)):
            reshaped = f".reshape({shape})" if tensor.ndim > 1 else ""
            return f"torch.arange(1.0, {tensor.numel() + 1}){reshaped}{typed}"
        if len(values := tensor.unique()) == 1 and values.isfinite():
            return f"torch.full({shape}, {values.item()}){typed}"
    return arrays.listed(tensor, script_parts.expression)  # these values are PyTorch's own samples
