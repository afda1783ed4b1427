"""An application's own asgiref `Local`s."""

import contextlib

from asgiref.local import Local

request = Local()
connection = Local(thread_critical=True)


@contextlib.contextmanager
def holding(local):
    local.user = "ann"
    try:
        yield
    finally:
        del local.user
