"""One launch: bind the kernel's arguments, run it, and see what reached the output."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycparser import c_ast

from explore.topics.allreduce.findings import NotModelled, Simulation, StepLimit
from explore.topics.allreduce.simulator.block import Block
from explore.topics.allreduce.simulator.expressions import Variable
from explore.topics.allreduce.simulator.memory import UNWRITTEN, Buffer, Pointer
from explore.topics.allreduce.simulator.parsing import AXES, SHARED, at_line, parse
from explore.topics.allreduce.simulator.statements import Interpreter, parameters
from explore.topics.allreduce.simulator.values import FLOAT, INT, UINT, Number


@np.errstate(all="ignore")
def launch(
    source: str, target: str, data: NDArray[np.float32], lanes: int, max_steps: int
) -> Simulation:
    """Run one block of (d3, d2, d1) threads on `data`, which is [1, d1, d2, d3]."""
    _, d1, d2, d3 = data.shape
    block = Block((d3, d2, d1), lanes)
    try:
        machine = Interpreter(parse(source, target), block, max_steps)
        output = _run(machine, data)
    except (NotModelled, StepLimit, RecursionError) as error:
        where = at_line(source, block.line) if block.line else ""
        if isinstance(error, StepLimit):
            raise StepLimit(f"{error}{where}") from None
        what = "nesting this deep" if isinstance(error, RecursionError) else error
        raise NotModelled(f"The simulator does not model {what}{where}") from None
    _inspect(output, machine.program.kernel.coord.line)
    return Simulation(
        np.where(output.origin == 0, output.data, np.float32("nan")).reshape(1, d1, d2),
        tuple(block.hazards.values()),
        block.barriers,
        block.warp_barriers,
        block.shuffles,
        tuple(block.trace),
    )


def _run(machine: Interpreter, data: NDArray[np.float32]) -> Buffer:
    program, block = machine.program, machine.block
    machine.names.update({name: block.launch["threadIdx"][i].to(INT) for name, i in AXES.items()})
    if program.target == "cuda":
        machine.names.update(block.launch, warpSize=block.uniform(block.lanes, INT))
    for declaration in program.declarations:
        machine.execute(declaration)

    machine.names = machine.names.new_child()
    machine.locate(program.kernel)
    arrays: list[Variable] = []
    for parameter in parameters(program.kernel):
        declared, attribute = parameter.type, None
        if program.target == "metal" and isinstance(declared, c_ast.ArrayDecl):
            declared, attribute = declared.type, declared.dim
        if isinstance(attribute, c_ast.ID):
            machine.names[parameter.name] = _metal_input(machine, attribute.name, declared)
            continue
        match attribute:
            case None:
                pass
            case c_ast.FuncCall(name=c_ast.ID(name="buffer"), args=c_ast.ExprList(exprs=[slot])):
                if machine.number(slot).data[0] != len(arrays):
                    raise NotModelled("buffers that are not numbered 0 and 1, in that order")
            case _:
                raise NotModelled(f"the attribute of `{parameter.name}`")
        arrays.append(machine.define(parameter.name, declared))
        if arrays[-1].pointee is None or SHARED in parameter.quals:
            raise NotModelled(
                f"the argument `{parameter.name}`, which is no array in global memory"
            )
    if len(arrays) != 2:
        raise NotModelled("a kernel whose arguments are not the input and the output")

    given, output = (
        Buffer(block, variable.cell.buffer.name, FLOAT, size, "global")
        for variable, size in zip(arrays, (data.size, data[..., 0].size), strict=True)
    )
    given.data[:], given.origin[:] = data.ravel(), 0
    for variable, buffer in zip(arrays, (given, output), strict=True):
        machine.store(variable, Pointer(buffer, machine.zero))
    machine.execute(program.kernel.body)
    return output


def _metal_input(
    machine: Interpreter, attribute: str, declared: Any
) -> Number | tuple[Number, ...]:
    block = machine.block
    vectors = {
        "thread_position_in_threadgroup": "threadIdx",
        "thread_position_in_grid": "threadIdx",
        "threadgroup_position_in_grid": "blockIdx",
        "threads_per_threadgroup": "blockDim",
    }
    numbers = {
        "thread_index_in_threadgroup": block.threads,
        "thread_index_in_simdgroup": block.lane,
        "simdgroup_index_in_threadgroup": block.warp,
        "threads_per_simdgroup": block.uniform(block.lanes, UINT).data,
    }
    if attribute in vectors and getattr(declared.type, "names", None) == ["uint3"]:
        return block.launch[vectors[attribute]]
    if attribute in vectors and block.launch["blockDim"][0].data[0] == len(block.threads):
        # A scalar stands for x, where the block has no other axis.
        return block.launch[vectors[attribute]][0].to(machine.scalar_type(declared))
    if attribute in numbers:
        return Number(numbers[attribute]).to(machine.scalar_type(declared))
    raise NotModelled(f"this use of [[{attribute}]]")


def _inspect(output: Buffer, kernel_line: int) -> None:
    block, history = output.block, output.history
    assert history
    for index in np.flatnonzero(output.origin).tolist():
        element = f"{output.name}[{index}]"
        if output.origin[index] == UNWRITTEN:
            block.report("undefined", f"no thread writes {element}", line=kernel_line)
        else:
            stored = block.lines[history.written[index]]
            block.blame(output.origin[index], f"reaches {element}", stored)
