"""Before `unbatch`: running a generator function to its end on the worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from towline.executors.core.current import checkpoint


class Listing:
    def __init__(self, func: Callable[[Any], Any]) -> None:
        self.func = func

    def __call__(self, item: Any) -> Any:
        made = self.func(item)
        if hasattr(made, "__aiter__"):
            return _listed(made)
        found = []
        for each in made:
            found.append(each)
            checkpoint()
        return found


async def _listed(made: Any) -> list[Any]:
    return [each async for each in made]
