"""CuPy: it uses the real CUDA devices, whose device and streams have carriers."""

import cupy

from towline.guards.context.compatibility import require
from towline.guards.cuda import devices
from towline.guards.cuda.cupy_library import CuPy


def activate() -> None:
    if cupy.cuda.runtime.is_hip:
        raise RuntimeError("it was built for ROCm")
    require(cupy.cuda, "get_current_stream", "runtime.getDevice", "Stream.ptds")
    devices.add_library(CuPy)
