"""Comparing, sweeping, timing and reproducing. Nothing here knows a topic."""
