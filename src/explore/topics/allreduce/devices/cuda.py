"""CUDA source on an NVIDIA GPU, through CuPy."""

import re

from explore import host
from explore.cuda import nvrtc
from explore.topics.allreduce.devices.batches import Launch, Outcome, Ran, entry_point, refusal

NAME = "cupy:cuda"
_TVM_HEADERS = re.compile(r"(?ms)^#ifdef __CUDACC_RTC__\n.*?^#endif$")
_USUAL_HEADERS = re.compile(
    r'(?m)^[ \t]*#[ \t]*include[ \t]*[<"]'
    r"(?:(?:cuda|cuda_runtime|device_launch_parameters|float|limits|math|stdint|stdio)\.h"
    r'|c(?:float|limits|math|stdint|stdio))[>"]'
)
_KERNEL_OR_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|(?:void\s+)?__global__\b", re.DOTALL)


def without_includes(source: str) -> str:
    """Drop the includes that are slow to compile, or need a toolkit. Lines keep their numbers."""
    text = _TVM_HEADERS.sub(lambda found: "\n" * found[0].count("\n"), source, count=1)
    return _USUAL_HEADERS.sub("", text)


def with_c_linkage(source: str) -> str:
    """The source without those includes, and with a kernel that is found by its plain name."""

    def unmangled(found: re.Match[str]) -> str:
        return found[0] if found[0].startswith("/") else f'extern "C" {found[0]}'

    text = without_includes(source)
    if not re.search(r'extern\s*"C"', text):
        text = _KERNEL_OR_COMMENT.sub(unmangled, text)
    return f"#line 1\n{text}"


def absent(device: str) -> str | None:
    if why := host.obstacle("cuda", "cupy"):
        return why
    return None if device in ("auto", "cuda") else f"the device is {device}; choose cuda or auto"


def run(launches: list[Launch], device: str) -> list[Outcome]:
    import cupy

    gpu = cupy.cuda.Device()
    name, limits = cupy.cuda.runtime.getDeviceProperties(gpu.id)["name"].decode(), gpu.attributes
    axes = [limits[f"MaxBlockDim{axis}"] for axis in "XYZ"]
    outcomes: list[Outcome] = []
    for kernel, inputs in launches:
        if refused := refusal(kernel, name, limits["MaxThreadsPerBlock"], axes):
            outcomes.append(refused)
            continue
        code = nvrtc.PRELUDE + with_c_linkage(kernel.source)
        compiled = cupy.RawKernel(code, entry_point(kernel.source))
        outputs = []
        for data in inputs:
            output = cupy.full(data.shape[:-1], float("nan"), dtype="float32")
            compiled((1,), kernel.shape[::-1], (cupy.asarray(data), output))
            outputs.append(cupy.asnumpy(output))
        outcomes.append(Ran(outputs, "accelerator", name))
    return outcomes
