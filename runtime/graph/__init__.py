"""Task graphs, and a scheduler that runs Dask's graphs in the same way."""
