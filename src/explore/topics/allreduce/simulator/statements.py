"""Statements and declarations. Threads that branch away wait, masked off, until paths meet."""

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import numpy as np
from pycparser import c_ast

from explore.topics.allreduce.findings import NotModelled, StepLimit
from explore.topics.allreduce.simulator.block import Block
from explore.topics.allreduce.simulator.expressions import Expressions, Value, Variable
from explore.topics.allreduce.simulator.memory import Buffer, Pointer
from explore.topics.allreduce.simulator.parsing import SHARED, Program
from explore.topics.allreduce.simulator.values import LONG, Array, Number, Type, binary


class Interpreter(Expressions):
    def __init__(self, program: Program, block: Block, max_steps: int) -> None:
        super().__init__(program, block)
        self._steps_left = self._max_steps = max_steps
        self._nobody = np.zeros(block.size, bool)
        self._jumped: dict[type, Array] = {}  # who took each open `break` and `continue`
        self._calls: list[tuple[Any, Variable | None]] = []  # each helper, and its result
        self._shared: dict[int, Buffer] = {}  # one for each declaration, however often it is met

    def execute(self, node: Any) -> None:
        block = self.block
        if node is None or not block.active.any():
            return
        self.locate(node)
        self._steps_left -= 1
        if self._steps_left < 0:
            raise StepLimit(f"Still running at the limit of {self._max_steps:,} steps")
        match node:
            case c_ast.Compound():
                with self._scope():
                    for statement in node.block_items or ():
                        self.execute(statement)
            case c_ast.Decl():
                self._declare(node)
            case c_ast.DeclList():
                for declaration in node.decls:
                    self._declare(declaration)
            case c_ast.Typedef() if SHARED not in node.quals:
                self.names[node.name] = self.resolve(node.type)
            case c_ast.If():
                test, entered = self.number(node.cond), block.active
                self.branch(test, True, lambda: self.execute(node.iftrue))
                through, block.active = block.active, entered
                self.branch(test, False, lambda: self.execute(node.iffalse))
                block.active = block.active | through
            case c_ast.For() | c_ast.While() | c_ast.DoWhile():
                with self._scope(), self._landing(c_ast.Break):
                    self._loop(node)
            case c_ast.Switch(stmt=c_ast.Compound()):
                with self._scope(), self._landing(c_ast.Break):
                    self._switch(self._decided(node.cond), node.stmt.block_items or [])
            case c_ast.Break() | c_ast.Continue() if type(node) in self._jumped:
                self._jumped[type(node)] = self._jumped[type(node)] | self._leave()
            case c_ast.Return():
                self._return(node)
            case c_ast.EmptyStatement():
                pass
            case _:
                self.evaluate(node)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents

    @contextlib.contextmanager
    def _landing(self, jump: type) -> Iterator[None]:
        """Threads that take this kind of jump inside become active again at the end."""
        outer = self._jumped.get(jump)
        self._jumped[jump] = self._nobody
        yield
        self.block.active = self.block.active | self._jumped.pop(jump)
        if outer is not None:
            self._jumped[jump] = outer

    def _leave(self) -> Array:
        self.block.require_defined(self.block.doubt, "decides a jump")
        leaving, self.block.active = self.block.active, self._nobody
        return leaving

    def _decided(self, node: Any) -> Number:
        """A loop's or a switch's test, which cannot be followed both ways."""
        test = self.number(node)
        self.locate(node)
        sure = self.block.require_defined(test.origin, "decides a loop or a switch")
        return Number(np.where(sure, test.data, np.zeros_like(test.data)))

    def _loop(self, node: Any) -> None:
        block, finished = self.block, self._nobody
        self.execute(getattr(node, "init", None))
        skip_test = isinstance(node, c_ast.DoWhile)
        while block.active.any():
            if node.cond is not None and not skip_test:
                staying = self._decided(node.cond).data != 0
                finished, block.active = finished | block.active & ~staying, block.active & staying
            with self._landing(c_ast.Continue):
                self.execute(node.stmt)
            self.execute(getattr(node, "next", None))
            skip_test = False
        block.active = finished

    def _switch(self, value: Number, labels: list[Any]) -> None:
        if not all(isinstance(label, c_ast.Case | c_ast.Default) for label in labels):
            raise NotModelled("a statement before a switch's first case")
        block, unmatched, entering = self.block, self.block.active, {}
        for label in labels:
            if isinstance(label, c_ast.Case):
                entering[label] = unmatched & binary("==", value, self.number(label.expr)).data
                unmatched = unmatched & ~entering[label]
        block.active = self._nobody
        for label in labels:
            block.active = block.active | entering.get(label, unmatched)
            for statement in label.stmts or ():
                self.execute(statement)
        if len(entering) == len(labels):  # there is no default
            block.active = block.active | unmatched

    def _return(self, node: Any) -> None:
        value = None if node.expr is None else self.evaluate(node.expr)
        if not self._calls:
            self.block.exited = self.block.exited | self._leave()
            return
        if result := self._calls[-1][1]:
            self.store(result, value)
        self._leave()

    def call_helper(self, function: Any, arguments: list[Value]) -> Value:
        name, listed = function.decl.name, parameters(function)
        if function is self.program.kernel or any(function is f for f, _ in self._calls):
            raise NotModelled(f"recursion into `{name}`")
        if len(listed) != len(arguments):
            raise NotModelled(f"`{name}` with {len(arguments)} arguments")
        block, returns = self.block, function.decl.type.type
        caller = self.names, self._jumped, block.active, block.line
        self.names, self._jumped = ChainMap({}, self.names.maps[-1]), {}
        for parameter, argument in zip(listed, arguments, strict=True):
            self.store(self.define(parameter.name, parameter.type), argument)
        void = getattr(returns.type, "names", None) == ["void"]
        result = None if void else self.define(f"the result of {name}", returns)
        self._calls.append((function, result))
        self.execute(function.body)
        self._calls.pop()
        self.names, self._jumped, block.active, block.line = caller
        return self.load(result) if result else None

    def define(self, name: str, declared: Any) -> Variable:
        """A private number or pointer. As a parameter, an array is a pointer."""
        declared = self.resolve(declared)
        points = isinstance(declared, c_ast.PtrDecl | c_ast.ArrayDecl)
        dtype = self.scalar_type(declared.type if points else declared)
        cell = Buffer(self.block, name, LONG if points else dtype, 1, "private")
        self.names[name] = variable = Variable(Pointer(cell, self.zero), dtype if points else None)
        return variable

    def _declare(self, node: Any) -> None:
        declared, shared = self.resolve(node.type), SHARED in node.quals
        points = isinstance(declared, c_ast.PtrDecl)
        lasting = "static" in node.storage or len(self.names.maps) == 1
        if other := set(node.storage) - {"static", "register"}:
            raise NotModelled(f"an `{other.pop()}` variable")
        if lasting and (points or not (shared or "const" in node.quals)):
            raise NotModelled("a global or static variable")
        if shared and (self.program.target == "cuda" if points else node.init is not None):
            raise NotModelled("a shared pointer, or shared memory with an initial value")
        if points or not (shared or isinstance(declared, c_ast.ArrayDecl)):
            variable = self.define(node.name, declared)
            if node.init is not None:
                self.store(variable, self.evaluate(node.init))
            return

        listed = getattr(node.init, "exprs", None)
        shape, dtype = self._array_type(declared, listed)
        space = "shared" if shared else "private"
        buffer = Buffer(self.block, node.name, dtype, math.prod(shape), space)
        if shared:
            buffer = self._shared.setdefault(id(node), buffer)
        start = Pointer(buffer, self.zero, shape[1:])
        self.names[node.name] = start if shape else Variable(start)
        if node.init is not None:
            if listed is None or len(shape) > 1 or len(listed) > shape[0]:
                raise NotModelled("an initializer that is not a flat list of the array's length")
            buffer.origin[:] = 0  # the elements that are not listed are zero
            for index, item in enumerate(listed):
                buffer.store(self.block.uniform(index, LONG), self.number(item).to(dtype))

    def _array_type(self, declared: Any, listed: list[Any] | None) -> tuple[tuple[int, ...], Type]:
        shape = []
        while isinstance(declared, c_ast.ArrayDecl):
            if declared.dim is None:
                if not listed:
                    raise NotModelled("an array with no length")
                shape.append(len(listed))
            else:
                length = self.number(declared.dim).to(LONG)
                lengths = length.data[self.block.require_defined(length.origin, "is a length")]
                if len(set(lengths.tolist())) != 1 or lengths[0] < 1:
                    raise NotModelled("an array whose length is not one positive number")
                shape.append(int(lengths[0]))
            declared = self.resolve(declared.type)
        return tuple(shape), self.scalar_type(declared)


def parameters(function: Any) -> list[Any]:
    return [parameter for parameter in function.decl.type.args or () if parameter.name]
