"""Live objects as the source that makes them again in a new process.

What is installed is imported. The user's own functions and classes are written out, with the
globals and the closure variables that they read, all at the top level of one script.
"""

import ast
import builtins
import contextlib
import functools
import keyword
import os
import re
import sys
from collections.abc import Callable, Container, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from explore import secrets
from explore.measure.nesting import leaves
from explore.measure.reproducers import syntax
from explore.measure.reproducers.literals import literal
from explore.measure.reproducers.origins import (
    closure_of,
    environment_assignment,
    home_of,
    is_installed,
    reads_environment,
    unwrapped,
)
from explore.measure.reproducers.tensors import MOST_VALUES

_MOST_DEFINITIONS = 60  # past these, the user's own modules are imported too
_USUAL_NAMES = {"numpy": "np", "torch.nn.functional": "F"}


class _Unwritable(Exception):
    pass


class Source:
    """The top of a script. `write(value)` gives an expression, and adds here what that needs.

    `str(source)` is the imports and definitions. Whatever could not be written, or may not come
    out the same, is named in `notes` and in a comment that stands first.
    """

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._imports: list[str] = []
        self._definitions: list[str] = []
        self._bound: dict[str, Any] = {}

    def __str__(self) -> str:
        notes = "\n".join(comment(note) for note in dict.fromkeys(self.notes))
        imports = sorted(set(self._imports), key=lambda line: (line.startswith("from"), line))
        spaced = [f"\n{text}\n" if "\n" in text else text for text in self._definitions]
        body = functools.reduce(_joined, spaced, "").strip("\n")
        return "\n\n".join(filter(None, [notes, "\n".join(imports), body]))

    def copy(self) -> "Source":
        other = Source()
        vars(other).update({name: held.copy() for name, held in vars(self).items()})
        return other

    def packages(self) -> list[str]:
        """The top-level packages that it imports, inside its functions too."""
        text = "\n".join([*self._imports, *self._definitions])
        return sorted(set(re.findall(r"(?m)^ *(?:import|from) (\w+)", text)))

    def write(self, value: Any) -> str:
        """An expression for `value`. It never raises: what it cannot write is in `notes`."""
        if text := self._attempt(lambda: self._expression(value)):
            return text
        if isinstance(value, functools.partial | MethodType):  # keep the parts that can be written
            return literal(value, self.write) or self._give_up(value, "value")
        variables = vars(sys.modules["__main__"])
        for name, held in list(variables.items()):
            if held is value and syntax.find_assigned(name, variables):
                return self._variable(name, value, variables)
        return self._give_up(value, "value")

    def _attempt(self, work: Callable[[], str]) -> str | None:
        """Run `work`, or undo its changes and return None. A user's object may raise anything."""
        before = self.copy()
        try:
            return work()
        except Exception:
            vars(self).update(vars(before))
            return None

    def _expression(self, value: Any) -> str:
        if (text := literal(value, self._expression)) is not None:
            return text
        for name, bound in self._bound.items():
            if bound is value:
                return name
        own_name = getattr(value, "__name__", None) or getattr(unwrapped(value), "__name__", "")
        if getattr(builtins, own_name, None) is value and own_name not in self._bound:
            return str(own_name)
        if not isinstance(value, ModuleType) and (home := home_of(value)) and is_installed(home):
            return f"{self._expression(sys.modules[home])}.{own_name}"
        wanted = _USUAL_NAMES.get(own_name, own_name.rpartition(".")[2])
        return self._define(self._free("function" if wanted == "<lambda>" else wanted), value)

    def _free(self, wanted: str, taken: Container[str] = ()) -> str:
        name = wanted if wanted.isidentifier() and not keyword.iskeyword(wanted) else "value"
        while name in self._bound or name in taken or hasattr(builtins, name):
            name += "_"
        return name

    def _variable(self, wanted: str, value: Any, variables: Mapping[str, Any]) -> str:
        """The name that one of the user's variables has in the script."""
        name = wanted
        while name in self._bound and self._bound[name] is not value:
            name += "_"
        if name in self._bound:
            return name

        def as_data() -> str:
            text = literal(value, self._expression)
            known = next((n for n, bound in self._bound.items() if bound is value), None)
            is_own = isinstance(value, FunctionType) and not is_installed(value.__module__ or "")
            if is_own and value.__name__ not in (wanted, "<lambda>"):
                known = self._expression(value)  # so that it keeps its own name
            if text is None and known is None:
                return self._define(name, value)
            is_shared = known and not isinstance(value, int | float | str | tuple | None)
            return self._assign(name, value, known if is_shared else text)

        def as_assigned() -> str:
            node = syntax.find_assigned(wanted, variables)
            if node is None or variables.get(wanted) is not value:
                raise _Unwritable
            self._bound[name] = value
            text = ast.unparse(self._linked(node, variables, {}))
            self.notes.append(
                f"{name} is made again by its assignment. Its random values, and any later "
                "change to it, are not carried over."
            )
            return self._assign(name, value, text)

        def from_environment() -> str:
            self._bound[name] = value
            text = ast.unparse(self._linked(reading, variables, {}))
            return self._assign(name, value, f"{text}  # from the environment, so not copied")

        if reading := _withheld(wanted, value, variables):
            return self._attempt(from_environment) or self._give_up(value, name)
        return self._attempt(as_data) or self._attempt(as_assigned) or self._give_up(value, name)

    def _assign(self, name: str, value: Any, text: str | None) -> str:
        if text == name:
            return name
        if self._bound.setdefault(name, value) is not value:  # one of its own parts took the name
            return self._assign(self._free(name), value, text)
        self._definitions.append(f"{name} = {text}")
        return name

    def _give_up(self, value: Any, wanted: str) -> str:
        name, what = self._free(wanted), type(value).__name__
        with contextlib.suppress(Exception):
            what += f" of shape {list(value.shape)} and dtype {value.dtype}"
            what += f" (over {MOST_VALUES} values, or an unusual layout)"
        if isinstance(value, FunctionType | type):
            what = f"{value.__qualname__}, whose source was not found"
        self.notes.append(f"INCOMPLETE: {name} cannot be written as source. Fill it in: {what}.")
        return self._assign(name, value, "...")

    def _define(self, name: str, value: Any) -> str:
        """Import a module, function or class under `name`, or write it out."""
        self._bound[name] = value
        if isinstance(value, ModuleType):
            self._import(value.__name__, None, name)
            return name
        home = home_of(value)
        if home and (is_installed(home) or len(self._definitions) > _MOST_DEFINITIONS):
            self._import(home, value.__name__, name)
        elif isinstance(value, type):
            self._class(name, value)
        else:
            self._function(name, value)
        return name

    def _import(self, module: str, member: str | None, name: str) -> None:
        line = f"from {module} import {member}" if member else f"import {module}"
        self._imports.append(line if name == (member or module) else f"{line} as {name}")
        self._note_own(module)

    def _note_own(self, module: str) -> None:
        if module in sys.modules and not is_installed(module):
            where = getattr(sys.modules[module], "__file__", None) or "no file"
            self.notes.append(f"It imports your module {module} ({where}), which is not included.")

    def _function(self, name: str, value: Any) -> None:
        fn = unwrapped(value)
        node = syntax.find_function(fn.__code__)
        if node is None or (fn is not value and not getattr(node, "decorator_list", None)):
            raise _Unwritable
        if fn is value and not isinstance(node, ast.Lambda):
            node.decorator_list = []  # `value` is the bare function, so none is applied again

        # A default was computed when the function was, from names that may be gone or changed.
        defaults: dict[str, Any] = {}
        keyword_only = [(fn.__kwdefaults__ or {}).get(arg.arg) for arg in node.args.kwonlyargs]
        slots: list[tuple[list[Any], Any]] = [
            (node.args.defaults, fn.__defaults__ or ()),
            (node.args.kw_defaults, keyword_only),
        ]
        for written, values in slots:
            for index, default in enumerate(values):
                is_kept = written[index] is None or isinstance(written[index], ast.Constant)
                if not is_kept and not reads_environment(written[index]):
                    written[index] = ast.Name(f"__default_{len(defaults)}__", ast.Load())
                    defaults[written[index].id] = default
        linked = self._linked(node, fn.__globals__, closure_of(fn), defaults)
        if isinstance(linked, ast.Lambda):
            self._assign(name, value, ast.unparse(linked))
        else:
            linked.name = name
            self._definitions.append(ast.unparse(linked))

    def _class(self, name: str, kind: type) -> None:
        methods = [member for member in vars(kind).values() if isinstance(member, FunctionType)]
        methods = [method for method in methods if syntax.find_function(method.__code__)]
        methods = [method for method in methods if method.__module__ == kind.__module__]
        variables = (
            unwrapped(methods[0]).__globals__ if methods else vars(sys.modules[kind.__module__])
        )
        if (node := syntax.find_class(kind, variables)) is None:
            raise _Unwritable
        closure = {base.__name__: base for base in kind.__bases__ if "<" in base.__qualname__}
        for method in methods:
            closure |= closure_of(unwrapped(method))
        linked = self._linked(node, variables, closure)
        linked.name = name
        self._definitions.append(ast.unparse(linked))

    def _linked(
        self,
        node: Any,
        variables: Mapping[str, Any],
        closure: Mapping[str, Any],
        inline: Mapping[str, Any] | None = None,
    ) -> Any:
        """`node`, with what it reads defined here, and renamed where a name was taken."""
        scope = {**variables, **closure}
        inline = dict(inline or {})
        node = _Lifted(scope, closure, inline).visit(node)
        names, outer = {}, syntax.outer_names(node)
        local = {getattr(n, "id", None) or getattr(n, "arg", "") for n in ast.walk(node)} - {*outer}
        for name in outer:
            if name in inline:
                names[name] = self.write(inline[name])
                if names[name] in local and not name.startswith("__default"):
                    names[name] = self._assign(
                        self._free(names[name], local), inline[name], names[name]
                    )
            elif name in scope:
                names[name] = self._variable(name, scope[name], variables)
            elif not hasattr(builtins, name) and name != "__class__":
                self.notes.append(f"{name} was not defined, or belongs to a function that ended.")
        for part in ast.walk(node):
            if isinstance(part, ast.Import | ast.ImportFrom):
                for alias in part.names:
                    self._note_own(getattr(part, "module", None) or alias.name)
            elif isinstance(part, ast.Attribute) and (module := _submodule(part, scope)):
                self._imports.append(f"import {module}")
        for part in ast.walk(node):
            if isinstance(part, ast.Name):
                part.id = names.get(part.id, part.id)
            elif isinstance(part, ast.arg):
                part.arg = names.get(part.arg, part.arg)
            elif isinstance(part, ast.Global):
                part.names = [names.get(name, name) for name in part.names]
        return node


class _Lifted(ast.NodeTransformer):
    """Makes a definition fit for the top level of a script that stands alone."""

    def __init__(
        self, scope: Mapping[str, Any], closure: Mapping[str, Any], inline: dict[str, Any]
    ) -> None:
        self._scope, self._closure, self._inline = scope, closure, inline

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.AST:
        return ast.Global(node.names) if set(node.names) <= set(self._closure) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """`helpers.scale`, of a module of the user's, becomes that member itself."""
        owner = self._scope.get(node.value.id) if isinstance(node.value, ast.Name) else None
        is_own = isinstance(owner, ModuleType) and not is_installed(owner.__name__)
        if not (is_own and isinstance(node.ctx, ast.Load) and hasattr(owner, node.attr)):
            return self.generic_visit(node)
        stand_in = f"__member_{len(self._inline)}__"
        self._inline[stand_in] = getattr(owner, node.attr)
        return ast.Name(stand_in, ast.Load())

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """An annotation that names what does not exist at run time becomes a string."""
        for field in ("annotation", "returns"):
            if annotation := getattr(node, field, None):
                names = syntax.outer_names(annotation)
                if not all(name in self._scope or hasattr(builtins, name) for name in names):
                    setattr(node, field, ast.Constant(ast.unparse(annotation)))
        return super().generic_visit(node)


def _withheld(name: str, value: Any, variables: Mapping[str, Any]) -> ast.expr | None:
    """The assignment of a global that holds text or numbers computed from the environment."""
    if variables.get(name) is not value or not (node := environment_assignment(name, variables)):
        return None
    if type(value) is dict and secrets.is_copy_of_environment(list(value.items())):
        return None  # `literal` writes such a copy, with the entries that were set afterwards
    plain = (str, bytes, int, float, os.PathLike)
    return node if any(isinstance(leaf, plain) for _, leaf in leaves(value)) else None


def _joined(above: str, below: str) -> str:
    return above + below if above.endswith("\n") and below.startswith("\n") else f"{above}\n{below}"


def comment(text: str) -> str:
    """Any text as comment lines, which cannot turn into code."""
    printable = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
    return "\n".join(f"# {line}".rstrip() for line in printable.split("\n"))


def _submodule(node: ast.Attribute, scope: Mapping[str, Any]) -> str | None:
    """`scipy.linalg`, if `node` is that: importing a package need not import its modules."""
    dotted = ast.unparse(node)
    root = dotted.partition(".")[0]
    is_itself = dotted in sys.modules and scope.get(root) is sys.modules.get(root)
    return dotted if is_itself and root not in ("torch", "numpy", "os") else None
