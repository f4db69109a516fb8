# What `make reports` runs. docs/plans.md lists every key.
every: 7d
timeout: 30m

notebooks:
  - split_vs_slice
  - operator_support
  - allreduce_sweep
  - rotary_correctness
  - fp8_scale_recipes
  - nvshmem_coloring
  - all # the rest of notebooks/, such as what `explore new` writes

known:
  - cause: functionalization is off
    note: Views are unsafe on torch-xla without functionalization. Cut with slices, or turn it on.
    link: https://github.com/pytorch/xla/issues/8640
    expires: 2027-06-30
  - check: split/write_slice_after_break
    case: {mode: compile}
    note: Under torch.compile, a write to a slice from before a graph break lands in the wrong place.
    expires: 2027-06-30
  - &silent
    notebook: operator_support
    cause: 'amax: wrong shape'
    note: Silently wrong on torch-xla 2.9. The page of operator_support shows the call.
    expires: 2027-06-30
  - {<<: *silent, cause: 'amin: wrong shape'}
  - {<<: *silent, cause: 'amax: wrong NaN or infinity'}
  - {<<: *silent, cause: 'amin: wrong NaN or infinity'}
  - {<<: *silent, cause: 'avg_pool2d: wrong values'}
  - {<<: *silent, cause: 'chunk_cat: wrong values'}
  - {<<: *silent, cause: 'count_nonzero: wrong dtype'}
  - {<<: *silent, cause: 'linalg_inv_ex: wrong shape'}
  - {<<: *silent, cause: 'native_batch_norm: wrong values'}
  - {<<: *silent, cause: 'native_dropout: wrong values'}
  - {<<: *silent, cause: 'norm: wrong values'}
  - {<<: *silent, cause: 'rrelu_with_noise: equal draws'}
  - {<<: *silent, cause: 'argmax: wrong values'}
  - {<<: *silent, cause: 'argmin: wrong values'}
  - {<<: *silent, cause: 'as_strided: wrong gradient'}
  - {<<: *silent, cause: 'as_strided: wrong values'}
  - {<<: *silent, cause: 'as_strided_scatter: wrong values'}
  - {<<: *silent, cause: 'avg_pool3d: wrong values'}
  - {<<: *silent, cause: 'cross: wrong gradient'}
  - {<<: *silent, cause: 'diag: wrong gradient'}
  - {<<: *silent, cause: 'diagonal: wrong gradient'}
  - {<<: *silent, cause: 'diagonal: wrong values'}
  - {<<: *silent, cause: 'diagonal_scatter: wrong values'}
  - {<<: *silent, cause: 'elu: wrong gradient'}
  - {<<: *silent, cause: 'embedding_bag_forward_only: wrong values'}
  - {<<: *silent, cause: 'hardsigmoid: wrong gradient'}
  - {<<: *silent, cause: 'hardswish: wrong gradient'}
  - {<<: *silent, cause: 'hardtanh: wrong gradient'}
  - {<<: *silent, cause: 'linalg.matrix_norm: wrong values'}
  - {<<: *silent, cause: 'linalg.matrix_rank: wrong shape'}
  - {<<: *silent, cause: 'linalg.svdvals: wrong gradient'}
  - {<<: *silent, cause: 'linalg_svd: wrong shape'}
  - {<<: *silent, cause: 'linalg_vector_norm: wrong NaN or infinity'}
  - {<<: *silent, cause: 'logdet: wrong gradient'}
  - {<<: *silent, cause: 'logsumexp: wrong NaN or infinity'}
  - {<<: *silent, cause: 'max_pool2d: wrong gradient'}
  - {<<: *silent, cause: 'max_pool3d: wrong gradient'}
  - {<<: *silent, cause: 'selu: wrong gradient'}
  - {<<: *silent, cause: 'norm.nuc: wrong values'}
  - {<<: *silent, cause: 'pdist_forward: wrong NaN or infinity'}
  - {<<: *silent, cause: 'pixel_shuffle: wrong shape'}
  - {<<: *silent, cause: 'split_with_sizes: wrong values'}
  - {<<: *silent, cause: 'std: wrong gradient'}
  - {<<: *silent, cause: 'transpose_: wrong shape'}
  - {<<: *silent, cause: 'upsample_bilinear2d: wrong values'}
  - {<<: *silent, cause: 'upsample_nearest2d: wrong values'}
  - {<<: *silent, cause: 'contiguous, write: wrong values'}
  - {<<: *silent, cause: 'expand, write to the view: wrong values'}
  - {<<: *silent, cause: 'split: wrong values'}
  - {<<: *silent, cause: 'sync, write to the base: wrong values'}
  - {<<: *silent, cause: 'sync, write to the view: wrong values'}
  - {<<: *silent, cause: 'unfold, write to the view: wrong values'}
  - &raises
    notebook: operator_support
    cause: 'raises: Check failed: !runtime::sys_util::GetEnvBool("XLA_DISABLE_FUNCTIONALIZATION", false)'
    note: torch-xla 2.9 raises here, so nothing goes wrong unnoticed.
    expires: 2027-06-30
  - {<<: *raises, cause: 'raises: Concatenate expects at least one argument'}
  - {<<: *raises, cause: 'raises: Error while lowering: aten::as_strided'}
  - {<<: *raises, cause: 'raises: Invalid dimension size N'}
  - {<<: *raises, cause: 'raises: NotImplementedError: Could not run ''aten::_sparse_coo_tensor_with_dims_and_tensors'' with arguments'}
  - {<<: *raises, cause: 'raises: The operator aten::unfold appears to be a view operator'}
  - {<<: *raises, cause: 'raises: The operator aten::view_as_complex appears to be a view operator'}
  - {<<: *raises, cause: 'raises: Expected a proper Tensor but got None (or an undefined Tensor in C++) for argument #N ''LU'''}
  - {<<: *raises, cause: 'raises: The operator aten::view_as_real appears to be a view operator'}
  - {<<: *raises, cause: 'raises: Type not supported: ComplexHalf'}
  - &crashes
    notebook: operator_support
    cause: 'roll: crash'
    note: torch-xla 2.9 kills the process here.
    expires: 2027-06-30
  - {<<: *crashes, cause: 'nn.functional.nll_loss: crash'}
  - cause: "cuda: a data race"
    note: TVM's CUDA source drops the warp syncs that its IR asks for. allreduce.mend inserts them.
    link: https://github.com/apache/tvm/pull/17632
    expires: 2027-06-30
  - cause: "metal: a shuffle out of range"
    note: At 32 lanes these are right only if the hardware wraps the lane.
    expires: 2027-06-30
  - check: rotary/model
    case: {model: phimoe}
    note: In transformers 5.27, Phi-MoE uses its short LongRoPE factors at every length.
    expires: 2027-06-30
  - check: coloring/parameters
    case: {module: bare psum}
    note: A collective straight on a parameter colors the caller's buffer. Put an op in between.
    expires: 2027-06-30
  - check: coloring/operands
    case: {module: ring}
    note: On jaxlib 0.10.0, a collective on a loop's carry leaves its operand in default memory.
    expires: 2027-06-30
  - check: coloring/operands
    case: {module: donated psum}
    note: On jaxlib 0.10.0, user buffers miss a collective on a donated parameter. Mended by 0.11.
    expires: 2027-06-30
  - check: coloring/operands
    case: {module: sliced kernel}
    note: On jaxlib 0.10.0, dynamic-slice fusion hides a kernel's request for collective memory.
    expires: 2027-06-30
