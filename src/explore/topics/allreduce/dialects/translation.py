"""CUDA, Metal or OpenCL source as CUDA C++ for builtins.h. Every line keeps its number."""

import math
import re

from explore.cuda import NotModelled
from explore.cuda.host_code import without_comments
from explore.topics.allreduce.devices.cuda import without_includes
from explore.topics.allreduce.dialects import local_arrays
from explore.topics.allreduce.kernels import Kernel

MAX_CHARACTERS = 200_000
_WARP_FUNCTION = re.compile(
    r"\b__(?:shfl(?:_up|_down|_xor)?_sync|activemask|syncwarp|ballot_sync)\b"
)
_SHARED = {"metal": "threadgroup", "opencl": "(?:__)?local"}
_KEYWORDS = {
    "metal": {"kernel": "__global__", "device|thread": "", "constant": "const"},
    "opencl": {
        "(?:__)?kernel": "__global__",
        "(?:__)?(?:global|private)": "",
        "(?:__)?constant": "const",
        "restrict": "__restrict__",
    },
}
_METAL_KERNEL = re.compile(r"(\bkernel\b[^(;{]*\()([^{;]*)\)(\s*)\{")
_ATTRIBUTE = re.compile(r"\[\[\s*(\w+)\s*(?:\(([^)]*)\))?\s*\]\]")
_INDEX = "(::threadIdx.x + ::blockDim.x * (::threadIdx.y + ::blockDim.y * ::threadIdx.z))"
_METAL_VECTORS = {
    "thread_position_in_threadgroup": "::threadIdx",
    "thread_position_in_grid": "::threadIdx",
    "threadgroup_position_in_grid": "::blockIdx",
    "threads_per_threadgroup": "::blockDim",
    "threads_per_grid": "::blockDim",
    "threadgroups_per_grid": "::gridDim",
}
_METAL_NUMBERS = {
    "thread_index_in_threadgroup": _INDEX,
    "thread_index_in_simdgroup": f"{_INDEX} % DIALECT_LANES",
    "simdgroup_index_in_threadgroup": f"{_INDEX} / DIALECT_LANES",
    "threads_per_simdgroup": "DIALECT_LANES",
    "simdgroups_per_threadgroup": "({threads} + DIALECT_LANES - 1) / DIALECT_LANES",
}


def translate(kernel: Kernel) -> str:
    if len(kernel.source) > MAX_CHARACTERS:
        raise NotModelled(f"The simulator takes a source of up to {MAX_CHARACTERS:,} characters.")
    # A return compiles to a jump to the kernel's end, which looks like a branch that was not taken.
    text = without_comments(kernel.source, keep_quoted=True)
    text = re.sub(r"\breturn(\s*);", r'{ asm volatile("dialect.return;"); return\1; }', text)
    if kernel.target == "cuda":
        return local_arrays.mark(_WARP_FUNCTION.sub(r"dialect::\g<0>", without_includes(text)))
    text = re.sub(r"(?m)^[ \t]*#[ \t]*include[ \t]*<.*", "", text)
    if kernel.target == "metal":
        text = _METAL_KERNEL.sub(lambda found: _metal_head(found, kernel), text)
    for keyword, in_cuda in _KEYWORDS[kernel.target].items():
        text = re.sub(rf"\b(?:{keyword})\b", in_cuda, text)
    # In a pointer's type the word only says where it points, which CUDA does not need to know.
    shared = rf"\b{_SHARED[kernel.target]}\b"
    if re.search(rf"__global__[^(;{{]*\([^{{;]*{shared}", text):
        raise NotModelled(
            "The simulator does not model shared memory that is passed as an argument."
        )
    return local_arrays.mark(
        re.sub(shared, "__shared__", re.sub(rf"{shared}(?=[\w\s:<>]*[*&])", "", text))
    )


def _metal_head(head: re.Match[str], kernel: Kernel) -> str:
    """Buffers stay as parameters. A thread's position and its like become local variables."""
    buffers: list[str] = []
    variables = []
    for parameter in head[2].split(","):
        attribute = _ATTRIBUTE.search(parameter)
        declared = " ".join(_ATTRIBUTE.sub("", parameter).split())
        name = attribute[1] if attribute else "buffer"
        if name == "buffer" and (not attribute or attribute[2].strip() == str(len(buffers))):
            buffers.append(declared)
        elif name == "buffer":
            raise NotModelled("The simulator needs buffers numbered 0 and 1, in that order.")
        elif name in _METAL_NUMBERS:
            value = _METAL_NUMBERS[name].format(threads=math.prod(kernel.shape))
            variables.append(f"{declared} = {value};")
        elif name in _METAL_VECTORS:
            axes = int(found[1]) if (found := re.search(r"(?:int|short)([23])\b", declared)) else 1
            if math.prod(kernel.shape[: 3 - axes]) > 1:
                raise NotModelled(
                    f"[[{name}]] has too few axes for a block of {kernel.shape[::-1]}."
                )
            parts = ", ".join(f"{_METAL_VECTORS[name]}.{axis}" for axis in "xyz"[:axes])
            variables.append(f"{declared} = {{{parts}}};" if axes > 1 else f"{declared} = {parts};")
        else:
            raise NotModelled(f"The simulator does not model [[{name}]].")
    line_breaks = "\n" * head[2].count("\n")
    return f"{head[1]}{', '.join(buffers)}){line_breaks}{head[3]}{{ {' '.join(variables)}"
