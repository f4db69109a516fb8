"""CUDA source on an NVIDIA GPU, through CuPy. Tested against a mock only."""

import importlib.util
import re

from explore import host
from explore.topics.allreduce.devices.launching import Launch, Outcome, Ran, entry_point, refusal

NAME = "cupy:cuda"
_HEADERS = re.compile(r"(?ms)^#ifdef __CUDACC_RTC__\n.*?^#endif$")
_INTEGERS = (
    "typedef int int32_t; typedef unsigned uint32_t; "
    "typedef long long int64_t; typedef unsigned long long uint64_t;"
)


def standalone(source: str) -> str:
    """TVM's source without its includes, which NVRTC finds only in a full toolkit.

    Every line keeps its number.
    """
    return _HEADERS.sub(lambda found: _INTEGERS + "\n" * found[0].count("\n"), source, count=1)


def absent(device: str) -> str | None:
    if "cuda" not in host.devices():
        return "there is no NVIDIA GPU here; allreduce.save() takes the kernels to a host with one"
    if device not in ("auto", "cuda"):
        return f"the device is {device}; choose cuda or auto"
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed. Run: pip install cupy-cuda12x"
    return None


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
        compiled, outputs = (
            cupy.RawKernel(standalone(kernel.source), entry_point(kernel.source)),
            [],
        )
        for data in inputs:
            output = cupy.full(data.shape[:-1], float("nan"), dtype="float32")
            compiled((1,), kernel.shape[::-1], (cupy.asarray(data), output))
            outputs.append(cupy.asnumpy(output))
        outcomes.append(Ran(outputs, "accelerator", name))
    return outcomes
