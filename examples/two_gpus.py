"""Two requests on one event loop, each on its own GPU: with a plain switch, and with a guard."""

import asyncio
import contextlib
import sys

import towline
from towline.testing import simulated_devices


@contextlib.contextmanager
def two_devices():
    """Yields a description of the devices, and a CUDA library's functions to get and set one."""
    try:
        with towline.CUDAGuard(1):
            pass
    except towline.DeviceError:
        with simulated_devices(2) as simulation:
            yield "two simulated devices", simulation.current, simulation.set
        return
    if cupy := sys.modules.get("cupy"):  # the guard has loaded CuPy, or else torch
        yield "two real devices", cupy.cuda.runtime.getDevice, cupy.cuda.runtime.setDevice
    else:
        import torch

        yield "two real devices", torch.cuda.current_device, torch.cuda.set_device


async def main():
    with two_devices() as (kind, get_device, set_device):

        @contextlib.contextmanager
        def plain_switch(index):  # what `cupy.cuda.Device` and `torch.cuda.device` do
            before = get_device()
            set_device(index)
            try:
                yield
            finally:
                set_device(before)

        async def request(switch, index):
            with switch(index):
                await asyncio.sleep(0)  # the other request runs here
                return get_device()

        print(f"On {kind}:")
        for name, switch in [("plain switch", plain_switch), ("CUDAGuard", towline.CUDAGuard)]:
            set_device(0)
            got = await asyncio.gather(request(switch, 1), request(switch, 0))
            verdict = "right" if (got, get_device()) == ([1, 0], 0) else "LEAKED"
            print(f"  {name}: asked for [1, 0], ran on {got}, left on {get_device()}: {verdict}")


if __name__ == "__main__":
    asyncio.run(main())
