"""The private parts of Triton that this topic uses, as seen on 3.5.1.

They are `interpreter_builder.grid_idx`, `create_function_from_signature` and `_pack_args`.
"""

from typing import Any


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
