"""Keeps `FusionError` importable from where released programs found it."""

from towline.fusion.errors import FusionError

__all__ = ["FusionError"]
