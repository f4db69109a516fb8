"""The private parts of Triton that this topic uses, as seen on 3.5.1.

They are `interpreter_builder.grid_idx`, `create_function_from_signature` and `_pack_args`.
"""

import sys
from typing import Any


def _interpreter() -> Any:
    return getattr(sys.modules.get("triton.runtime.interpreter"), "interpreter_builder", None)


def forget_launches() -> None:
    if interpreter := _interpreter():
        interpreter.grid_idx = None


def interpreted() -> bool:
    """Whether the interpreter has run a program since `forget_launches`."""
    return getattr(_interpreter(), "grid_idx", None) is not None


def compile_launch(kernel: Any, arguments: tuple[Any, ...], capability: int) -> Any:
    """What launching with these arguments would compile, specialized alike, without a GPU."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, signature, constants, attributes = kernel._pack_args(backend, {}, *bind(*arguments))
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target=target, options=vars(options))
