"""`compile_hlo`: the real XLA GPU compiler, in a process of its own, with no GPU."""

import functools
import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from explore import host, validate
from explore.errors import InputError
from explore.running import interrupts
from explore.running.calls import run_calls
from explore.running.outcomes import Outcome
from explore.running.processes import Isolation
from explore.topics.coloring import reproducers
from explore.topics.coloring.assignment import Assignment
from explore.topics.coloring.compiler import hlo_text, pjrt, toolchain
from explore.topics.coloring.compiler.targets import TARGETS, Target, find_target
from explore.topics.coloring.compiler.toolchain import Flags, XlaError
from explore.topics.coloring.dump import loader
from explore.topics.coloring.reproducers import Recipe

MAX_DEVICES = 4096
MAX_TEXT_CHARACTERS = 64 * 2**20
TIMEOUT = 300.0
_DEVICES_PER_HOST = 8
_PRELOAD = ("jaxlib.xla_client", "google.protobuf.descriptor_pool", __name__)


@dataclass(frozen=True)
class Request:
    """One compile to be done, with its arguments checked."""

    text: str
    flags: Mapping[str, str]
    target: Target
    replicas: int | None = None
    partitions: int | None = None

    def recipe(self, timeout: float) -> Recipe:
        options = {
            "flags": dict(self.flags),
            "replicas": self.replicas,
            "partitions": self.partitions,
            "target": self.target.name if self.target in TARGETS.values() else self.target,
            "timeout": None if timeout == TIMEOUT else timeout,
        }
        return functools.partial(reproducers.of_text, self.text, options)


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
    wanted = request(text, flags, target, replicas, partitions)
    return raise_or_warn(compile_one(wanted, timeout, dump_to))


def raise_or_warn(outcome: Assignment | XlaError) -> Assignment:
    """Raises an error. Returns an Assignment, after issuing its warnings."""
    if isinstance(outcome, XlaError):
        raise outcome
    for warning in outcome.warnings:
        warnings.warn(warning, stacklevel=3)
    return outcome


def request(
    text: str,
    flags: Flags | None,
    target: str | Target,
    replicas: int | None = None,
    partitions: int | None = None,
) -> Request:
    counts = (
        None if count is None else validate.whole_number(name, count, 1, MAX_DEVICES)
        for name, count in (("replicas", replicas), ("partitions", partitions))
    )
    return Request(checked_text(text), toolchain.checked_flags(flags), find_target(target), *counts)


def checked_text(text: str) -> str:
    if not isinstance(text, str) or "{" not in text:
        raise InputError(
            f"Expected the text of an HLO or StableHLO module, not {repr(text)[:80]}. "
            "For a file, pass Path(name).read_text(); for what JAX has lowered, its as_text()."
        )
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"The module is over the limit of {MAX_TEXT_CHARACTERS // 2**20} MiB.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def backend_name(target: Target) -> str:
    return f"xla:{target.name}"


def compile_one(
    wanted: Request, timeout: float = TIMEOUT, dump_to: str | os.PathLike[str] | None = None
) -> Assignment | XlaError:
    with interrupts.unbreakable():
        return compile_all([wanted], timeout, dump_to)[0]


@interrupts.scope()
def compile_all(
    requests: Sequence[Request],
    timeout: float = TIMEOUT,
    dump_to: str | os.PathLike[str] | None = None,
) -> list[Assignment | XlaError]:
    """Compiles each request in a process of its own, as many at a time as there are cores."""
    isolation = Isolation(host.cores(), validate.timeout(timeout), _PRELOAD, toolchain.ON_CPU)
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
        return [
            with_recipe(_read_outcome(wanted, folder, outcome), wanted.recipe(timeout))
            for (wanted, folder), outcome in zip(work, outcomes, strict=True)
        ]


def with_recipe(outcome: Assignment | XlaError, recipe: Recipe) -> Assignment | XlaError:
    if isinstance(outcome, XlaError):
        outcome.recipe = recipe
        return outcome
    return replace(outcome, recipe=recipe)


def _read_outcome(wanted: Request, folder: Path, outcome: Outcome) -> Assignment | XlaError:
    if outcome.ending != "returned":
        return toolchain.from_outcome(outcome, wanted.flags)
    if isinstance(kinds := outcome.value, str):
        return toolchain.from_message(kinds, wanted.text, outcome.log)
    try:
        assignment = read_compiled(folder)
    except InputError as error:
        return XlaError(
            f"It compiled, but its dump is unreadable. Does a flag limit dumps? {error}"
        )
    return replace(assignment, output_memory_kinds=kinds, backend=backend_name(wanted.target))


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
        parsed = hlo_text.parse(hlo_text.with_mosaic_stand_in(wanted.text))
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
