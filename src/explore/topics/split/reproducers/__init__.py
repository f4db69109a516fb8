"""Findings as scripts that need only torch and torch-xla wherever that is possible."""
