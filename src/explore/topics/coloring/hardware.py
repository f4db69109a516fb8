"""XLA's own tests executed: one replica in each process, joined by its distributed runtime.

Every rank binds and connects on the loopback interface. On CUDA, only one rank has ever been run.
"""

import functools
import os
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from explore import host, packages, validate
from explore.measure.reproducers.scripts import calling_again
from explore.results import Case, Metric, Result, Results
from explore.running import interrupts
from explore.running.calls import run_calls
from explore.running.processes import Isolation
from explore.topics.coloring.assignment import Assignment
from explore.topics.coloring.compiler import compilation, hlo_text, pjrt, toolchain
from explore.topics.coloring.compiler.toolchain import XlaError
from explore.topics.coloring.experiments import compile_originals, flags_of, judge
from explore.topics.coloring.programs import PROGRAMS

MAX_RANKS = 16
_NEEDED = ("jax", "jaxlib", "protobuf", "cloudpickle")
_LOOPBACK = "127.0.0.1"
_VARIABLES = {
    "cpu": toolchain.ON_CPU,
    "cuda": {
        "JAX_PLATFORMS": "cuda",
        "XLA_FLAGS": "",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "NCCL_SOCKET_IFNAME": "lo",
        "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
    },
}
_T = TypeVar("_T")


@dataclass(frozen=True)
class Rank:
    """What one process saw."""

    platform: str  # as the runtime names it: "cpu" or "gpu"
    outputs: list[Any]
    memory_kinds: list[str]  # of the inputs, then of the outputs
    assignment: Assignment | None  # on a GPU, of the executable that ran


@interrupts.scope()
def execute_originals(
    ranks: int | Iterable[int] = (2, 4), *, device: str = "auto", timeout: float = 120.0
) -> Results:
    """Run the first program on a GPU, and the third across each number of processes in `ranks`.

    Where there are fewer GPUs than ranks, the third runs on the CPU, and its evidence says so.
    """
    counts = [
        validate.whole_number("ranks", count, 1, MAX_RANKS)
        for count in (ranks if isinstance(ranks, Iterable) else [ranks])
    ]
    validate.timeout(timeout)
    gpus, why_none = usable_gpus(device)
    results = [
        execute_original("plain_all_reduce", count, "cuda" if gpus >= count else "cpu", timeout)
        for count in dict.fromkeys(counts)
    ]
    if gpus:
        return Results([execute_original("mosaic_kernel", 1, "cuda", timeout), *results])
    return Results([case_of("mosaic_kernel", 1, "cuda").skipped(why_none), *results])


def checks() -> Iterator[Result]:
    """For the hardware command: compiled by this host's JAX, and executed on its GPUs only."""
    gpus, why_none = usable_gpus("auto")
    if gpus:
        yield from compile_originals()
    for program, ranks in (("mosaic_kernel", 1), ("plain_all_reduce", 2), ("plain_all_reduce", 4)):
        if gpus >= ranks:
            yield execute_original(program, ranks, "cuda", timeout=60.0)
        else:
            too_few = f"JAX sees {gpus} of the {ranks} GPUs that this needs. Use a larger host."
            yield case_of(program, ranks, "cuda").skipped(why_none or too_few)


def obstacle() -> str | None:
    """What keeps JAX from a GPU, for `explore doctor`."""
    return usable_gpus("auto")[1] or None


def case_of(program: str, ranks: int, platform: str) -> Case:
    backend = f"xla:{platform.upper()}"
    return Case("coloring/executed", {"program": program, "ranks": ranks}, backend)


def execute_original(program: str, ranks: int, platform: str, timeout: float) -> Result:
    """Run one program with the NVSHMEM flag, or without it on a release that rejects the flag."""
    case, is_kernel = case_of(program, ranks, platform), program == "mosaic_kernel"
    for nvshmem in (True, False):
        try:
            seen = execute(program, ranks, platform, flags_of(nvshmem, not is_kernel), timeout)
            result = _judge_run(case, seen, nvshmem)
        except XlaError as error:
            result = error.as_result(case)
        if result.verdict != "unsupported":
            break
    options = {"ranks": [] if is_kernel else [ranks], "device": platform, "timeout": timeout}
    return calling_again([result], execute_originals, [], options)[0]


def _judge_run(case: Case, seen: list[Rank], nvshmem: bool) -> Result:
    program, ranks = str(case.values["program"]), len(seen)
    on_gpu = all(rank.platform != "cpu" for rank in seen)
    metrics = {}
    if program == "mosaic_kernel":  # its handler writes nothing, so its values mean nothing
        kinds = sorted({kind for rank in seen for kind in rank.memory_kinds})
        right = kinds == ["device"]
        detail = f"The memory kind of the input and the output is {' and '.join(kinds)}."
    else:
        got, total = [int(rank.outputs[0]) for rank in seen], sum(range(ranks))
        right, metrics = got == [total] * ranks, {"value": Metric(got[0])}
        detail = f"The ranks got {got}; the sum of their ids is {total}."
    if not on_gpu:
        detail += " It ran on the CPU over loopback, with no NVSHMEM and no collective memory."
    elif not nvshmem:
        detail += " This jaxlib has no NVSHMEM, so it ran without that flag."
    case = case.ran_on("accelerator" if on_gpu else "cpu")
    if not (compiled := seen[0].assignment):
        return case.result("pass" if right else "wrong", detail, metrics)
    colors = judge(case.having(nvshmem=nvshmem, user_buffers=program != "mosaic_kernel"), compiled)
    verdict = colors.verdict if right else "wrong"
    detail, metrics = f"{detail} {colors.detail}", colors.metrics | metrics
    return case.result(verdict, detail, metrics, artifacts=colors.artifacts)


def usable_gpus(device: str) -> tuple[int, str]:
    """How many GPUs JAX can run on; if none, also why, and what would change that."""
    if "cuda" in host.devices() and (absent := packages.missing(_NEEDED, "coloring")):
        return 0, absent
    if host.pick_device(device, among=("cuda", "cpu"), library="jax") != "cuda":
        why = host.obstacle("cuda", "jax")
        return 0, why or "The device is cpu. Choose cuda or auto to use the NVIDIA GPU."
    try:
        return run_ranks(_count_devices, 1, "cuda", compilation.TIMEOUT)[0], ""
    except XlaError as error:
        return 0, f"JAX cannot start on the GPU: {error}"


def _count_devices(rank: int) -> int:
    import jax

    return len(jax.devices())


def execute(
    program: str, ranks: int, platform: str, flags: Mapping[str, str], timeout: float
) -> list[Rank]:
    """Run one of `PROGRAMS` on `platform`, which is "cpu" or "cuda"."""
    if absent := packages.missing(_NEEDED, "coloring"):
        raise XlaError(absent, "skipped")
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        address = f"{_LOOPBACK}:{probe.getsockname()[1]}"

    def work(scratch: str, rank: int) -> Rank:
        import jax
        import numpy
        from jaxlib import _jax, xla_client

        dump = Path(scratch, str(rank))
        if platform == "cuda":
            toolchain.set_flags(flags, dump)
        client = _join(address, ranks, rank, platform)
        parsed = hlo_text.Program(PROGRAMS[program])
        for name, typed in parsed.custom_calls:
            if platform == "cuda":
                pjrt.Plugin(toolchain.plugin_library()).do_nothing_for(name, typed=typed)
            else:
                jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(pjrt.TYPED_HANDLER))

        first_of = {device.process_index: device for device in reversed(client.devices())}
        devices = [first_of[process] for process in range(ranks)]
        options = xla_client.CompileOptions()
        options.num_replicas = ranks
        placement = numpy.array([[device.id] for device in devices])
        options.device_assignment = xla_client.DeviceAssignment.create(placement)
        module = _jax.mlir.hlo_to_stablehlo(parsed.serialized)
        executable = client.compile_and_load(module, xla_client.DeviceList(tuple(devices)), options)

        inputs = [numpy.array([[1, 2, 3, 4]], "int32")] if program == "mosaic_kernel" else []
        arguments = [jax.device_put(each, devices[rank]) for each in inputs]
        shards = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
        results = [shard.block_until_ready() for (shard,) in shards]
        seen = Rank(
            devices[rank].platform,
            [numpy.array(result) for result in results],
            [array.sharding.memory_kind for array in (*arguments, *results)],
            compilation.read_compiled(dump) if platform == "cuda" else None,
        )
        jax.distributed.shutdown()
        return seen

    with tempfile.TemporaryDirectory(prefix="explore-xla-", ignore_cleanup_errors=True) as scratch:
        return run_ranks(functools.partial(work, scratch), ranks, platform, timeout, flags)


def run_ranks(
    work: Callable[[int], _T],
    ranks: int,
    platform: str,
    timeout: float,
    flags: Mapping[str, str] | None = None,
) -> list[_T]:
    """`work(rank)` in each of `ranks` processes. The first that fails ends the others.

    Left alone, they would wait for it in a collective until the heartbeat timed out.
    """
    outcomes = run_calls(
        f"running on {platform}, rank",
        [functools.partial(work, rank) for rank in range(ranks)],
        Isolation(ranks, timeout, compilation.JAX_PRELOAD, _VARIABLES[platform]),
        until=lambda _, outcome: outcome.ending != "returned",
    )
    unfinished = [pair for pair in enumerate(outcomes) if pair[1].ending != "returned"]
    if unfinished:
        rank, outcome = min(unfinished, key=lambda pair: pair[1].ending == "interrupted")
        raise toolchain.from_outcome(outcome, flags or (), f"Rank {rank} of {ranks}")
    return [outcome.value for outcome in outcomes]


def _join(address: str, ranks: int, rank: int, platform: str) -> Any:
    """This rank's client, which sees the devices of all of them. Seen on jax 0.10.0 to 0.12.1."""
    import jax
    from jax._src import distributed, xla_bridge
    from jax.extend import backend
    from jaxlib import _jax

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]  # gRPC would send even loopback traffic there
    if ranks == 1:
        return backend.get_backend(platform)
    jax.distributed.initialize(
        address,
        ranks,
        rank,
        local_device_ids=[rank],
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    if platform == "cuda":
        return backend.get_backend(platform)
    # By default Gloo listens on whatever the host's name resolves to.
    collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, _LOOPBACK)
    return xla_bridge.make_cpu_client(collectives=collectives)
