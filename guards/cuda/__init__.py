"""CUDA guards, the driver interface, and CuPy, torch and the simulation behind it."""
