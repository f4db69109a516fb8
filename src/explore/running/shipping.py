"""Pickling a function for another process, so that tracebacks there still show its source."""

import importlib
import io
import linecache
import marshal
import pkgutil
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from explore.errors import one_line


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle knows plain modules only, and torch.ops and torch.backends are subclasses.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            module = value.__name__
            if sys.modules.get(module) is value:
                return importlib.import_module, (module,)
        if name := _torch_op(value):
            return pkgutil.resolve_name, (name,)
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        # cloudpickle would drop the file's name, and a cell's lines exist only in this process.
        return _load_code, (marshal.dumps(value), linecache.getlines(value.co_filename))


def _torch_op(value: Any) -> str | None:
    """An op, or a namespace of them, cannot be pickled and goes by name. Seen on torch 2.9."""
    if not (ops := sys.modules.get("torch._ops")):
        return None
    if isinstance(value, ops._OpNamespace):
        return f"torch:ops.{value.name}"
    return (
        f"torch:ops.{value}" if isinstance(value, ops.OpOverload | ops.OpOverloadPacket) else None
    )


def _load_code(marshalled: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


def pack(value: Any, persistent_id: Callable[[Any], Any] | None = None) -> bytes:
    """What was defined in a cell or a script goes by value, and the rest by name."""
    kind: Any = _Pickler
    if persistent_id:
        kind = type("Pickler", (_Pickler,), {"persistent_id": staticmethod(persistent_id)})
    stream = io.BytesIO()
    try:
        kind(stream).dump(value)
    except Exception as error:
        raise TypeError(
            f"The function cannot be sent to a process of its own ({one_line(error)}). "
            "Create files, locks and device handles inside it, not around it."
        ) from error
    return stream.getvalue()
