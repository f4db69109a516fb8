"""A few steps as a script that needs only torch and torch-xla."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from explore.measure.reproducers.sources import Source
from explore.topics.split.locating.op_history import Ref, Step
from explore.topics.split.reproducers.script_parts import opening, random_tensor


def script(
    steps: Sequence[Step],
    shown: Sequence[Ref],
    *,
    functionalization: bool,
    device_type: str,
    tolerances: tuple[float, float],
    values: Mapping[Ref, torch.Tensor],
) -> tuple[str, Mapping[str, Any]]:
    """Run `steps` on XLA and on the CPU, and compare the tensors `shown`.

    An input has its `values`, or else random ones. `tolerances` are rtol and atol. With the
    script comes its data.
    """
    names: dict[Ref, str] = {}
    body, source = [], Source()

    def name(ref: Ref) -> str:
        return names.setdefault(ref, f"t{len(names)}")

    for step in steps:
        if step.kind == "sync":
            body += ['if device == "xla":', "    torch_xla.sync()"]
            continue
        for ref in step.inputs:
            if ref not in names:
                moved = ".to(device)" if ref.on_xla else ""
                made = (
                    f"{source.write(values[ref])}.clone()" if ref in values else random_tensor(ref)
                )
                body.append(f"{name(ref)} = {made}{moved}")
        arguments = [_source(value, names) for value in step.args]
        arguments += [f"{key}={_source(value, names)}" for key, value in step.kwargs.items()]
        call = f"torch.ops.{step.op}({', '.join(arguments)})"
        if any(step.made):
            targets = ", ".join(name(ref) if ref else "_" for ref in step.made)
            is_list = "List" in str(step.op._schema.returns[0].type)
            call = f"{f'[{targets}]' if is_list else targets} = {call}"
        body.append(call)
    returned = ", ".join(names[ref] for ref in shown if ref in names)

    indented = "\n".join(f"    {line}" for line in body)
    definitions = str(source).replace("import torch\n", "", 1)
    limits = "rtol={:.2g}, atol={:.2g}, equal_nan=True".format(*tolerances)
    text = f"""\
{opening(functionalization, device_type)}
{definitions}
def run(device):
    torch.manual_seed(0)
{indented}
    return [t.cpu() for t in [{returned}]]

expected = run("cpu")
actual = run("xla")
torch.testing.assert_close(actual, expected, {limits})
"""
    return text, source.data


def _source(value: Any, names: Mapping[Ref, str]) -> str:
    if isinstance(value, Ref):
        return names[value]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_source(item, names) for item in value)}]"
    if isinstance(value, torch.device):
        return "device" if value.type == "xla" else f'"{value}"'
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)
