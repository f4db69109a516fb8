"""Live objects as the source that makes them again in a new process.

What is installed is imported. The user's own functions and classes are written out, with the
globals and the closure variables that they read, all at the top level of one script.
"""

import ast
import builtins
import contextlib
import copy
import functools
import itertools
import keyword
import re
import sys
from collections.abc import Callable, Container, Mapping
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from explore.measure.reproducers import arrays, modules, origins, paths
from explore.measure.reproducers.literals import MOST_VALUES, arguments, literal
from explore.measure.reproducers.modules import is_module
from explore.measure.reproducers.origins import closure_of, home_of, is_installed, unwrapped

_MOST_DEFINITIONS = 60  # functions and classes; past these, the user's own modules are imported too
_MOST_LISTED = 4 * MOST_VALUES  # in all the arrays of one script
_MOST_SAVED_BYTES = 256 * 2**20
_MOST_WEIGHTS = 64  # tensors; a larger model is better made again by its assignment
_USUAL_NAMES = {"numpy": "np", "torch.nn.functional": "F"}
_STANDS_IN = (
    "Large arrays, weights and outside paths are left out, so this may fail in another way or not "
    "at all.\nIn the notebook, `save_reproducer` writes the real ones beside the script."
)


class _Unwritable(Exception):
    pass


class Source:
    """The top of a script. `write(value)` gives an expression, and adds here what that needs.

    `str(source)` is the imports and definitions. Whatever could not be written, or may not come
    out the same, is named in `notes` and in a comment that stands first. `data` is what the script
    reads with `saved`. With `new_weights` it reads none, and a module's constructor is called
    where that seems possible. That is a guess, so such a script has to be tried.
    """

    def __init__(self, new_weights: bool = False) -> None:
        self._new_weights = new_weights
        self.notes: list[str] = []
        self.data: dict[str, Any] = {}
        self._listed: list[int] = []  # the size of each array whose values were written
        self._imports: list[str] = []
        self._definitions: list[str] = []
        self._bound: dict[str, Any] = {}

    def __str__(self) -> str:
        notes = "\n".join(comment(note) for note in dict.fromkeys(self.notes))
        imports = sorted(set(self._imports), key=lambda line: (line.startswith("from"), line))
        runs = itertools.groupby(self._definitions, lambda text: "\n" in text)
        body = [("\n\n" if is_long else "\n").join(run) for is_long, run in runs]
        return "\n\n".join(filter(None, [notes, "\n".join(imports), *body]))

    def copy(self) -> "Source":
        other = Source()
        vars(other).update({name: copy.copy(held) for name, held in vars(self).items()})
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
            if held is value and origins.find_assigned(name, variables):
                return self._variable(name, value, variables)
        return self._give_up(value, "value")

    def saved(self, value: Any, stand_in: str | None = None) -> str:
        """An expression for an array or a text that stays out of the script.

        Without the data file it gives `stand_in`. If there is none, the script then stops.
        """
        self.notes.append(_STANDS_IN)
        held = sum(each.nbytes for each in self.data.values())
        if held + getattr(value, "nbytes", 0) > _MOST_SAVED_BYTES:
            self.notes.append(f"INCOMPLETE: its data is over {_MOST_SAVED_BYTES >> 20} MiB.")
            return stand_in or "..."
        name, self.data[name] = arrays.to_save(value)
        return f"{self._helper(arrays.SAVED)}({name!r}{f', {stand_in}' if stand_in else ''})"

    def _helper(self, definition: str) -> str:
        """The name of one of our own functions, which is defined at its first use."""
        wanted = definition.removeprefix("def ").partition("(")[0]
        name = next((name for name, bound in self._bound.items() if bound is definition), None)
        if name is None:
            self._bound[name := self._free(wanted)] = definition
            self._definitions.append(definition.replace(wanted, name, 1))
        return name

    def _attempt(self, work: Callable[[], str]) -> str | None:
        """Run `work`, or undo its changes and return None. A user's object may raise anything."""
        before = self.copy()
        try:
            return work()
        except Exception:
            vars(self).update(vars(before))
            return None

    def _expression(self, value: Any) -> str:
        if (text := self._literal(value)) is not None:
            return text
        for name, bound in self._bound.items():
            if bound is value:
                return name
        if paths.is_in(value):
            return self._define(self._free("path"), value)
        is_torchs = is_module(value) or _is_optimizer(value)
        if arrays.is_array(value) or is_torchs or origins.is_own_object(value):
            return self._define(self._free(type(value).__name__.lower()), value)
        own_name = getattr(value, "__name__", None) or getattr(unwrapped(value), "__name__", "")
        if getattr(builtins, own_name, None) is value and own_name not in self._bound:
            return str(own_name)
        if not isinstance(value, ModuleType) and (home := home_of(value)) and is_installed(home):
            return f"{self._expression(sys.modules[home])}.{own_name}"
        wanted = _USUAL_NAMES.get(own_name, own_name.rpartition(".")[2])
        return self._define(self._free("function" if wanted == "<lambda>" else wanted), value)

    def _literal(self, value: Any) -> str | None:
        if paths.is_in(value):
            return None
        if isinstance(value, PurePath):
            return f"{self._expression(Path)}({str(value)!r})"
        if type(value) is list and (table := arrays.of_numbers(value)).size > MOST_VALUES:
            return f"{self._array(table)}.tolist()"
        return literal(value, self._expression)

    def _free(self, wanted: str, taken: Container[str] = ()) -> str:
        stem = wanted if wanted.isidentifier() and not keyword.iskeyword(wanted) else "value"
        name, count = stem, 1
        while name in self._bound or name in taken or hasattr(builtins, name):
            name = f"{stem}_{(count := count + 1)}"
        return name

    def _variable(self, wanted: str, value: Any, variables: Mapping[str, Any]) -> str:
        """The name that one of the user's variables has in the script."""
        name = wanted
        while name in self._bound and self._bound[name] is not value:
            name += "_"
        if name in self._bound:
            return name

        def as_data() -> str:
            text = self._literal(value)
            known = next((n for n, bound in self._bound.items() if bound is value), None)
            is_own = isinstance(value, FunctionType) and not is_installed(value.__module__ or "")
            if is_own and value.__name__ not in (wanted, "<lambda>"):
                known = self._expression(value)  # so that it keeps its own name
            if text is None and known is None:
                return self._define(name, value)
            is_shared = known and not isinstance(value, int | float | str | tuple | None)
            return self._assign(name, value, known if is_shared else text)

        def as_assigned() -> str:
            node = origins.find_assigned(wanted, variables)
            if node is None or variables.get(wanted) is not value:
                raise _Unwritable
            self._bound[name] = value
            text = ast.unparse(self._linked(node, variables, {}))
            self.notes.append(
                f"{name} is made again by its assignment. Its random values, and any later "
                "change to it, are not carried over."
            )
            return self._assign(name, value, text)

        is_large = is_module(value) and len(list(value.parameters())) > _MOST_WEIGHTS
        by_assignment = is_large or origins.is_own_object(value) or _is_optimizer(value)
        ways = [as_assigned, as_data] if by_assignment else [as_data, as_assigned]
        return next(filter(None, map(self._attempt, ways)), None) or self._give_up(value, name)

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
        if isinstance(value, FunctionType | type):
            what = f"{value.__qualname__}, whose source was not found"
        self.notes.append(f"INCOMPLETE: {name} cannot be written as source. Fill it in: {what}.")
        return self._assign(name, value, "...")

    def _define(self, name: str, value: Any) -> str:
        """Import `value` under `name`, or write it out."""
        self._bound[name] = value
        if isinstance(value, ModuleType):
            self._import(value.__name__, None, name)
            return name
        if paths.is_in(value):
            return self._assign(name, value, self._path(value))
        if arrays.is_array(value):
            return self._assign(name, value, self._array(value))
        if is_module(value) and (member := origins.installed_as(value)):
            self._import(type(value).__module__, member, name)
            return name
        if is_module(value):
            return self._assign(name, value, self._module(value))
        if _is_optimizer(value):
            groups = self._expression(value.param_groups)
            self._assign(name, value, f"{self._expression(type(value))}({groups})")
            for weight, state in value.state.items():
                line = f"{name}.state[{self._expression(weight)}] = {self._expression(state)}"
                self._definitions.append(line)
            return name
        if origins.is_own_object(value):
            self._assign(name, value, f"object.__new__({self._expression(type(value))})")
            state = arguments((), vars(value), self._expression)
            self._definitions.append(f"vars({name}).update({state})")
            return name
        home = home_of(value)
        written = sum(isinstance(each, FunctionType | type) for each in self._bound.values())
        if home and (is_installed(home) or written > _MOST_DEFINITIONS):
            self._import(home, value.__name__, name)
        elif isinstance(value, type):
            self._class(name, value)
        else:
            self._function(name, value)
        return name

    def _path(self, value: str | PurePath) -> str:
        whole = str(value)
        is_one_path = paths.is_absolute(value) and ":" not in whole
        text = str(
            literal((paths.shortened if is_one_path else paths.shortened_in)(whole), self.write)
        )
        if not (is_one_path and paths.is_nearby(whole)):
            text = self.saved(whole, text)
        return text if isinstance(value, str) else f"{self._expression(Path)}({text})"

    def _array(self, value: Any) -> str:
        write, count = self._expression, arrays.size(value)
        if (base := arrays.base_of(value)) is not None:
            return arrays.view(value, base, write)
        is_weight = type(value).__name__ == "Parameter" and count
        if is_weight or count > MOST_VALUES or sum(self._listed, count) > _MOST_LISTED:
            self._seed(sys.modules["torch"] if arrays.is_tensor(value) else np)
            made = arrays.random_like(value, write)
            made = made if self._new_weights else self.saved(value, made)
        else:
            self._listed.append(count)
            made = arrays.listed(value, write)
        return arrays.placed(made, value, write)

    def _seed(self, library: ModuleType) -> None:
        line = f"{self._expression(library)}.{'random.seed' if library is np else 'manual_seed'}(0)"
        if line not in self._definitions:
            self._definitions.append(line)

    def _module(self, module: Any) -> str:
        self._variable("torch", sys.modules["torch"], {})  # `assemble` reads it by that name
        if module._forward_hooks or module._forward_pre_hooks:
            self.notes.append(f"The hooks of a {type(module).__name__} are not carried over.")
        if self._new_weights and (call := modules.constructed(module, self.write)):
            self._seed(sys.modules["torch"])
            return call
        given = modules.parts(module, self.write)
        return f"{self._helper(modules.ASSEMBLE)}({given})"

    def _import(self, module: str, member: str | None, name: str) -> None:
        line = f"from {module} import {member}" if member else f"import {module}"
        self._imports.append(line if name == (member or module) else f"{line} as {name}")
        self._note_own(module)

    def _note_own(self, module: str) -> None:
        if module in sys.modules and not is_installed(module):
            self.notes.append(f"It imports your module {module}, which is not included.")

    def _function(self, name: str, value: Any) -> None:
        fn = unwrapped(value)
        node = origins.find_function(fn.__code__)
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
                if not is_kept:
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
        methods = [method for method in methods if origins.find_function(method.__code__)]
        methods = [method for method in methods if method.__module__ == kind.__module__]
        variables = (
            unwrapped(methods[0]).__globals__ if methods else vars(sys.modules[kind.__module__])
        )
        if (node := origins.find_class(kind, variables)) is None:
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
        node = origins.Lifted(scope, closure, inline).visit(node)
        names, outer = {}, origins.outer_names(node)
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
            elif isinstance(part, ast.Attribute) and (module := origins.submodule(part, scope)):
                self._imports.append(f"import {module}")
            elif isinstance(part, ast.Name):  # after the attributes that start with it
                part.id = names.get(part.id, part.id)
            elif isinstance(part, ast.arg):
                part.arg = names.get(part.arg, part.arg)
            elif isinstance(part, ast.Global):
                part.names = [names.get(name, name) for name in part.names]
        return node


def _is_optimizer(value: Any) -> bool:
    """One of torch's own, which its groups and its state describe in full."""
    return type(value).__module__.startswith("torch.optim.") and hasattr(value, "param_groups")


def comment(text: str) -> str:
    """Any text as comment lines, which cannot turn into code."""
    text = paths.shortened_in(text)
    printable = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
    return "\n".join(f"# {line}".rstrip() for line in printable.split("\n"))
