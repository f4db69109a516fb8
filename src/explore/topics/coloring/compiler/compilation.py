"""`compile_hlo` and `compile_jax`: XLA's real GPU compiler, in another process, with no GPU."""

import contextlib
import functools
import inspect
import io
import numbers
import os
import pickle
import shutil
import tempfile
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from explore import host, packages, validate
from explore.errors import InputError
from explore.measure.reproducers.sources import Source
from explore.running import interrupts
from explore.running.calls import run_calls, run_one
from explore.running.outcomes import Outcome
from explore.running.processes import Isolation
from explore.topics.coloring.assignment import Assignment
from explore.topics.coloring.compiler import hlo_text, pjrt, toolchain
from explore.topics.coloring.compiler.toolchain import Flags, Target, XlaError, find_target
from explore.topics.coloring.dump import loader
from explore.words import dtype_name

MAX_DEVICES = 4096
MAX_TEXT_CHARACTERS = 64 * 2**20
TIMEOUT = 300.0
_DEVICES_PER_HOST = 8
_PRELOAD = ("jaxlib.xla_client", "google.protobuf.descriptor_pool", __name__)
JAX_PRELOAD = ("jax", "jax.numpy", __name__)
_HINTS = {
    "context mesh cannot be empty": 'Give compile_jax the mesh, as in mesh={"x": 4}.',
    "different from the lowering platform": (
        "A call back into Python, such as jax.debug.print, cannot be lowered without a GPU. "
        "Take it out, or audit a dump of the real job."
    ),
}


class Request:
    """One compile to be done, with its arguments checked. They are those of `compile_hlo`."""

    def __init__(
        self,
        text: str,
        flags: Flags | None,
        target: str | Target,
        replicas: int | None = None,
        partitions: int | None = None,
        timeout: float = TIMEOUT,
    ) -> None:
        if not isinstance(text, str) or "{" not in text:
            raise InputError(
                f"Expected the text of an HLO or StableHLO module, not {repr(text)[:80]}. "
                "For a file, pass Path(name).read_text(); for what JAX has lowered, its as_text()."
            )
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InputError(f"The module is over the limit of {MAX_TEXT_CHARACTERS // 2**20} MiB.")
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        self.replicas, self.partitions = (
            None if count is None else validate.whole_number(name, count, 1, MAX_DEVICES)
            for name, count in (("replicas", replicas), ("partitions", partitions))
        )
        self.flags, self.target = toolchain.checked_flags(flags), find_target(target)
        self.timeout, self.backend = validate.timeout(timeout), f"xla:{self.target.name}"
        options: dict[str, Any] = {"flags": self.flags, "target": target, "timeout": self.timeout}
        options |= {"replicas": self.replicas, "partitions": self.partitions}
        given = {name: each for name, each in options.items() if each}
        self.recipe = functools.partial(compile_hlo, self.text, **given)


def compile_hlo(
    text: str,
    *,
    flags: Flags | None = None,
    replicas: int | None = None,
    partitions: int | None = None,
    target: str | Target = "H100",
    timeout: float = TIMEOUT,
    dump_to: str | os.PathLike[str] | None = None,
) -> Assignment:
    """Compile HLO or StableHLO text for a GPU, and return XLA's buffer assignment.

    Raises `XlaError` if XLA refuses, aborts or hangs, and warns if it compiles a collective away.

    Args:
        text: An HLO or StableHLO module. Its custom calls get a handler that does nothing.
        flags: XLA's flags as a dict, such as `{coloring.USER_BUFFERS: True}`.
        replicas: How many copies of the program run. By default this is read from the module.
        partitions: How many devices share each copy. By default this is read from the module.
        target: The GPU to compile for: "A100", "H100", "B200" or a `Target`.
        timeout: Seconds after which the compiler is stopped.
        dump_to: A new folder in which to keep XLA's dump.
    """
    return _compile_one(Request(text, flags, target, replicas, partitions, timeout), dump_to)


def _compile_one(wanted: Request, dump_to: str | os.PathLike[str] | None = None) -> Assignment:
    """Raises XLA's error or an interrupt, and issues the Assignment's warnings."""
    with interrupts.unbreakable():
        (outcome,) = compile_all([wanted], dump_to)
    if isinstance(outcome, XlaError):
        raise outcome
    for warning in outcome.warnings:
        warnings.warn(warning, stacklevel=3)
    return outcome


@interrupts.scope()
def compile_all(
    requests: Sequence[Request], dump_to: str | os.PathLike[str] | None = None
) -> list[Assignment | XlaError]:
    """Compiles each request in a process of its own, as many at a time as there are cores."""
    isolation = Isolation(host.cores(), requests[0].timeout, _PRELOAD, toolchain.ON_CPU)
    try:
        library = toolchain.plugin_library()
    except XlaError as error:
        return [error] * len(requests)
    kept = None if dump_to is None else _unused_folder(Path(dump_to).expanduser())
    with tempfile.TemporaryDirectory(prefix="explore-xla-", ignore_cleanup_errors=True) as root:
        work = [(wanted, Path(root, str(index))) for index, wanted in enumerate(requests)]
        calls = [functools.partial(_compile, wanted, library, folder) for wanted, folder in work]
        outcomes = run_calls("compiling", calls, isolation)
        if kept and work[0][1].is_dir():
            shutil.copytree(work[0][1], kept, dirs_exist_ok=True)
        return [_read_outcome(*each, end) for each, end in zip(work, outcomes, strict=True)]


def _read_outcome(wanted: Request, folder: Path, outcome: Outcome) -> Assignment | XlaError:
    if outcome.ending != "returned":
        return toolchain.from_outcome(outcome, wanted.flags)
    if isinstance(kinds := outcome.value, str):
        return toolchain.from_message(kinds, wanted.text, outcome.log)
    try:
        module = read_compiled(folder)
    except InputError as error:
        return XlaError(f"It compiled, but its dump is unreadable. Do flags limit dumps? {error}")
    return replace(module, output_memory_kinds=kinds, backend=wanted.backend, recipe=wanted.recipe)


def read_compiled(folder: Path) -> Assignment:
    """The first module is the one that was asked for. Autotuning on a GPU may add others."""
    return next(iter(loader.read_folder(folder)[0].values()))


def _unused_folder(folder: Path) -> Path:
    if folder.exists() and (not folder.is_dir() or any(folder.glob("module_[0-9]*"))):
        raise InputError(f"{folder} is a file, or already holds a dump. Give dump_to a new folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder {folder} cannot be made: {error.strerror}.") from None
    return folder


def _compile(wanted: Request, library: Path, folder: Path) -> tuple[str, ...] | str:
    """In the child. Returns the outputs' memory kinds, or the words with which XLA refused."""
    import numpy
    from jaxlib import xla_client

    toolchain.set_flags(wanted.flags, folder)
    options = xla_client.CompileOptions()
    try:
        parsed = hlo_text.Program(wanted.text)
        replicas, partitions = parsed.devices(wanted.replicas, wanted.partitions)
        count = validate.whole_number(
            "replicas times partitions", replicas * partitions, 1, MAX_DEVICES
        )
        options.num_replicas, options.num_partitions = replicas, partitions
        devices = numpy.arange(count).reshape(replicas, partitions)
        options.device_assignment = xla_client.DeviceAssignment.create(devices)
        build = options.executable_build_options
        build.use_spmd_partitioning = partitions > 1 and parsed.is_sharded
        build.use_shardy_partitioner = parsed.uses_shardy
        if parsed.is_mlir:  # as JAX does, for whatever has no sharding of its own
            build.allow_spmd_sharding_propagation_to_parameters = [True]
            build.allow_spmd_sharding_propagation_to_output = [True]

        plugin = pjrt.Plugin(library)
        for name, typed in parsed.custom_calls:
            plugin.do_nothing_for(name, typed=typed)
        per_host = max(size for size in range(1, _DEVICES_PER_HOST + 1) if count % size == 0)
        topology = {
            "target_config": wanted.target.config(),
            "topology": f"1x{count // per_host}x{per_host}",
        }
        code = (parsed.text.encode(), "mlir") if parsed.is_mlir else (parsed.serialized, "hlo")
        return plugin.compile(*code, options.SerializeAsString(), topology)
    except (RuntimeError, InputError) as error:
        return str(error)


def compile_jax(
    fn: Callable[..., Any],
    *shapes: Any,
    mesh: Mapping[str, int] | Any | None = None,
    flags: Flags | None = None,
    target: str | Target = "H100",
    timeout: float = TIMEOUT,
    dump_to: str | os.PathLike[str] | None = None,
) -> Assignment:
    """Compile `fn(*shapes)` as `compile_hlo` does, for as many partitions as its mesh has devices.

    Args:
        fn: A JAX function. If it is jitted, it keeps its shardings and donations.
        *shapes: Its arguments. Each is a `ShapeDtypeStruct`, an array (whose data is not used), a
            tuple or list of sizes for float32, or a pytree of these.
        mesh: For a `shard_map` that names no mesh: a `Mesh`, or axis sizes such as `{"x": 4}`.
        flags: XLA's flags as a dict, such as `{coloring.USER_BUFFERS: True}`.
        target: The GPU to compile for: "A100", "H100", "B200" or a `Target`.
        timeout: Seconds that tracing may take, and again that compiling may take.
        dump_to: A new folder in which to keep XLA's dump.
    """
    if absent := packages.missing(["jax"], "coloring"):
        raise XlaError(absent, "skipped")
    import jax

    from explore.running.shipping import pack

    if not callable(fn):
        raise InputError(f"compile_jax takes a function, not {type(fn).__name__}.")
    if isinstance(mesh, Mapping):
        sizes = [validate.whole_number(n, k, 1, MAX_DEVICES) for n, k in mesh.items()]
        automatic = (jax.sharding.AxisType.Auto,) * len(sizes)
        mesh = jax.sharding.AbstractMesh(tuple(sizes), tuple(mesh), automatic)
    elif mesh is not None and not hasattr(mesh, "abstract_mesh"):
        raise InputError(f'mesh is a Mesh, or its axes\' sizes as in {{"x": 4}}, not {mesh!r}.')
    devices: dict[Any, int] = {}

    def stand_in(value: Any) -> int | None:
        return devices.setdefault(value, len(devices)) if isinstance(value, jax.Device) else None

    # Pickling drops a jitted function's attributes, and with them its shardings and donations.
    attributes = vars(fn) if isinstance(fn, jax.stages.Wrapped) else None
    packed = pack((fn, attributes, [_abstract(shape) for shape in shapes], mesh), stand_in)
    lower = functools.partial(_lower, packed, len(devices), jax.config.jax_enable_x64)
    traced = run_one("tracing", lower, Isolation(1, timeout, JAX_PRELOAD, toolchain.ON_CPU))
    if traced.ending != "returned":
        raise toolchain.from_outcome(traced, (), "Tracing")
    if isinstance(lowered := traced.value, str):
        raise XlaError(lowered, log=traced.log)
    located, plain = lowered
    wanted, shown = Request(located, flags, target, timeout=timeout), Source()
    shown.write(inspect.unwrap(fn))
    about = f"The text below is what JAX made of this function.\n{shown}"
    recipe = functools.partial(compile_hlo, plain, **wanted.recipe.keywords)
    return replace(_compile_one(wanted, dump_to), recipe=recipe, about=about)


def _abstract(argument: Any) -> Any:
    import jax

    def is_sizes(value: Any) -> bool:
        """Inside a pytree, an empty tuple is a node, as an optimizer with no state has it."""
        if not isinstance(value, tuple | list) or hasattr(value, "_fields"):
            return False
        sizes = all(isinstance(size, numbers.Integral) for size in value)
        return sizes and (bool(value) or (value is argument and isinstance(value, tuple)))

    def leaf(value: Any) -> Any:
        if is_sizes(value):
            return jax.ShapeDtypeStruct(tuple(map(int, value)), "float32")
        if not hasattr(value, "shape") or isinstance(value, jax.ShapeDtypeStruct):
            return value
        sharding = getattr(value, "sharding", None)
        named = sharding if isinstance(sharding, jax.sharding.NamedSharding) else None
        of_torch = type(value.dtype).__module__ == "torch"
        dtype = dtype_name(value.dtype) if of_torch else value.dtype
        return jax.ShapeDtypeStruct(value.shape, dtype, sharding=named)

    return jax.tree.map(leaf, argument, is_leaf=is_sizes)


def _lower(packed: bytes, devices: int, x64: bool) -> tuple[str, str] | str:
    """In the child, where CPU devices stand in for the caller's.

    Returns StableHLO with and without its source lines, or else why JAX refused.
    """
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
        hint = "".join(f" {hint}" for words, hint in _HINTS.items() if words in str(error))
        return f"JAX cannot trace the function.{hint} {type(error).__name__}: {error}"
    return lowered.as_text(debug_info=True), lowered.as_text()
