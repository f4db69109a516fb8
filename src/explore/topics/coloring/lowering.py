"""`compile_jax`: a sharded JAX function, lowered for CUDA on stand-in devices, then compiled."""

import contextlib
import functools
import io
import os
import pickle
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from explore import host
from explore.errors import InputError
from explore.measure.isolation import run_isolated
from explore.measure.shipping import pack
from explore.topics.coloring import compiling, failures, toolchain
from explore.topics.coloring.assignment import Assignment
from explore.topics.coloring.targets import Target
from explore.topics.coloring.toolchain import Flags, XlaError

JAX_PRELOAD = ("jax", "jax.numpy", __name__)


def compile_jax(
    fn: Callable[..., Any],
    *shapes: Any,
    mesh: Mapping[str, int] | Any | None = None,
    flags: Flags | None = None,
    target: str | Target = "H100",
    timeout: float = compiling.TIMEOUT,
    dump_to: str | os.PathLike[str] | None = None,
) -> Assignment:
    """Compile `fn(*shapes)` as `compile_hlo` does, for as many partitions as its mesh has devices.

    An argument is a `ShapeDtypeStruct`, an array (whose data is not used), a pytree of them, or a
    tuple of sizes for float32. `mesh`, such as `{"x": 4}`, is for a `shard_map` that names none.
    """
    if absent := host.missing(["jax"], "coloring"):
        raise XlaError(absent, "skipped")
    import jax

    if not callable(fn):
        raise InputError(f"compile_jax takes a function, not {type(fn).__name__}.")
    if isinstance(mesh, Mapping):
        sizes = [compiling.checked_count(n, k, compiling.MAX_DEVICES) for n, k in mesh.items()]
        automatic = (jax.sharding.AxisType.Auto,) * len(sizes)
        mesh = jax.sharding.AbstractMesh(tuple(sizes), tuple(mesh), automatic)
    devices: dict[Any, int] = {}

    def stand_in(value: Any) -> int | None:
        return devices.setdefault(value, len(devices)) if isinstance(value, jax.Device) else None

    # Pickling drops a jitted function's attributes, and with them its shardings and donations.
    attributes = vars(fn) if isinstance(fn, jax.stages.Wrapped) else None
    packed = pack((fn, attributes, [_abstract(shape) for shape in shapes], mesh), stand_in)
    lower = functools.partial(_lower, packed, len(devices), jax.config.jax_enable_x64)
    ((_, reply, lowered),) = run_isolated(
        [lower],
        timeout=compiling.checked_timeout(timeout),
        preload=JAX_PRELOAD,
        variables=toolchain.ON_CPU,
    )
    if reply.ending != "returned":
        raise failures.from_reply(reply, (), "Tracing")
    text, refusal = lowered
    if refusal:
        raise XlaError(refusal, log=reply.log)
    wanted = compiling.request(text, flags, target)
    return compiling.announced(*compiling.compile_all([wanted], timeout, dump_to))


def _abstract(argument: Any) -> Any:
    import jax

    def leaf(value: Any) -> Any:
        if not hasattr(value, "shape") or isinstance(value, jax.ShapeDtypeStruct):
            return value
        sharding = getattr(value, "sharding", None)
        named = sharding if isinstance(sharding, jax.sharding.NamedSharding) else None
        return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=named)

    if isinstance(argument, tuple) and all(isinstance(size, int) for size in argument):
        return jax.ShapeDtypeStruct(argument, "float32")
    return jax.tree.map(leaf, argument)


def _lower(packed: bytes, devices: int, x64: bool) -> tuple[str, str]:
    """In the child, where CPU devices stand in for the caller's. StableHLO, or else why not."""
    import jax

    jax.config.update("jax_num_cpu_devices", max(1, devices))
    jax.config.update("jax_enable_x64", x64)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return jax.devices("cpu")[index]

    fn, attributes, shapes, mesh = Unpickler(io.BytesIO(packed)).load()
    if attributes is None:
        fn = jax.jit(fn)
    else:
        vars(fn).update(attributes)
    context = contextlib.nullcontext()
    if mesh is not None:
        context = jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
    try:
        with context:
            lowered = fn.trace(*shapes).lower(lowering_platforms=("cuda",))
    except Exception as error:  # JAX explains over many lines, and all of them help
        traceback.print_exc()
        return "", f"JAX cannot trace the function. {type(error).__name__}: {error}"
    return lowered.as_text(debug_info=True), ""
