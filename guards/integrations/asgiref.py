"""asgiref: a `Local`, in which Django keeps a request's language and time zone.

A `Local` keeps a dictionary in a context variable. Newer versions tag it with the thread that may
read it. A snapshot gets a tag that every thread matches, so it also serves where only its context
is run, as for a worker's log records. A thread-critical `Local` keeps its own tag.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context, ContextVar
from threading import get_ident
from typing import Any

from asgiref import local, sync

from towline.guards.context import carriers, libraries, references
from towline.guards.context.libraries import Export

_NAME = "asgiref.local"  # of every `Local`'s variable
_Tagged: Any = getattr(local, "_Storage", None)
_Critical: Any = getattr(local, "_ThreadCriticalStorage", None)

# For the `Local`s of other libraries: given its dotted name and its contents, what becomes of one.
Special = Callable[[str, ContextVar[Any], dict[str, Any]], Export | None]
special: dict[Special, None] = {}


class _AnyThread:
    def __eq__(self, other: object) -> bool:
        return True


_ANY_THREAD = _AnyThread()


def variable_of(owner: Any) -> ContextVar[Any]:
    variable: ContextVar[Any] = owner._storage._data
    return variable


# It leads to the caller's thread, which may be blocked on the task.
_EXECUTORS = variable_of(sync.AsyncToSync.executors)


def activate() -> None:
    carriers.add_rewriter(_share)
    libraries.add_exporter(_export)
    libraries.comparable[_NAME] = _django_setting
    libraries.import_first[__name__] = local.__name__
    libraries.reducers[type(local.Local())] = _reduce
    libraries.reducers[type(local.Local(thread_critical=True))] = _reduce
    for owner in sync.SyncToAsync, sync.AsyncToSync:
        for var in vars(owner).values():
            if isinstance(var, ContextVar):
                libraries.leave_behind(
                    var, f"asgiref.{var.name}", "it names a thread of this process"
                )


def _stored(contents: dict[str, Any]) -> object:
    return _Tagged(_ANY_THREAD, contents) if _Tagged else contents


def _share(context: Context) -> None:
    if vars(sync.SyncToAsync.threadlocal):
        # This is the thread that `sync_to_async` would use, and it may block on the task.
        context.run(sync.SyncToAsync.thread_sensitive_context.set, sync.ThreadSensitiveContext())
    for var, value in [*context.items()]:
        if var is _EXECUTORS:
            context.run(var.set, _stored({}))
        elif type(value) is _Tagged:
            if type(value.thread_id) is int and value.thread_id == get_ident():
                context.run(var.set, _Tagged(_ANY_THREAD, value.data))
        elif type(value) is dict and var.name == _NAME:  # before 3.9, it is changed in place
            context.run(var.set, value.copy())


def _export(var: ContextVar[Any], context: Context) -> Export | None:
    if var.name != _NAME:
        return None
    value = context[var]
    contents = getattr(value, "data", value)
    name = f"the asgiref Local with {', '.join(map(repr, contents))}"
    if not contents:
        return Export("")
    of_thread = Export(name, stays="it belongs to one thread", reaches_threads=False)
    if type(value) is _Critical or getattr(value, "thread_id", _ANY_THREAD) is not _ANY_THREAD:
        return of_thread
    module, path = references.locate(var) or ("__main__", ())
    if not (path or _Critical) and _is_critical(var):
        return of_thread
    if path:
        name = ".".join([module, *map(str, path[:-2])])
    for export in special:
        if found := export(name, var, contents):
            return found
    if path or references.has_token(var):
        return Export(name, [(module, set_contents, (var, contents))])
    return Export(name, stays="no module or class has it as an attribute", expected=False)


def _django_setting(var: ContextVar[Any], context: Context) -> object:
    """Such as the language. Other `Local`s are like any context variable."""
    export = _export(var, context)
    return export.setters or None if export and export.name.startswith("django.") else None


def _is_critical(var: ContextVar[Any]) -> bool:
    """For versions whose values do not say: such a variable is kept in a `threading.local`."""
    holders = [getattr(each, "cvar", None) for each in references.located()]
    return any(type(each).__name__ == "_CVar" and vars(each)["_data"] is var for each in holders)


def set_contents(var: ContextVar[Any], contents: dict[str, Any]) -> None:
    var.set(_stored(contents))


def _reduce(owner: Any) -> tuple[Any, ...]:
    """A `Local` holds a lock, so the receiver makes its own around the same variable."""
    if type(owner._storage).__module__ != local.__name__:
        return local.Local, (True,)
    return _around, (variable_of(owner),)


def _around(var: ContextVar[Any]) -> object:
    made: Any = local.Local()
    vars(made._storage)["_data"] = var
    return made
