"""A Triton function as PTX, specialized on its arguments as a launch would be. It needs no GPU."""

import contextlib
import functools
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from explore.cuda import arguments, private_apis
from explore.cuda.compiler import Kernel
from explore.cuda.findings import NotModelled
from explore.cuda.signatures import Parameter
from explore.cuda.simulator import ptx
from explore.errors import InputError
from explore.words import dtype_name

_DECLARED = {"fp32": "float", "fp64": "double", "fp16": "__half", "bf16": "__nv_bfloat16"}


class Specialized(NamedTuple):
    kernel: Kernel
    values: list[Any]  # one for each parameter of the PTX
    named: dict[str, Any]  # every argument and constant, as a grid function expects them
    config: str  # its constants and options
    compiled: Any  # Triton's own CompiledKernel


class _Pointer:
    """All that Triton asks of a tensor when it compiles."""

    def __init__(self, array: Any, dtype: Any = None) -> None:
        import torch

        self.array, self.dtype = array, dtype or getattr(torch, dtype_name(array.dtype), None)
        if self.dtype is None:
            raise InputError(f"Triton has no type for an array of {array.dtype}.")

    def data_ptr(self) -> int:
        return arguments.address_of(self.array)


def is_triton(kernel: Any) -> bool:
    return any(base.__module__.startswith("triton.") for base in type(kernel).__mro__)


def require_compiler() -> None:
    if "triton" in sys.modules and sys.modules["triton"].knobs.runtime.interpret:
        raise InputError("Kernels run on the simulator here. Start with TRITON_INTERPRET unset.")


@private_apis.real_tensors()
def specialize(function: Any, args: Sequence[Any], constants: Mapping[str, Any]) -> Specialized:
    """`function` has no autotuner or heuristics around it."""
    files = _files(function)
    keywords = {name: _for_triton(value) for name, value in constants.items()}
    # Triton's cache ignores where code is, and a notebook cell is a new file after each edit.
    with compiling(function, (TypeError, KeyError)):
        compiled, signature, bound = private_apis.compile_for_h100(
            function, [*map(_for_triton, args)], keywords, repr(files)
        )
    if compiled.metadata.global_scratch_size or "tensordesc" in str(signature):
        raise NotModelled(f"{function.__name__} uses tensor descriptors, and TMA is not modelled.")

    passed = [leaf for name, kind in signature.items() for leaf in _leaves(name, kind, bound[name])]
    kernel = _kernel(
        compiled.asm["ptx"], compiled.metadata.name, tuple(files.items()),
        tuple(parameter for parameter, _ in passed),
    )  # fmt: skip
    scratch = [None] * (len(kernel.parameters) - len(passed))
    named = {name: getattr(value, "array", value) for name, value in bound.items()}
    values = [value for _, value in passed] + scratch
    fixed = {each.name: named[each.name] for each in function.params if each.is_constexpr}
    fixed |= {name: getattr(compiled.metadata, name) for name in ("num_warps", "num_stages")}
    config = ", ".join(f"{k}={getattr(v, '__name__', v)}" for k, v in fixed.items())
    return Specialized(kernel, values, named, config, compiled)


@contextlib.contextmanager
def compiling(kernel: Any, errors: Any = None) -> Iterator[None]:
    """These errors, or by default Triton's own, mean that the arguments do not suit the kernel."""
    require_compiler()
    errors = errors or sys.modules["triton"].TritonError
    try:
        yield
    except errors as error:
        name = private_apis.layers(kernel)[-1].__name__
        causes = "\n".join(str(each) for each in (error, error.__cause__) if each)
        message = f"{name} does not compile for these arguments: {causes}"
        raise InputError(message.replace("dynamic_func", name)) from None


def file_name(code: CodeType) -> str:
    file = Path(code.co_filename)
    if file.stem.isdigit() or not file.exists():
        return "its cell" if code.co_name == "<module>" else f"the cell that defines {code.co_name}"
    return file.name


def _files(kernel: Any) -> dict[str, str]:
    """The files of a kernel and its helpers, each with its name in a hazard. Its own is ""."""
    functions, files = [kernel.fn], {kernel.fn.__code__.co_filename: ""}
    for function in functions:
        files.setdefault(function.__code__.co_filename, file_name(function.__code__))
        scope = inspect.getclosurevars(function)
        for value in (*scope.globals.values(), *scope.nonlocals.values()):
            if private_apis.is_plain(value) and value.fn not in functions:
                functions.append(value.fn)
    return files


def _for_triton(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_for_triton, value))
    if arguments.is_array(value):
        return _Pointer(value)
    if type(value).__name__ == "TensorWrapper":  # from triton.reinterpret
        return _Pointer(value.base, value.dtype)
    return value.item() if type(value).__module__ == "numpy" else value


def _leaves(name: str, kind: Any, value: Any) -> Iterator[tuple[Parameter, Any]]:
    if isinstance(kind, tuple):
        for position, pair in enumerate(zip(kind, value, strict=True)):
            yield from _leaves(f"{name}[{position}]", *pair)
    elif kind != "constexpr":
        yield Parameter(name, _DECLARED.get(kind, "")), getattr(value, "array", value)


@functools.lru_cache(maxsize=128)
def _kernel(
    text: str, entry: str, files: tuple[tuple[str, str], ...], parameters: tuple[Parameter, ...]
) -> Kernel:
    library = sys.modules["triton"].__path__[0]
    names = {Path(file).name: name for file, name in reversed(files)}
    own_files = {
        number: names.get(Path(name).name, Path(name).name)
        for number, name in ptx.source_files(text).items()
        if not Path(name).is_relative_to(library)
    }
    scratch = (Parameter("scratch"),) * (ptx.parameter_count(text, entry) - len(parameters))
    # linecache also knows a notebook's cells.
    sources = {name: "".join(linecache.getlines(file)) for file, name in files}
    return Kernel(entry, text, entry, sources[""], parameters + scratch, own_files, sources)
