"""In what order work runs: task graphs, and a scheduler for Dask's."""
