"""Sending a worker's values home, into slots that mirror the worker's own.

The worker keeps its values, so a task sees what earlier ones left, as on a thread. Each statement
lists all its slots, and gives for each either nothing new, what was added, or the whole value.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

from towline.guards.context import back_channel
from towline.guards.registry import folding
from towline.guards.registry.shards import GONE, Ledger, Slot

SAME, ADDED, WHOLE = range(3)
Statement = list[tuple[int, int, Any]]  # (the slot's number, one of the above, the value)


def _references(slot: Slot) -> int:
    return sys.getrefcount(slot.value)


_ALONE = _references(Slot(None, [], 0))


def remit(ledger: Ledger, retiring: bool, post: Callable[[Statement], object]) -> None:
    """In the worker: `post` what has changed. If that raises, a later statement makes up for it."""
    with ledger.held(), ExitStack() as locks:
        slots = ledger.slots()
        for slot in slots:
            locks.enter_context(slot.lock)
        held = [slot for slot in slots if _rearm(slot)]
        try:
            statement = [_line(s, retiring) for s in slots if s.value is not GONE]
            post(statement)
            for slot in slots:
                # Values that tend to grow are sent in parts, for as long as only `add` is used.
                grows = ledger.fold is folding.plus and type(slot.value) in (list, Counter)
                slot.news, slot.added = False, type(slot.value)() if grows else None
        finally:
            for slot in held:
                ledger.expose(slot)


def _rearm(slot: Slot) -> bool:
    """Have the next change noticed. True if users' code can still make one unnoticed."""
    exposed, slot.exposed, slot.quick = slot.exposed, False, False
    # Before the value is read: a reference that is dropped after this was in use until then.
    return exposed and type(slot.value) not in _FROZEN and _references(slot) > _ALONE


_FROZEN = frozenset({*folding.NUMBERS, str, bytes, type(None), object})


def _line(slot: Slot, retiring: bool) -> tuple[int, int, Any]:
    # At the end, a last look for changes made through a reference to a part of the value.
    if (slot.news and slot.added is None) or (retiring and slot.lent):
        return slot.number, WHOLE, folding.steady(slot.value)
    return (slot.number, ADDED, slot.added) if slot.news else (slot.number, SAME, None)


def receive(
    ledger: Ledger, sender: back_channel.Sender, source: Hashable, statement: Statement
) -> None:
    """In the parent. `source` tells apart two of a worker's registries that have the same home."""
    with ledger.held():
        before = ledger.workers.get(sender, {})
        after = {key: slot for key, slot in before.items() if key[0] != source}
        for number, how, value in statement:
            slot = before.get((source, number))
            if how == WHOLE:
                slot = ledger.new_slot(sender.name, value)
            elif slot is None:  # an earlier statement could not be unpickled, which was logged
                continue
            elif how == ADDED:
                ledger.add(slot, value)
            after[source, number] = slot
        ledger.workers[sender] = after
        ledger.touch()


def credit(ledger: Ledger, sender: back_channel.Sender, values: list[Any]) -> None:
    """In the parent: what one task has accumulated on a shared worker."""
    with ledger.held():
        slots = ledger.workers.setdefault(sender, {})
        for value in filter(ledger.keeps, values):
            new = ledger.new_slot(sender.name, value)
            if (slot := slots.setdefault((None, 0), new)) is not new:
                ledger._absorb(slot, new)


def close_account(ledger: Ledger, sender: back_channel.Sender) -> None:
    """In the parent: the worker has retired or died."""
    with ledger.held():
        for slot in ledger.workers.pop(sender, {}).values():
            ledger.bequeath(slot)
