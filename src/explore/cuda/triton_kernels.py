"""A Triton function as PTX, specialized on its arguments as a launch would be. It needs no GPU.

Private calls, seen on Triton 3.5 and 3.6: `create_function_from_signature` and `_pack_args`.
"""

import functools
import inspect
import linecache
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explore.cuda import arguments
from explore.cuda.compiler import Kernel
from explore.cuda.findings import NotModelled
from explore.cuda.signatures import Parameter
from explore.cuda.simulator import ptx
from explore.errors import InputError
from explore.words import dtype_name

CAPABILITY = 90
_DECLARED = {"fp32": "float", "fp64": "double", "fp16": "__half", "bf16": "__nv_bfloat16"}


@dataclass(frozen=True)
class Specialized:
    kernel: Kernel
    values: list[Any]  # one for each parameter of the PTX
    named: dict[str, Any]  # every argument and constant, as a grid function expects them
    threads: int
    shared: int
    note: str
    cubin: bytes
    sources: dict[str, str]  # of the helpers' files or cells, by the names that hazards give them


class _Pointer:
    """All that Triton asks of a tensor when it compiles."""

    def __init__(self, array: Any) -> None:
        import torch

        self.array, self.dtype = array, getattr(torch, dtype_name(array.dtype), None)
        if self.dtype is None:
            raise InputError(f"Triton has no type for an array of {array.dtype}.")

    def data_ptr(self) -> int:
        return arguments.address_of(self.array)


def is_triton(kernel: Any) -> bool:
    return any(base.__module__.startswith("triton.") for base in type(kernel).__mro__)


def specialize(function: Any, args: Sequence[Any], constants: Mapping[str, Any]) -> Specialized:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime import jit

    function, constants, note = _unwrapped(function, args, dict(constants))
    target = GPUTarget("cuda", CAPABILITY, 32)
    backend = make_backend(target)
    binder = jit.create_function_from_signature(function.signature, function.params, backend)
    try:
        keywords = {name: _for_triton(value) for name, value in constants.items()}
        bound, kinds, options = binder(*map(_for_triton, args), **keywords)
        options, signature, *fixed = function._pack_args(backend, keywords, bound, kinds, options)
        source, files = ASTSource(function, signature, *fixed), _files(function)
        # Triton's cache ignores where code is, and a notebook cell is a new file after each edit.
        key = source.hash() + repr(files)
        source.hash = lambda: key
        compiled = triton.compile(source, target=target, options=options.__dict__)
    except (TypeError, KeyError, triton.CompilationError) as error:
        causes = "\n".join(str(each) for each in (error, error.__cause__) if each)
        message = causes.replace("dynamic_func", function.__name__)
        raise InputError(
            f"{function.__name__} does not compile for these arguments: {message}"
        ) from None
    if compiled.metadata.global_scratch_size:
        raise NotModelled("A Triton kernel that makes tensor descriptors cannot be launched here.")

    passed = [leaf for name, kind in signature.items() for leaf in _leaves(name, kind, bound[name])]
    kernel = _kernel(
        compiled.asm["ptx"], compiled.metadata.name, tuple(files.items()),
        tuple(parameter for parameter, _ in passed),
    )  # fmt: skip
    scratch = [None] * (len(kernel.parameters) - len(passed))
    named = {name: getattr(value, "array", value) for name, value in bound.items()}
    threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
    values = [value for _, value in passed] + scratch
    sources = {name: "".join(linecache.getlines(file)) for file, name in files.items()}
    return Specialized(kernel, values, named, threads, shared, note, compiled.asm["cubin"], sources)


def _files(kernel: Any) -> dict[str, str]:
    """The files of a kernel and its helpers, each with its name in a hazard. Its own is ""."""
    functions, files = [kernel.fn], {kernel.fn.__code__.co_filename: ""}
    for function in functions:
        file = Path(function.__code__.co_filename)
        is_cell = file.stem.isdigit() or not file.exists()
        name = f"the cell that defines {function.__name__}" if is_cell else file.name
        files.setdefault(function.__code__.co_filename, name)
        scope = inspect.getclosurevars(function)
        for value in (*scope.globals.values(), *scope.nonlocals.values()):
            if is_triton(value) and hasattr(value, "fn") and value.fn not in functions:
                functions.append(value.fn)
    return files


def _unwrapped(
    function: Any, args: Sequence[Any], constants: dict[str, Any]
) -> tuple[Any, Any, str]:
    """Apply @triton.heuristics, and take one configuration of @triton.autotune."""
    note = ""
    while not hasattr(function, "_pack_args"):
        if configs := getattr(function, "configs", None):
            constants = {**configs[0].all_kwargs(), **constants}
            chosen = ", ".join(f"{name}={constants[name]}" for name in configs[0].all_kwargs())
            note = f"of its autotuned configurations, only {chosen} was run"
        elif heuristics := getattr(function, "values", None):
            for name, rule in heuristics.items():
                constants[name] = rule(
                    {**dict(zip(function.arg_names, args, strict=False)), **constants}
                )
        else:
            raise InputError(
                "This Triton function cannot be compiled. Define it with TRITON_INTERPRET unset."
            )
        function = function.fn
    return function, constants, note


def _for_triton(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_for_triton, value))
    if arguments.is_array(value):
        return _Pointer(value)
    return value.item() if type(value).__module__ == "numpy" else value


def _leaves(name: str, kind: Any, value: Any) -> Iterator[tuple[Parameter, Any]]:
    if isinstance(kind, tuple):
        for position, pair in enumerate(zip(kind, value, strict=True)):
            yield from _leaves(f"{name}[{position}]", *pair)
    elif kind != "constexpr":
        yield Parameter(name, _DECLARED.get(kind, "")), getattr(value, "array", value)


@functools.lru_cache(maxsize=32)
def _kernel(
    text: str, entry: str, files: tuple[tuple[str, str], ...], parameters: tuple[Parameter, ...]
) -> Kernel:
    import triton

    library = Path(triton.__file__).parent
    names = {Path(file).name: name for file, name in reversed(files)}
    own_files = {
        number: names.get(Path(name).name, Path(name).name)
        for number, name in ptx.source_files(text).items()
        if not Path(name).is_relative_to(library)
    }
    count = text.partition(f".entry {entry}(")[2].partition(")")[0].count(".param")
    scratch = (Parameter("scratch"),) * (count - len(parameters))
    source = "".join(linecache.getlines(files[0][0]))  # which also knows a notebook's cells
    return Kernel(entry, text, entry, source, parameters + scratch, own_files)
