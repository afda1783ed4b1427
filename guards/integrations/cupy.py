"""CuPy: it is the driver of the real CUDA devices, whose device and streams have carriers."""

from towline.guards.cuda import devices
from towline.guards.cuda.cupy_driver import CuPyDevices


def activate() -> None:
    devices.install_real(CuPyDevices())
