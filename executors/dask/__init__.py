"""The pool on a Dask cluster, and what its tasks do on Dask's workers."""
