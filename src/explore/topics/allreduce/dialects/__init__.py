"""CUDA, Metal and OpenCL on the one PTX simulator, at any warp width.

translation    rewrites each language as CUDA C++, which builtins.h completes
instructions   the made-up PTX instructions that builtins.h emits, and what they do
local_arrays   gives each local array its name and its bounds
programs       compiles many kernels at once, without the optimizer
"""
