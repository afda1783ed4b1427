"""Updates: what a worker sends so that the application has a copy of each of its shards.

The worker keeps its values, so a task sees what earlier ones left, as on a thread. An update lists
all its shards, and gives for each either nothing new, what was added, or the whole value.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from towline.guards.context.back_channel import Sender
from towline.guards.registry import folding
from towline.guards.registry.shards import DROPPED, Shard, Shards

SAME, ADDED, WHOLE = range(3)
Update = list[tuple[int, int, Any]]  # (the shard's number, one of the above, the value)


def _references(shard: Shard) -> int:
    return sys.getrefcount(shard.value)


_ALONE = _references(Shard(None, [], 0))
_IMMUTABLE = frozenset({*folding.NUMBERS, str, bytes, type(None), object})


def send(shards: Shards, is_last: bool, post: Callable[[Update], object]) -> None:
    """In the worker: `post` what has changed. If that raises, a later update makes up for it."""
    with shards.locked(), ExitStack() as locks:
        every = shards.every_shard()
        for shard in every:
            locks.enter_context(shard.lock)
        in_use = [shard for shard in every if _watch_again(shard)]
        try:
            post([_entry(shard, is_last) for shard in every if shard.value is not DROPPED])
            for shard in every:
                # Values that tend to grow are sent in parts, for as long as only `add` is used.
                grows = shards.fold is folding.plus and type(shard.value) in (list, Counter)
                shard.is_changed, shard.added = False, type(shard.value)() if grows else None
        finally:
            for shard in in_use:
                shards.expose(shard)


def _watch_again(shard: Shard) -> bool:
    """Have the next change noticed. True if users' code can still make one unnoticed."""
    was_exposed, shard.is_exposed, shard.can_add = shard.is_exposed, False, False
    # Before the value is read: a reference that is dropped after this was in use until then.
    return was_exposed and type(shard.value) not in _IMMUTABLE and _references(shard) > _ALONE


def _entry(shard: Shard, is_last: bool) -> tuple[int, int, Any]:
    # The last update also catches changes made through a reference to a part of the value.
    if (shard.is_changed and shard.added is None) or (is_last and shard.was_exposed):
        return shard.number, WHOLE, folding.steady(shard.value)
    return (shard.number, ADDED, shard.added) if shard.is_changed else (shard.number, SAME, None)


def receive(shards: Shards, sender: Sender, source: str | None, update: Update) -> None:
    """In the application. `source` names the worker's `Shards`, or is `None` for one task's."""
    with shards.locked():
        before: dict[Any, Shard] = shards.workers.get(sender, {})
        after = {key: shard for key, shard in before.items() if not source or key[0] != source}
        for number, how, value in update:
            key = source, number if source else 0
            if how == WHOLE and (source or shards.keeps(value)):
                shard = shards.new_shard(sender.name, value)
                if after.setdefault(key, shard) is not shard:  # a worker's tasks add up
                    shards.absorb(after[key], shard)
            elif source and key in before:  # else an earlier update failed, which was logged
                after[key] = before[key]
                if how == ADDED:
                    shards.add(after[key], value)
        shards.workers[sender] = after
        shards.note_change()
