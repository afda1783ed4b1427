"""CUDA guards, the driver interface, and NVIDIA's driver, CuPy, torch and the simulation behind it.

`driver` owns devices, contexts and events. A `library` owns arrays, and each thread's current
streams. `devices` says which driver is in force.
"""
