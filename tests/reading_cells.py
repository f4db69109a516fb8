"""What a notebook's cells do with names, found without running them."""

import ast
import dis
import importlib
from collections import defaultdict
from types import CodeType

from IPython.core.inputtransformer2 import TransformerManager


def parse(cell):
    return ast.parse(TransformerManager().transform_cell(cell))


def private_names(cells):
    """The names of explore that no `__all__` lists, and any attribute with one underscore."""
    nodes = [node for cell in cells for node in ast.walk(parse(cell))]
    imported, used = {}, set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
            if isinstance(node, ast.ImportFrom):
                imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
            elif alias.asname:
                imported[alias.asname] = alias.name
            else:
                imported[alias.name.partition(".")[0]] = alias.name.partition(".")[0]
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    for node in attributes:
        root, _, rest = ast.unparse(node).partition(".")
        if root in imported and node not in inner:
            used.add(f"{imported[root]}.{rest.partition('(')[0].partition('[')[0]}")
    ours = [name for name in {*used, *imported.values()} if name.startswith("explore.")]
    hidden = {node.attr for node in attributes if node.attr[0] == "_" != node.attr[1:2]}
    return sorted({*hidden, *filter(None, map(_private_part, ours))})


def _private_part(dotted):
    """Modules lead to a name, which the last of them has to list."""
    module, parts = importlib.import_module("explore"), dotted.split(".")
    for end in range(2, len(parts) + 1):
        path = ".".join(parts[:end])
        if parts[end - 1] in getattr(module, "__all__", ()):
            return None
        try:
            module = importlib.import_module(path)
        except ModuleNotFoundError:
            return path
    return None if hasattr(module, "__all__") else dotted


def rebound_names(cells):
    """The globals that several cells bind, and that some cell reads without having just bound."""
    binders, needed = defaultdict(set), set()
    for index, cell in enumerate(cells):
        bound, origin = set(), index
        for step in dis.get_instructions(compile(parse(cell), "cell", "exec")):
            if step.opname in ("STORE_NAME", "STORE_GLOBAL", "DELETE_NAME"):
                binders[step.argval].add(origin)
                bound.add(step.argval)
            elif step.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
                needed |= {step.argval} - bound
            elif isinstance(step.argval, CodeType):
                # A function or a class reads its globals later, when any cell may have run.
                is_at_once = step.argval.co_name.startswith("<")
                needed |= _globals_read(step.argval) - (bound if is_at_once else set())
            # To import the same thing again changes nothing.
            origin = step.argval if step.opname in ("IMPORT_NAME", "IMPORT_FROM") else index
    return sorted(name for name in needed if len(binders[name]) > 1)


def _globals_read(code):
    names = {s.argval for s in dis.get_instructions(code) if s.opname == "LOAD_GLOBAL"}
    return names.union(*(_globals_read(c) for c in code.co_consts if isinstance(c, CodeType)))
