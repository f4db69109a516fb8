# The pinned toolchains beside the latest: explore run -f reports/toolchains.yaml
notebooks:
  - notebook: nvshmem_coloring
    toolchain: {xla-gpu: [0.10.0, latest]}
  - notebook: allreduce_sweep
    toolchain: {tvm: [0.27.0.post1, latest]}
  - notebook: split_vs_slice
    toolchain: {torch-xla: [2.9.0, latest]}
  - notebook: operator_support
    toolchain: {torch-xla: [2.9.0, latest]}

known:
  - weekly.yaml
