"""Kernels written for the tests, around a few lines of C."""

import numpy as np

from explore.topics import allreduce

_HEADS = {
    "cuda": 'extern "C" __global__ void k(float* A, float* B) { '
    "int t = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);",
    "opencl": "__kernel void k(__global float* A, __global float* B) { int t = get_local_id(0) + "
    "get_local_size(0) * (get_local_id(1) + get_local_size(1) * get_local_id(2));",
    "metal": "kernel void k(device float* A [[ buffer(0) ]], device float* B [[buffer(1)]], "
    "uint index [[thread_index_in_threadgroup]]) { int t = index;",
}


def written(body, threads=8, target="cuda", before="", shape=None):
    """By default each thread `t` has a row of its own, so it can answer in B[t]."""
    source = f"{before}{_HEADS[target]} {body}\n}}\n"
    return allreduce.Kernel(shape or (1, threads, 1), "sum", target, source, "copy")


def run(body, threads=8, target="cuda", before="", **options):
    """Simulate with A[t] = t. The body starts on line 1."""
    data = np.arange(threads).reshape(1, threads, 1)
    return allreduce.simulate(written(body, threads, target, before), data, **options)


def answers(body, *arguments, **options):
    done = run(body, *arguments, **options)
    assert done.hazards == ()
    return done.output.ravel().tolist()
