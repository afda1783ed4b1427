"""The pool on CUDA devices, and the choice of a task's device."""
