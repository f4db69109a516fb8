# What `make reports` runs. docs/plans.md lists every key.
every: 7d
timeout: 30m

notebooks:
  - split_vs_slice

known:
  - cause: functionalization is off
    note: Views are unsafe on torch-xla without functionalization. Cut with slices, or turn it on.
    link: https://github.com/pytorch/xla/issues/8640
    expires: 2027-06-30
  - check: split/write_slice_after_break
    case: {mode: compile}
    note: Under torch.compile, a write to a slice from before a graph break lands in the wrong place.
    expires: 2027-06-30
