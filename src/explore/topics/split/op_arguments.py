"""The arguments and results of an op, as a dispatch mode sees them.

Not torch's pytree, which leaves reference cycles: they would keep dead views alive.
"""

from collections.abc import Callable
from typing import Any


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """An op's arguments by name, with its defaults."""
    declared = op._schema.arguments
    given = {argument.name: value for argument, value in zip(declared, args, strict=False)}
    return {argument.name: argument.default_value for argument in declared} | given | dict(kwargs)


def flattened(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for part in value for leaf in flattened(part)]
    return [value]


def mapped(fn: Callable[[Any], Any], value: Any, only: type = object) -> Any:
    if isinstance(value, dict):
        return {key: mapped(fn, part, only) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [mapped(fn, part, only) for part in value]
    return fn(value) if isinstance(value, only) else value
