"""For tests of code that uses towline."""

from towline.guards.simulated import simulated_devices

__all__ = ["simulated_devices"]
