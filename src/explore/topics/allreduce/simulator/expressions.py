"""Names, types and expressions, evaluated for all active threads at once."""

import inspect
import math
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from pycparser import c_ast

from explore.topics.allreduce.findings import NotModelled
from explore.topics.allreduce.simulator import values
from explore.topics.allreduce.simulator.block import Block
from explore.topics.allreduce.simulator.intrinsics import INTRINSICS
from explore.topics.allreduce.simulator.memory import Buffer, Pointer
from explore.topics.allreduce.simulator.parsing import Program
from explore.topics.allreduce.simulator.values import BOOL, INT, LONG, ULONG, Number, Type, either

T = TypeVar("T")
Value = Number | Pointer | None  # None is what a void function returns


@dataclass
class Variable:
    """Something that can be assigned to. A pointer variable's cell holds its offset."""

    cell: Pointer
    pointee: Type | None = None
    target: Buffer | None = None


class Expressions:
    """`names` holds a Variable, an array's Pointer, a typedef's node, or a built-in's value."""

    def __init__(self, program: Program, block: Block) -> None:
        self.program, self.block = program, block
        self.names: ChainMap[str, Any] = ChainMap()
        self.zero = block.uniform(0, LONG)
        self._constants: dict[str, Number] = {}

    def call_helper(self, function: Any, arguments: list[Value]) -> Value:
        raise NotImplementedError

    def evaluate(self, node: Any) -> Value:
        match node:
            case c_ast.Constant():
                if node.value not in self._constants:
                    self._constants[node.value] = self.block.uniform(values.literal(node.value))
                return self._constants[node.value]
            case c_ast.BinaryOp(op="&&" | "||"):
                return self._short_circuit(node)
            case c_ast.BinaryOp():
                return self._binary(node.op, self.evaluate(node.left), self.evaluate(node.right))
            case c_ast.Cast():
                return self._cast(node.to_type.type, self.evaluate(node.expr))
            case c_ast.StructRef(name=c_ast.ID(), type=".", field=c_ast.ID(name="x" | "y" | "z")):
                if type(vector := self.look_up(node.name.name)) is tuple:
                    return Number(*vector["xyz".index(node.field.name)])
            case c_ast.ID():
                if isinstance(named := self.look_up(node.name), Variable):
                    return self.load(named)
                if isinstance(named, Number | Pointer):
                    return named
                raise NotModelled(f"`{node.name}` as a value")
            case c_ast.ArrayRef() | c_ast.UnaryOp(op="*"):
                at = self._address(node)
                return at._replace(inner=at.inner[1:]) if at.inner else at.buffer.load(at.offset)
            case c_ast.Assignment():
                value, variable = self.evaluate(node.rvalue), self._variable(node.lvalue)
                if node.op != "=":
                    value = self._binary(node.op[:-1], self.load(variable), value)
                return self.store(variable, value)
            case c_ast.FuncCall():
                return self._call(node)
            case c_ast.UnaryOp():
                return self._unary(node)
            case c_ast.TernaryOp():
                return self._choose(node)
            case c_ast.ExprList():
                return [self.evaluate(part) for part in node.exprs][-1]
        raise NotModelled("a struct, a vector or another expression of this kind")

    def number(self, node: Any) -> Number:
        return as_number(self.evaluate(node))

    def look_up(self, name: str) -> Any:
        for scope in self.names.maps:
            if name in scope:
                return scope[name]
        raise NotModelled(f"the undeclared name `{name}`")

    def resolve(self, node: Any) -> Any:
        """A declared type, with a typedef's name replaced by its meaning."""
        words = getattr(node.type, "names", []) if isinstance(node, c_ast.TypeDecl) else []
        return self.names[words[0]] if len(words) == 1 and words[0] in self.names else node

    def scalar_type(self, node: Any) -> Type:
        match self.resolve(node):
            case c_ast.TypeDecl(type=c_ast.IdentifierType(names=words)):
                return values.named_type(words)
        raise NotModelled("a type that is not a number, an array of them or a pointer to one")

    def load(self, variable: Variable) -> Number | Pointer:
        value = variable.cell.buffer.load(variable.cell.offset)
        if variable.pointee is None:
            return value
        if variable.target is None:
            raise NotModelled("a pointer that was never set")
        return Pointer(variable.target, value)

    def store(self, variable: Variable, value: Value) -> Value:
        buffer, offset, _ = variable.cell
        if variable.pointee is None:
            value = as_number(value).to(buffer.data.dtype)
            buffer.store(offset, value)
            return value
        pointer = _as_pointer(value, variable.pointee)
        if variable.target not in (None, pointer.buffer):
            raise NotModelled("a pointer that moves from one array to another")
        variable.target = pointer.buffer
        buffer.store(offset, pointer.offset)
        return pointer

    def branch(self, test: Number, side: bool, run: Callable[[], T]) -> T | None:
        """Run for the threads where `test` is `side`, and leave those that are still active.

        A thread whose test is undefined takes both sides, and all that it stores is undefined.
        """
        block, outer_doubt = self.block, self.block.doubt
        chosen = (test.data != 0) == side
        if test.origin is not None:
            chosen |= test.origin != 0
        block.active, block.doubt = block.active & chosen, either(outer_doubt, test.origin)
        result = run() if block.active.any() else None
        block.doubt = outer_doubt
        return result

    def _only_where(self, test: Number, side: bool, node: Any) -> Number | None:
        entered = self.block.active
        result = self.branch(test, side, lambda: self.number(node))
        self.block.active = entered
        return result

    def _short_circuit(self, node: Any) -> Number:
        left, goes_on = self.number(node.left).to(BOOL), node.op == "&&"
        if (right := self._only_where(left, goes_on, node.right)) is None:
            return left
        needed = None if right.origin is None else right.origin * (left.data == goes_on)
        return values.binary(node.op, left, Number(right.data, needed))

    def _choose(self, node: Any) -> Number:
        test = self.number(node.cond).to(BOOL)
        yes, no = (
            self._only_where(test, side, arm) or self._unevaluated(arm)
            for side, arm in ((True, node.iftrue), (False, node.iffalse))
        )
        dtype = values.common_type(yes.data.dtype, no.data.dtype)
        origins = (0 if arm.origin is None else arm.origin for arm in (yes, no))
        origin = either(test.origin, np.where(test.data, *origins))
        return Number(np.where(test.data, yes.to(dtype).data, no.to(dtype).data), origin)

    def _unevaluated(self, node: Any) -> Number:
        """An expression for its type alone: with no thread active, it touches nothing."""
        entered, self.block.active = self.block.active, np.zeros_like(self.block.active)
        value = self.number(node)
        self.block.active = entered
        return value

    def _binary(self, op: str, left: Value, right: Value) -> Value:
        if op == "+" and isinstance(right, Pointer):
            left, right = right, left
        if isinstance(left, Pointer) and op in ("+", "-"):
            if (step := as_number(right)).data.dtype.kind == "f":
                raise NotModelled("an index that is not an integer")
            step = step.to(LONG)
            if left.inner:
                step = Number(step.data * math.prod(left.inner), step.origin)
            return Pointer(left.buffer, values.binary(op, left.offset, step), left.inner)
        second = as_number(right)
        result = values.binary(op, as_number(left), second)
        if (lacking := values.without_result(op, second, result)) is None:
            return result
        origin = self.block.undefined(lacking, lambda t: f"computes `{op} {second.data[t]}`")
        return Number(result.data, either(result.origin, origin))

    def _unary(self, node: Any) -> Value:
        if node.op in ("+", "-", "~", "!"):
            return values.unary(node.op, self.number(node.expr))
        if node.op in ("++", "--", "p++", "p--"):
            before = self.load(variable := self._variable(node.expr))
            one = self.block.uniform(1, INT)
            after = self.store(variable, self._binary(node.op[-1], before, one))
            return before if node.op[0] == "p" else after
        if node.op == "&" and (variable := self._variable(node.expr)).pointee is None:
            return variable.cell
        if node.op == "sizeof" and isinstance(node.expr, c_ast.Typename):
            return self.block.uniform(self.scalar_type(node.expr.type).itemsize, ULONG)
        raise NotModelled(f"this use of `{node.op}`")

    def _cast(self, to: Any, value: Value) -> Value:
        match self.resolve(to):
            case c_ast.PtrDecl(type=pointee):
                return _as_pointer(value, self.scalar_type(pointee))
            case c_ast.TypeDecl(type=c_ast.IdentifierType(names=["void"])):
                return None
        return as_number(value).to(self.scalar_type(to))

    def _address(self, node: Any) -> Pointer:
        if isinstance(node, c_ast.ArrayRef):
            at = self._binary("+", self.evaluate(node.name), self.evaluate(node.subscript))
        else:
            at = self.evaluate(node.expr)
        if not isinstance(at, Pointer):
            raise NotModelled("indexing something that is not an array")
        self.locate(node)
        return at

    def _variable(self, node: Any) -> Variable:
        match node:
            case c_ast.ID() if isinstance(named := self.look_up(node.name), Variable):
                return named
            case c_ast.ArrayRef() | c_ast.UnaryOp(op="*") if not (at := self._address(node)).inner:
                return Variable(at)
        raise NotModelled("changing or pointing at something that is not a number variable")

    def _call(self, node: Any) -> Value:
        name = node.name.name
        arguments = [self.evaluate(argument) for argument in node.args or ()]
        self.locate(node)
        if name in self.program.helpers:
            return self.call_helper(self.program.helpers[name], arguments)
        if (intrinsic := INTRINSICS[self.program.target].get(name)) is None:
            raise NotModelled(f"the function `{name}`")
        try:
            return intrinsic(self.block, *map(as_number, arguments))
        except TypeError:
            try:
                inspect.signature(intrinsic).bind(self.block, *arguments)
            except TypeError:
                raise NotModelled(f"`{name}` with {len(arguments)} arguments") from None
            raise

    def locate(self, node: Any) -> None:
        if node.coord:
            self.block.line = node.coord.line


def as_number(value: Value) -> Number:
    if not isinstance(value, Number):
        raise NotModelled(f"{'a pointer' if value else 'a void value'} where a number belongs")
    return value


def _as_pointer(value: Value, pointee: Type) -> Pointer:
    if not isinstance(value, Pointer) or value.buffer.data.dtype != pointee:
        raise NotModelled("a pointer to anything but an array of its own type")
    return Pointer(value.buffer, value.offset)
