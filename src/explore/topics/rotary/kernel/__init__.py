"""Our rotary kernel: `apply` checks the operands, and `cpu` or `gpu` does the work."""
