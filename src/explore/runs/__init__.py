"""The stored format: what `batch` writes and `report` reads. docs/format.md describes it."""
