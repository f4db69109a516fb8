"""`compile_hlo`: the real XLA GPU compiler, in a process of its own, with no GPU."""

import functools
import numbers
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from explore import host
from explore.errors import InputError
from explore.measure.isolation import run_isolated
from explore.topics.coloring import dumps, failures, pjrt, program, toolchain
from explore.topics.coloring.assignment import Assignment
from explore.topics.coloring.targets import Target, find_target
from explore.topics.coloring.toolchain import Flags, XlaError

MAX_DEVICES = 4096
MAX_TEXT_CHARACTERS = 64 * 2**20
TIMEOUT = 300.0
_DEVICES_PER_HOST = 8
_PRELOAD = ("jaxlib.xla_client", "google.protobuf.descriptor_pool", __name__)


@dataclass(frozen=True)
class Request:
    text: str
    flags: Mapping[str, str]
    target: Target
    replicas: int | None = None
    partitions: int | None = None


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

    `flags` are XLA's, without "--". Counts that are not given are read from the module. Raises
    `XlaError` if XLA refuses, aborts or takes over `timeout` seconds, and warns if it compiles a
    collective away. `dump_to` keeps the dump.
    """
    wanted = request(text, flags, target, replicas, partitions)
    return announced(*compile_all([wanted], timeout, dump_to))


def announced(outcome: Assignment | XlaError) -> Assignment:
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
        None if count is None else checked_count(name, count, MAX_DEVICES)
        for name, count in (("replicas", replicas), ("partitions", partitions))
    )
    return Request(checked_text(text), toolchain.checked_flags(flags), find_target(target), *counts)


def checked_text(text: str) -> str:
    if not isinstance(text, str) or "{" not in text:
        raise InputError(
            f"Expected the text of an HLO or StableHLO module, not {repr(text)[:80]}. "
            "For a file, pass Path(name).read_text()."
        )
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"The module is over the limit of {MAX_TEXT_CHARACTERS // 2**20} MiB.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def checked_count(name: str, count: Any, most: int) -> int:
    if (
        isinstance(count, bool)
        or not isinstance(count, numbers.Integral)
        or not 0 < int(count) <= most
    ):
        raise InputError(f"{name} must be a whole number from 1 to {most:,}, not {count!r}.")
    return int(count)


def checked_timeout(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
        raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    return timeout


def backend_name(target: Target) -> str:
    return f"xla:{target.name}"


def compile_all(
    requests: Sequence[Request],
    timeout: float = TIMEOUT,
    dump_to: str | os.PathLike[str] | None = None,
) -> list[Assignment | XlaError]:
    """One process for each request, and as many at a time as there are cores."""
    checked_timeout(timeout)
    try:
        library = toolchain.plugin_library()
    except XlaError as error:
        return [error] * len(requests)
    if dump_to is not None:
        _require_unused(Path(dump_to))
    outcomes: dict[int, Assignment | XlaError] = {}
    with tempfile.TemporaryDirectory(prefix="explore-xla-") as scratch:
        folders = [Path(scratch, str(index)) for index in range(len(requests))]
        calls: list[Callable[[], Any]] = [
            functools.partial(_compile, each, library, folder)
            for each, folder in zip(requests, folders, strict=True)
        ]
        for index, reply, answer in run_isolated(
            calls, jobs=host.cores(), timeout=timeout, preload=_PRELOAD, variables=toolchain.ON_CPU
        ):
            wanted = requests[index]
            if reply.ending != "returned":
                outcomes[index] = failures.from_reply(reply, wanted.flags)
            elif isinstance(answer, str):
                outcomes[index] = failures.from_message(answer, wanted.text, reply.log)
            else:
                outcomes[index] = _finished(wanted, folders[index], answer)
            if dump_to is not None and folders[index].is_dir():
                shutil.copytree(folders[index], dump_to, dirs_exist_ok=True)
    return [outcomes[index] for index in range(len(requests))]


def _finished(wanted: Request, folder: Path, kinds: tuple[str, ...]) -> Assignment | XlaError:
    try:
        assignment = read_compiled(folder)
    except InputError as error:
        return XlaError(
            f"It compiled, but its dump is unreadable. Does a flag limit dumps? {error}"
        )
    return replace(assignment, output_memory_kinds=kinds, backend=backend_name(wanted.target))


def read_compiled(folder: Path) -> Assignment:
    """The first module is the one that was asked for. Autotuning on a GPU may add others."""
    return next(iter(dumps.read_folder(folder)[0].values()))


def _require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.glob("module_0000.*"))):
        raise InputError(f"{folder} is a file, or already holds a dump. Give dump_to a new folder.")


def _compile(wanted: Request, library: Path, folder: Path) -> tuple[str, ...] | str:
    """In the child. Returns the outputs' memory kinds, or the words with which XLA refused."""
    import numpy
    from jaxlib import xla_client

    toolchain.set_flags(wanted.flags, folder)
    options = xla_client.CompileOptions()
    try:
        parsed = program.parse(wanted.text)
        replicas, partitions = parsed.devices(wanted.replicas, wanted.partitions)
        count = checked_count("replicas times partitions", replicas * partitions, MAX_DEVICES)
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
        for name in parsed.custom_call_targets:
            for typed in (True, False):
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
