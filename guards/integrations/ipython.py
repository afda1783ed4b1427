"""IPython: `%autoreload` may patch a module's functions, with no import for `reloads` to see."""

import functools
import sys
from types import ModuleType

from towline.guards.settings.reloads import reloads


def activate_module(name: str) -> None:
    reloader = sys.modules[name].DeduperReloader
    patch = reloader.maybe_reload_module

    @functools.wraps(patch)
    def noting(self: object, module: ModuleType) -> object:
        if was_patched := patch(self, module):
            reloads.note(module.__name__)
        return was_patched

    reloader.maybe_reload_module = noting
