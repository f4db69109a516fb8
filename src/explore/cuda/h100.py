"""The GPU that is simulated: an H100 SXM."""

CAPABILITY = 90
BLOCK_THREADS = 1024
SHARED_BYTES = 227 * 1024  # the most that a block may ask for
FOR_TORCH = {
    "name": "NVIDIA H100 80GB HBM3 (simulated)",
    "major": 9,
    "minor": 0,
    "multi_processor_count": 132,
    "total_memory": 80 << 30,
    "L2_cache_size": 50 << 20,
    "warp_size": 32,
    "max_threads_per_multi_processor": 2048,
    "regs_per_multiprocessor": 65536,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": SHARED_BYTES,
    "shared_memory_per_multiprocessor": 228 * 1024,
}
FOR_TRITON = {
    "max_shared_mem": SHARED_BYTES,
    "max_num_regs": FOR_TORCH["regs_per_multiprocessor"],
    "multiprocessor_count": FOR_TORCH["multi_processor_count"],
    "warpSize": 32,
}
