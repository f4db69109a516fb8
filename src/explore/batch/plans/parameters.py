"""Parameters: their types, read from a cell without executing any of it, and their values."""

import ast
import contextlib
import functools
import io
import itertools
import json
import math
import re
import tokenize
import typing
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic
import yaml

from explore.errors import InputError
from explore.results.cases import json_value

_NAMED_TYPES = {
    typing: ("Any", "Literal", "Optional", "Union", "List", "Tuple", "Dict", "Set"),
    pydantic: ("PositiveInt", "NonNegativeInt", "PositiveFloat", "NonNegativeFloat"),
}
_CLASSES = (bool, int, float, str, list, tuple, dict, set, Path, Sequence, Mapping)
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in _CLASSES} | {
    name: getattr(module, name) for module, names in _NAMED_TYPES.items() for name in names
}
MAX_CHARACTERS = 100_000
_WORDS = {"true": True, "false": False, "yes": True, "no": False, "none": None, "null": None}
COMPUTED = ...  # the default of a parameter whose value is not a literal


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Any  # the type that values are checked against
    kind_text: str
    default: Any
    default_text: str
    help: str
    uses: frozenset[str]  # the names that its default is computed from
    looser: Any  # tried next, since whoever writes `lr = 1` has not ruled out 0.5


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
        tip = comments.get(statement.lineno) or comments.get(statement.end_lineno or 0, "")
        for name, annotation, value in _assignments(statement):
            default, default_text = _literal(value), ast.unparse(value) if value else "(none)"
            example = _number_like(default_text) if default is COMPUTED else default
            kind, looser = _type_of(example, int), _type_of(example, int | float)
            kind_text = (kind.__name__ if type(kind) is type else str(kind)).replace("typing.", "")
            if annotation is not None:
                looser = kind
                # An annotation that only the kernel could evaluate leaves the default's type.
                with contextlib.suppress(Exception):
                    pydantic.TypeAdapter(annotated := _evaluate(annotation))
                    kind, looser, kind_text = annotated, annotated, ast.unparse(annotation)
            uses = frozenset(n.id for n in ast.walk(value or ast.Pass()) if isinstance(n, ast.Name))
            found[name] = Parameter(name, kind, kind_text, default, default_text, tip, uses, looser)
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


def _number_like(source: str) -> int | float | None:
    """A number of the type of arithmetic such as `2**20` or `1 / 3`, which is not worked out."""
    if not re.fullmatch(r"(?=.*\d)(?:\de?|[-+*/%<>&|^(). ])+", source):
        return None
    return 0.5 if re.search(r"[.e]| / |\*\* \(?-", source) else 1


def _type_of(default: Any, whole: Any) -> Any:
    """The type that a default implies, with `whole` wherever it has an int."""
    if isinstance(default, list | tuple | set):
        kinds = {_type_of(item, whole) for item in default}
        item = float if kinds == {whole, float} else kinds.pop() if len(kinds) == 1 else Any
        return type(default)[(item, ...) if isinstance(default, tuple) else item]  # type: ignore[index]
    plain = (kind for kind in (bool, float, str, dict, Path) if isinstance(default, kind))
    return whole if type(default) is int else next(plain, Any)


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


def parse(parameter: Parameter, text: str, folder: Path = Path()) -> Any:
    """`text` as a value of the parameter's type. Paths are made absolute, from `folder`."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{parameter.name} is over {MAX_CHARACTERS:,} characters. Pass a file.")
    if parameter.kind is str:
        return text
    complaints = []
    adapters = map(pydantic.TypeAdapter, dict.fromkeys([parameter.kind, parameter.looser]))
    for adapter, (candidate, strict) in itertools.product(adapters, _readings(text)):
        try:
            if strict:  # through JSON, where a list may fill a tuple but true is never 1
                adapter.validate_json(json.dumps(candidate, default=list), strict=True)
            value = adapter.validate_python(candidate)
        except pydantic.ValidationError as error:
            complaints += error.errors()
        except (TypeError, ValueError):
            continue
        else:
            if parameter.kind is Any and parameter.default is COMPUTED and isinstance(value, str):
                raise InputError(
                    f"{parameter.name}={text} would arrive as text, in place of "
                    f"{parameter.default_text}. If text is meant, annotate the parameter as str."
                )
            return mapped(value, Path, functools.partial(_anchored, folder))
    # The complaint about an element, if there is one, says more than "not a list".
    best = max(complaints, key=lambda complaint: len(complaint["loc"]))
    raise InputError(
        f"{parameter.name}={text} does not fit its type, {parameter.kind_text}: "
        f"{best['msg'][0].lower()}{best['msg'][1:]}."
    )


def _readings(text: str) -> Iterator[tuple[Any, bool]]:
    """What `text` could mean, likeliest first, and whether that reading already has its types."""
    stripped = text.strip()
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        with warnings.catch_warnings(action="ignore"):
            literal = ast.literal_eval(stripped)
        if "#" not in stripped or stripped.endswith(("]", "}", ")", "'", '"')):  # no comment lost
            yield literal, True
    bracketed = stripped.startswith(("[", "{"))
    if not bracketed:
        guess = _guess(text)
        yield guess, True
        yield text, False
        if isinstance(guess, float):  # 1e6 for an integer
            yield guess, False
    inner = stripped[1:-1] if stripped.startswith("(") and stripped.endswith(")") else stripped
    flow = stripped if bracketed else f"[{inner}]"
    with contextlib.suppress(yaml.YAMLError, RecursionError, ValueError, TypeError):
        if not any(isinstance(token, yaml.AliasToken) for token in yaml.scan(flow)):
            yield yaml.load(flow, _PythonScalars), True
            yield yaml.load(flow, yaml.BaseLoader), False
    yield text, False


class _PythonScalars(yaml.BaseLoader):
    """YAML's structure with Python's scalars: 1e-5 is a number, 010 is ten, and 1:30 is text."""

    def construct_scalar(self, node: Any) -> Any:
        if not node.value and not node.style:
            raise ValueError("a key with no value, as in {a:2}")
        return node.value if node.style else _guess(node.value)


def _guess(text: str) -> Any:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return _WORDS.get(text.strip().lower(), text)


def _anchored(folder: Path, path: Path) -> Path:
    """The kernel starts in the notebook's folder, which need not be where the path was typed."""
    try:
        return (folder / path.expanduser()).absolute()
    except (RuntimeError, ValueError):
        raise InputError(f"{path} starts with the home folder of an unknown user.") from None


def mapped(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """`value`, with `change` applied to each instance of `kind` in its lists and dicts."""
    if isinstance(value, list | tuple | set):
        return type(value)(mapped(item, kind, change) for item in value)
    if isinstance(value, dict):
        return {key: mapped(item, kind, change) for key, item in value.items()}
    return change(value) if isinstance(value, kind) else value


def assignments(values: Mapping[str, Any], declared: Mapping[str, Parameter] | None = None) -> str:
    """The source of a cell that sets these parameters, and works out again those that use them."""
    lines = [f"{name} = {_source(value)}" for name, value in values.items()]
    changed = set(values)
    for name, parameter in (declared or {}).items():
        if name not in changed and parameter.uses & changed:
            lines.append(f"{name} = {parameter.default_text}")
            changed.add(name)
    return "\n".join(["# Parameters of this run", *lines])


def _source(value: Any) -> str:
    if isinstance(value, Path):
        return f'__import__("pathlib").Path({str(value)!r})'
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_source(k)}: {_source(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple | set):
        items = f"[{', '.join(map(_source, value))}]"
        return items if isinstance(value, list) else f"{type(value).__name__}({items})"
    return repr(value)


def to_text(value: Any) -> str:
    """The value as it would be typed."""
    plain = to_json(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [to_json(v) for v in (sorted(value, key=repr) if isinstance(value, set) else value)]
    return json_value(value) if isinstance(value, str | int | float | None) else str(value)
