"""For tests of code that uses towline."""

from towline.guards.cuda.simulation import simulated_devices

__all__ = ["simulated_devices"]
