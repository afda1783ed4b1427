"""The pool on CUDA devices, the choice of a task's device, and the search of its result."""
