"""A parameters cell as typed parameters, read without executing any of it."""

import ast
import collections.abc
import contextlib
import enum
import io
import re
import tokenize
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

_TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (bool, int, float, str, list, tuple, dict, set, Path)},
    **{
        name: getattr(typing, name)
        for name in ("Any", "Literal", "Optional", "Union", "List", "Tuple", "Dict", "Set")
    },
    **{
        name: getattr(pydantic, name)
        for name in ("PositiveInt", "NonNegativeInt", "PositiveFloat", "NonNegativeFloat")
    },
    "Sequence": collections.abc.Sequence,
    "Mapping": collections.abc.Mapping,
}


class _Unknown(enum.Enum):  # unlike object(), it is itself again on a worker
    COMPUTED = enum.auto()


COMPUTED = _Unknown.COMPUTED  # the default of a parameter whose value is not a literal


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Any  # the type that values are checked against
    kind_text: str
    default: Any
    default_text: str
    help: str
    uses: frozenset[str]  # the names that its default is computed from
    is_annotated: bool


def declared_parameters(source: str) -> dict[str, Parameter]:
    """The cell's assignments. One with no annotation takes the type of its default."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # turn any IPython magics into Python, and try again
        from IPython.core.inputtransformer2 import TransformerManager

        source = TransformerManager().transform_cell(re.sub(r"^\s*%%.*", "", source))
        tree = ast.parse(source)
    comments = {
        token.start[0]: token.string.lstrip("# ").rstrip()
        for token in tokenize.generate_tokens(io.StringIO(source, newline=None).readline)
        if token.type == tokenize.COMMENT
    }
    found = {}
    for statement in tree.body:
        note = comments.get(statement.lineno) or comments.get(statement.end_lineno or 0, "")
        for name, annotation, value in _assignments(statement):
            default = _literal(value)
            kind = _type_of(default) if default is not COMPUTED else _type_of_arithmetic(value)
            kind_text = _type_text(kind)
            if annotation is not None:
                # An annotation that only the kernel could evaluate leaves the default's type.
                with contextlib.suppress(LookupError, TypeError, ValueError, SyntaxError):
                    kind, kind_text = _checkable(_evaluate(annotation)), ast.unparse(annotation)
            default_text = ast.unparse(value) if value else "(none)"
            uses = frozenset(n.id for n in ast.walk(value or ast.Pass()) if isinstance(n, ast.Name))
            found[name] = Parameter(
                name, kind, kind_text, default, default_text, note, uses, annotation is not None
            )
    return found


def _assignments(statement: ast.stmt) -> list[tuple[str, ast.expr | None, ast.expr | None]]:
    if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
        return [(statement.target.id, statement.annotation, statement.value)]
    if not isinstance(statement, ast.Assign):
        return []
    pairs: list[tuple[ast.expr, ast.expr]] = []
    for target in statement.targets:
        if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
            pairs += zip(target.elts, statement.value.elts, strict=False)
        else:
            pairs.append((target, statement.value))
    return [(target.id, None, value) for target, value in pairs if isinstance(target, ast.Name)]


def _literal(node: ast.expr | None) -> Any:
    match node:
        case ast.Call(
            ast.Name("Path") | ast.Attribute(attr="Path"), [ast.Constant(str() as text)], []
        ):
            return Path(text)
        case ast.expr():
            with contextlib.suppress(ValueError, TypeError):
                return ast.literal_eval(node)
    return COMPUTED


def _type_of(default: Any) -> Any:
    if isinstance(default, Path):
        return Path
    if isinstance(default, list | tuple | set):
        kinds = {_type_of(item) for item in default}
        item = float if kinds == {int, float} else kinds.pop() if len(kinds) == 1 else Any
        return type(default)[(item, ...) if isinstance(default, tuple) else item]  # type: ignore[index]
    return type(default) if isinstance(default, bool | int | float | str | dict) else Any


def with_fractions(kind: Any) -> Any:
    """A type that was inferred from a default, with a float allowed wherever it has an int."""
    if parts := typing.get_args(kind):
        return typing.get_origin(kind)[tuple(map(with_fractions, parts))]
    return int | float if kind is int else kind


def _type_of_arithmetic(node: ast.expr | None) -> Any:
    """The type of a default such as `2**20` or `1 / 3`, without working it out."""
    match node:
        case ast.Constant(number) if type(number) in (int, float):
            return type(number)
        case ast.UnaryOp(ast.USub(), operand):
            return _type_of_arithmetic(operand)
        case ast.BinOp(left, operator, right):
            kinds = {_type_of_arithmetic(left), _type_of_arithmetic(right)}
            inverse = isinstance(operator, ast.Pow) and isinstance(right, ast.UnaryOp)
            kinds |= {float} if inverse or isinstance(operator, ast.Div) else set()
            return Any if Any in kinds else float if float in kinds else int
    return Any


def _type_text(kind: Any) -> str:
    return (kind.__name__ if isinstance(kind, type) else str(kind)).replace("typing.", "")


def _checkable(kind: Any) -> Any:
    try:
        pydantic.TypeAdapter(kind)
    except Exception as error:
        raise TypeError(kind) from error
    return kind


def _evaluate(node: ast.expr) -> Any:
    """An annotation's type, built only from the names in `_TYPES`."""
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return _TYPES[name]
        case ast.Constant(str() as text):
            return _evaluate(ast.parse(text, mode="eval").body)
        case ast.Constant(value) if value is None or value is Ellipsis:
            return value
        case ast.BinOp(left, ast.BitOr(), right):
            return _evaluate(left) | _evaluate(right)
        case ast.Tuple(items):
            return tuple(map(_evaluate, items))
        case ast.Subscript(
            ast.Name("Annotated") | ast.Attribute(attr="Annotated"), ast.Tuple([inner, *_])
        ):
            return _evaluate(inner)
        case ast.Subscript(generic, inner):
            outer = _evaluate(generic)
            return outer[ast.literal_eval(inner) if outer is typing.Literal else _evaluate(inner)]
    raise TypeError(ast.unparse(node))
