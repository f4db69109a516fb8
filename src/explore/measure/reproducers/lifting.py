"""Rewriting a definition so that it can stand at the top level of a script."""

import ast
import builtins
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from explore.measure.reproducers import origins, paths
from explore.measure.reproducers.origins import is_installed


class Lifted(ast.NodeTransformer):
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
        return self._inlined(getattr(owner, node.attr))

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return self._inlined(node.value) if paths.is_in(node.value) else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        parts = map(self.visit, node.values)
        return ast.JoinedStr(
            [ast.FormattedValue(part, -1) if isinstance(part, ast.Name) else part for part in parts]
        )

    def _inlined(self, value: Any) -> ast.Name:
        self._inline[stand_in := f"__member_{len(self._inline)}__"] = value
        return ast.Name(stand_in, ast.Load())

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """An annotation that names what does not exist at run time becomes a string."""
        for field in ("annotation", "returns"):
            if annotation := getattr(node, field, None):
                names = origins.outer_names(annotation)
                if not all(name in self._scope or hasattr(builtins, name) for name in names):
                    setattr(node, field, ast.Constant(ast.unparse(annotation)))
        return super().generic_visit(node)


def submodule(node: ast.Attribute, scope: Mapping[str, Any]) -> str | None:
    """`scipy.linalg`, if `node` is that: importing a package need not import its modules."""
    dotted = ast.unparse(node)
    root = dotted.partition(".")[0]
    is_itself = dotted in sys.modules and scope.get(root) is sys.modules.get(root)
    return dotted if is_itself and root not in ("torch", "numpy", "os") else None
