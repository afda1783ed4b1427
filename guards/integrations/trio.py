"""trio: it has no state to carry, but guards must be able to follow its tasks."""

import sys

from towline.guards.context.compatibility import require


def activate() -> None:
    trio = sys.modules["trio"]
    require(trio, "lowlevel.current_task", "lowlevel.add_instrument", "abc.Instrument")
