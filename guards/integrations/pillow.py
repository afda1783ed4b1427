"""Pillow: the module attributes that decide which files it opens."""

import sys

from towline.guards.settings import of_process

_ATTRIBUTES = {"PIL.Image": "MAX_IMAGE_PIXELS", "PIL.ImageFile": "LOAD_TRUNCATED_IMAGES"}


def activate_module(name: str) -> None:
    key = _ATTRIBUTES[name]
    accessors = {key: of_process.attribute(sys.modules[name], key)}
    of_process.activate(of_process.Accessors(f"{name}.{key}", name, accessors))
