"""Activating a library's integration once the application has imported that library.

`integrations/` fills the tables. `_lock` is held while an integration activates, so that no thread
takes a snapshot with half of its carriers. The lock of `carriers` is taken inside it. A child that
is forked in the middle activates the integration again, so that must be safe to repeat.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar
from typing import Any, NamedTuple

from towline.guards.context import carriers, compatibility
from towline.guards.context.carriers import Setter
from towline.guards.locks import new_lock


class Export(NamedTuple):
    """What an integration says of a library's context variable."""

    name: str  # for `explain` and for warnings
    setters: Sequence[Setter] = ()  # how another process gets it
    stays: str = ""  # why it does not
    expected: bool = True  # no warning is due if it stays
    reaches_threads: bool = True


class MemoryReducer:
    """Pickles those of one value's objects that may share memory, such as tensors."""

    def reduce(self, obj: Any) -> tuple[Any, ...] | None:
        """`None` means as usual."""
        raise NotImplementedError

    def must_repeat(self) -> bool:
        """After the first pass over the value: whether it has learnt something for a second."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise if the buffers that it has given can no longer be read."""


# For a variable that cannot be found by name or pickled as it is. For any other it gives `None`.
VariableExporter = Callable[[ContextVar[Any], Context], Export | None]

# By the library's module. Every launch looks at the first table, so integrations that matter only
# to other processes are in the second.
dormant: dict[str, Callable[[], None]] = {}
dormant_until_export: dict[str, Callable[[], None]] = {}
# A key of `dormant` that is always imported. A worker that launches nothing is spared its action.
AT_FIRST_LAUNCH = "builtins"
names: set[str] = set()  # of the built-in carriers and settings, active or not
with_settings: list[str] = []  # the modules whose activation adds settings of the whole process
# For a library's objects that are to be pickled as the receiver's own. `None` means as usual.
reducers: dict[type, Callable[[Any], tuple[Any, ...] | None]] = {}
# By the integrations whose functions those pickles name: the library, which must be imported first.
# Its import activates the integration, which would otherwise be only half loaded.
import_first: dict[str, str] = {}
memory_reducers: dict[type, type[MemoryReducer]] = {}
# For a variable whose value is mutable: given a value, a quick test of whether another is equal to
# it. The integration must give each task a copy, with `carriers.rewrite`.
equality_tests: dict[object, Callable[[Any], Callable[[Any], bool]]] = {}
# For a variable that changes results, or the name of several: its value in a form that can be
# compared, or `None` if it is as good as unset. Calls in a batch agree on these.
comparable: dict[object, Callable[[ContextVar[Any], Context], object]] = {}
_by_variable: dict[ContextVar[Any], Callable[[Context], Export]] = {}
_exporters: tuple[VariableExporter, ...] = ()
_lock = new_lock()


def is_imported(name: str) -> bool:
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    return module is not None and not getattr(spec, "_initializing", False)


def has_imported(table: dict[str, Callable[[], None]]) -> bool:
    """Whether a library in `table` may have been imported."""
    try:
        return not table.keys().isdisjoint(sys.modules.keys())
    except RuntimeError:  # without a GIL, another thread has just changed the table
        return True


def wake(
    just_imported: str = "", table: dict[str, Callable[[], None]] = dormant, launching: bool = False
) -> None:
    """Activate the integrations of the libraries that have been imported since the last call."""
    # Until none is due, since the entry points are added by an activation.
    while due := [
        name
        for name in table.copy()
        if name == just_imported or (name in sys.modules and is_imported(name))
        if launching or name != AT_FIRST_LAUNCH
    ]:
        _activate(due[0], table)


def wake_only(module: str) -> None:
    """For an import hook. Another library's check might import what is half loaded just now."""
    for table in dormant, dormant_until_export:
        _activate(module, table)


def _activate(module: str, table: dict[str, Callable[[], None]]) -> None:
    with _lock:
        if activate := table.get(module):
            activate()
            table.pop(module, None)
    compatibility.report()


def wake_for_export() -> None:
    if has_imported(dormant_until_export):
        wake(table=dormant_until_export)


def find_after(library: str, integration: str, name: str) -> object:
    importlib.import_module(library)
    return getattr(importlib.import_module(integration), name)


def variable_set_by(action: Callable[[], object]) -> ContextVar[Any]:
    """The context variable in which a library keeps a setting, found with no private name."""
    context = Context()
    context.run(action)
    if len(context) != 1:
        raise LookupError(f"its setting is in {len(context)} context variables, not in one")
    return next(iter(context))


def export_with(var: ContextVar[Any], export: Callable[[Context], Export]) -> None:
    """`export` says what becomes of `var`, in a context that has it."""
    _by_variable[var] = export


def export_as_is(var: ContextVar[Any], name: str, module: str) -> None:
    """Send the value of `var` under this name, to be set once the worker has imported `module`."""
    export_with(var, lambda context: Export(name, [(module, set_variable, (var, context[var]))]))


set_variable: Callable[[ContextVar[Any], Any], object] = ContextVar.set
# Those that only set one variable to their last argument, so that a second call undoes the first.
plain_setters: set[Callable[..., object]] = {set_variable}


def add_exporter(exporter: VariableExporter) -> None:
    """For variables that are made later, and are known only by their names or values."""
    global _exporters
    with _lock:
        _exporters = (*_exporters, exporter)


def leave_behind(var: ContextVar[Any], name: str, reason: str) -> None:
    """Keep a library's variable out of other processes, with no warning."""
    export_with(var, lambda _: Export(name, stays=reason))


def withhold(var: ContextVar[Any], name: str) -> None:
    """Keep a library's variable from every task, since it describes the caller's thread."""
    carriers.withhold(var)
    export = Export(name, stays="it describes the caller's thread", reaches_threads=False)
    export_with(var, lambda _: export)


def setting_in(var: ContextVar[Any], context: Context) -> object:
    """See `comparable`."""
    read = comparable.get(var) or comparable.get(var.name)
    return read(var, context) if read else None


def export_of(var: ContextVar[Any], context: Context) -> Export | None:
    """What becomes of `var`, if an integration knows."""
    if export := _by_variable.get(var):
        return export(context)
    for exporter in _exporters:
        if (found := exporter(var, context)) is not None:
            return found
    return None
