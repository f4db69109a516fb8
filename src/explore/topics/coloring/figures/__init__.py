"""Pictures of a buffer assignment: its allocations, and its dataflow graph."""
