"""Where the compiler is, which GPUs and flags it can be given, and what its failures mean."""

import importlib.metadata
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from explore import packages
from explore.errors import InputError, nearest, one_of
from explore.results import FINDINGS, Case, Result, Verdict
from explore.running.outcomes import Outcome
from explore.topics.coloring.dump.requests import NVSHMEM, SYMMETRIC_BUFFERS, USER_BUFFERS

Flags = Mapping[str, bool | int | float | str]

# For a child that is to stay on the CPU, and never look for another device.
ON_CPU = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "", "TF_CPP_MIN_LOG_LEVEL": "1"}

_PLUGIN = "jax-cuda-pjrt"  # for either release of CUDA
_CUDA_WHEELS = {"nvidia-cuda-nvcc-cu12": "nvidia/cuda_nvcc", "nvidia-cuda-nvcc": "nvidia/cu13"}
_DUMP_FLAGS = ("xla_dump_to", "xla_dump_hlo_as_text", "xla_dump_hlo_as_proto")


class XlaError(InputError):
    """XLA refused, aborted or hung. `verdict` says which, and `log` is what it printed."""

    def __init__(self, message: str, verdict: Verdict = "error", log: str = "") -> None:
        super().__init__(message)
        self.verdict, self.log = verdict, log

    def as_result(self, case: Case) -> Result:
        first, _, rest = str(self).partition("\n")
        kept = {"message": str(self) if rest else "", "log": self.log}
        return case.result(self.verdict, first, artifacts=kept if self.verdict in FINDINGS else {})


def release() -> str:
    return importlib.metadata.version("jaxlib")


def plugin_library() -> Path:
    """The GPU plugin that matches jaxlib."""
    absent = packages.missing(["jaxlib", "protobuf", "cloudpickle", _PLUGIN], "coloring")
    if absent or not (plugin := packages.find(_PLUGIN)):
        raise XlaError(str(absent), "skipped")
    plugin = next((each for each in packages.builds(_PLUGIN) if each.version == release()), plugin)
    if plugin.version != release():
        mismatch = f"jaxlib is {release()} and {plugin.name} is {plugin.version}"
        cure = f"Run: pip install {plugin.name}=={release()}"
        raise XlaError(f"{mismatch}; they must be of one release. {cure}", "skipped")
    cuda = packages.key(plugin.name).split("-")[1]  # such as cuda12
    return Path(str(plugin.locate_file(f"jax_plugins/xla_{cuda}/xla_cuda_plugin.so")))


@dataclass(frozen=True)
class Target:
    """A GPU, of which XLA needs only this description. Sizes are in bytes. A core is an SM."""

    name: str
    capability: tuple[int, int]
    cores: int
    fpus_per_core: int
    shared_memory_per_core: int
    l2_cache: int
    memory: int
    bytes_per_second: int
    clock_ghz: float

    def config(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        major, minor = self.capability
        return f"""
            platform_name: "CUDA"
            device_description_str: {f"NVIDIA {self.name}"!a}
            dnn_version_info {{ major: 9 minor: 7 }}
            runtime_version {{ major: 12 minor: 8 }}
            gpu_device_info {{
              cuda_compute_capability {{ major: {major} minor: {minor} }}
              core_count: {self.cores}
              fpus_per_core: {self.fpus_per_core}
              clock_rate_ghz: {self.clock_ghz}
              device_memory_size: {self.memory}
              memory_bandwidth: {self.bytes_per_second}
              l2_cache_size: {self.l2_cache}
              shared_memory_per_core: {self.shared_memory_per_core}
              shared_memory_per_block_optin: {self.shared_memory_per_core - 1024}
              shared_memory_per_block: 49152
              threads_per_warp: 32
              threads_per_block_limit: 1024
              threads_per_core_limit: 2048
              registers_per_block_limit: 65536
              registers_per_core_limit: 65536
              block_dim_limit_x: 2147483647
              block_dim_limit_y: 65535
              block_dim_limit_z: 65535
            }}"""


TARGETS = {
    target.name: target
    for target in (
        Target("A100", (8, 0), 108, 64, 167936, 41943040, 85100068864, 2039040000000, 1.41),
        Target("H100", (9, 0), 132, 128, 233472, 52428800, 84929347584, 3352320000000, 1.98),
        Target("B200", (10, 0), 148, 128, 233472, 132644864, 191502876672, 7672320000000, 1.965),
    )
}


def find_target(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    name = str(target).strip().upper()
    one_of("target", name, TARGETS)
    return TARGETS[name]


def checked_flags(flags: Flags | None) -> dict[str, str]:
    if flags is not None and not isinstance(flags, Mapping):
        raise InputError(f"flags is a dict, such as {{{NVSHMEM!r}: True}}, not {flags!r}.")
    as_text = {}
    for given, setting in (flags or {}).items():
        name = str(given).removeprefix("--")
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise InputError(f"{given!r} is not a flag's name. Give its value as the dict's value.")
        if name in _DUMP_FLAGS:
            raise InputError(f"{name} is set for you. To keep the dump, pass dump_to=FOLDER.")
        if not isinstance(setting, bool | int | float | str | os.PathLike):
            raise InputError(f"{name} takes a bool, a number or text, not {setting!r}.")
        as_text[name] = str(setting).lower() if isinstance(setting, bool) else str(setting)
    return as_text


def set_flags(flags: Mapping[str, str], dump_to: Path) -> None:
    """In a child, before XLA's first call: it reads the variable once."""
    settings = {}
    if wheel := packages.find("ptxas"):  # with libdevice; XLA alone finds it only in some layouts
        folder = wheel.locate_file(_CUDA_WHEELS[packages.key(wheel.name)])
        settings["xla_gpu_cuda_data_dir"] = str(folder)
    settings |= {**flags, **dict(zip(_DUMP_FLAGS, (str(dump_to), "true", "true"), strict=True))}
    quoted = {name: re.sub(r'(["\\])', r"\\\1", text) for name, text in settings.items()}
    os.environ["XLA_FLAGS"] = " ".join(f'--{name}="{text}"' for name, text in quoted.items())


_LOG_PREFIX = r"(?m)^[{}]\d{{4}} [\d:.]+ +\d+ [\w.-]+:\d+\] (.*)"
_COMMON_FLAGS = (NVSHMEM, USER_BUFFERS, SYMMETRIC_BUFFERS)
_LONGEST_MESSAGE = 4000


def from_outcome(outcome: Outcome, flags: Iterable[str], who: str = "The compiler") -> XlaError:
    """For a child that raised, died or ran out of time, or that was interrupted."""
    if outcome.ending == "interrupted":
        return XlaError(outcome.detail, "skipped")
    if unknown := re.search(r"Unknown flags? in XLA_FLAGS: (.*)", outcome.log):
        names = [name for name in flags if f"--{name}=" in unknown[1]]
        if names == [NVSHMEM]:
            return _without_nvshmem(outcome.log)
        name = next((name for name in names if name != NVSHMEM), unknown[1])
        hint = nearest(name, _COMMON_FLAGS) if name.startswith("xla") else ""
        message = f"Unknown flag {name!r}: jaxlib {release()} does not have it.{hint}"
        return XlaError(message, log=outcome.log)
    if outcome.ending == "timeout":
        return XlaError(
            f"{who} was {outcome.detail}. Raise timeout to wait.", "timeout", outcome.log
        )
    if "Flag parsing failed" in outcome.log:
        message = " ".join(re.findall(_LOG_PREFIX.format("E"), outcome.log))
        return XlaError(f"XLA refused a flag's value. {message}".strip(), log=outcome.log)
    if outcome.ending == "crash":
        fatal = re.findall(_LOG_PREFIX.format("F"), outcome.log)
        message = f"{who} crashed: {outcome.detail}. {fatal[0] if fatal else ''}"
        return XlaError(message.strip(), "crash", outcome.log)
    return XlaError(outcome.detail, log=outcome.log)


def from_message(message: str, text: str, log: str = "") -> XlaError:
    """For a program that XLA refused: its own words, led by the line that they are about."""
    if "NVSHMEM" in message and re.search(r"(?i)enum|unknown|invalid value", message):
        return _without_nvshmem(message)
    message = re.sub(r"^[A-Z_]+: ", "", message.strip())[:_LONGEST_MESSAGE]
    lines = text.split("\n")
    number, fault = None, message.partition("\n")[0]
    if placed := re.findall(r"(?:was parsing |-:)(\d+):\d+: (?:error: )?(.*)", message):
        line_number, fault = next((p for p in placed if not p[1].endswith(":")), placed[0])
        number = int(line_number)
    elif named := re.search(r"%([\w.-]+) = ", message):  # the verifier quotes an instruction
        defines = re.compile(rf"(?<![\w.-]){re.escape(named[1])} *= ")
        found = [n for n, line in enumerate(lines, 1) if defines.search(line)]
        number = found[0] if len(found) == 1 else None
    if number is None or not 0 < number <= len(lines):
        return XlaError(message, log=log)
    quoted = lines[number - 1].strip()[:300]
    return XlaError(f"Line {number}: {fault}\n  {quoted}\n\nXLA said: {message}", log=log)


def _without_nvshmem(log: str) -> XlaError:
    message = f"jaxlib {release()} has no NVSHMEM backend. jaxlib 0.10.0 has it."
    return XlaError(message, "unsupported", log)
