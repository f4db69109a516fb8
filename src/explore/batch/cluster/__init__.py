"""A Dask cluster as the venue. Only `--scheduler` imports Dask."""
