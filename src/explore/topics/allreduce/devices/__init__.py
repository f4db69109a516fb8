"""Real runtimes and compilers: CuPy, TVM's Metal runtime, OpenCL and NVRTC.

Each runtime's module has `NAME`, `absent(device)` and `run(launches, device)`; `batches` calls
them, in a process of their own.
"""
