"""scikit-learn: its configuration is a thread-local."""

from __future__ import annotations

from sklearn import _config

from towline.guards.context import carriers
from towline.guards.settings.of_thread import ThreadSettings


def activate() -> None:
    own = _config._get_threadlocal_config
    carriers.activate(
        ThreadSettings(
            "sklearn.config",
            "sklearn",
            _config._global_config,
            read=lambda: [*own().values()],
            write=lambda table: own().update(table),
        )
    )
