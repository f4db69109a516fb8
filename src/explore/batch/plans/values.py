"""A parameter's value: from the text that a person typed, and back to Python source and JSON."""

import ast
import contextlib
import itertools
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml

from explore.batch.plans.parameters import COMPUTED, Parameter, with_fractions
from explore.errors import InputError

MAX_CHARACTERS = 100_000
_WORDS = {"true": True, "false": False, "yes": True, "no": False, "none": None, "null": None}


def parse(parameter: Parameter, text: str, folder: Path = Path()) -> Any:
    """`text` as a value of the parameter's type. Paths are made absolute, from `folder`."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{parameter.name} is over {MAX_CHARACTERS:,} characters. Pass a file.")
    if parameter.kind is str:
        return text
    kinds = [parameter.kind]
    if not parameter.is_annotated:  # whoever writes `lr = 1` has not ruled out 0.5
        kinds.append(with_fractions(parameter.kind))
    complaints = []
    for adapter, (candidate, strict) in itertools.product(
        map(pydantic.TypeAdapter, kinds), _readings(text)
    ):
        try:
            if strict:  # through JSON, where a list may fill a tuple but true is never 1
                adapter.validate_json(json.dumps(candidate, default=_set_as_list), strict=True)
            value = adapter.validate_python(candidate)
        except pydantic.ValidationError as error:
            complaints += error.errors()
        except (TypeError, ValueError):
            continue
        else:
            if parameter.kind is Any and isinstance(value, str):
                _require_text_is_meant(parameter, text)
            return _anchored(value, folder)
    # The complaint about an element, if there is one, says more than "not a list".
    best = max(complaints, key=lambda complaint: len(complaint["loc"]))
    raise InputError(
        f"{parameter.name}={text} does not fit its type, {parameter.kind_text}: "
        f"{best['msg'][0].lower()}{best['msg'][1:]}."
    )


def _set_as_list(value: Any) -> list[Any]:
    if not isinstance(value, set):
        raise TypeError(type(value))
    return list(value)


def _require_text_is_meant(parameter: Parameter, text: str) -> None:
    if parameter.default is COMPUTED:
        raise InputError(
            f"{parameter.name}={text} would arrive as text, in place of {parameter.default_text}. "
            "If text is meant, annotate the parameter as str."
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
            yield _typed(yaml.compose(flow, yaml.BaseLoader)), True
            yield yaml.load(flow, yaml.BaseLoader), False
    yield text, False


def _typed(node: Any) -> Any:
    """YAML's structure with Python's scalars: 1e-5 is a number, 010 is ten, and 1:30 is text."""
    if isinstance(node, yaml.SequenceNode):
        return [_typed(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {_typed(key): _typed(value) for key, value in node.value}
    if not node.value and not node.style:
        raise ValueError("a key with no value, as in {a:2}")
    return node.value if node.style else _guess(node.value)


def _guess(text: str) -> Any:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return _WORDS.get(text.strip().lower(), text)


def _anchored(value: Any, folder: Path) -> Any:
    """The kernel starts in the notebook's folder, which need not be where the path was typed."""
    if isinstance(value, Path):
        return (folder / value.expanduser()).absolute()
    if isinstance(value, list | tuple | set):
        return type(value)(_anchored(item, folder) for item in value)
    if isinstance(value, dict):
        return {key: _anchored(item, folder) for key, item in value.items()}
    return value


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
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)
