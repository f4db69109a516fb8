"""Driving XLA's GPU compiler in a process of its own, with no GPU."""
