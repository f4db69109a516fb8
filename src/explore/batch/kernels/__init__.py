"""Executing one notebook: its kernel, the guard above that, and the runner's handle on both."""
