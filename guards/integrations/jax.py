"""JAX: an option has a value for the whole process, which a `with` block overrides in a thread."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax._src import config

from towline.guards.context import carriers
from towline.guards.settings import of_process
from towline.guards.settings.of_thread import ThreadSettings

_UNSET = config.config_ext.unset
_DEVICE = "jax_default_device"
_ALSO_PUBLIC = "jax_enable_x64", "jax_disable_jit", "jax_check_tracer_leaks", "jax_transfer_guard"


def activate() -> None:
    # The other options that have a `with` block describe a trace, which stays on its thread.
    public = {*map(id, vars(jax).values())}
    states = {
        name: state
        for name, state in config.config_states.items()
        if id(state) in public or name.startswith(_ALSO_PUBLIC)
    }
    getters = [state.get_local for state in states.values()]
    carriers.activate(
        ThreadSettings(
            "jax.blocks",
            "jax",
            dict.fromkeys(states, _UNSET),
            read=lambda: [*map(operator.call, getters)],
            write=partial(_set_local, states),
            export=_exportable,
        )
    )
    holders = jax.config._value_holders.items()
    accessors = {name: (_getter(holder), partial(_update, name)) for name, holder in holders}
    of_process.activate(_Options("jax.config", "jax", accessors))


class _Options(of_process.Accessors):
    def table(self, raw: list[Any]) -> of_process.Table:
        return super().table([*map(_exportable, raw)])

    def variables(self, key: str) -> Sequence[str]:
        return (key.upper(),)


def _exportable(value: Any) -> Any:
    """A device cannot be pickled, so it goes as its platform and number."""
    return (value.platform, value.id) if isinstance(value, jax.Device) else value


def _restored(name: str, value: Any) -> Any:
    if name == _DEVICE and type(value) is tuple:
        return {device.id: device for device in jax.devices(value[0])}[value[1]]
    return value


def _set_local(states: dict[str, Any], table: dict[str, Any]) -> None:
    for name, value in table.items():
        state, value = states[name], _restored(name, value)
        if state.swap_local(value) is not value and state._update_thread_local_hook:
            state._update_thread_local_hook(None if value is _UNSET else value)


def _getter(holder: Any) -> Any:
    return getattr(holder, "get_global", None) or partial(getattr, holder, "value")


def _update(name: str, value: Any) -> None:
    jax.config.update(name, _restored(name, value))
