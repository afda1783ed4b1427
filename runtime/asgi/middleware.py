"""`TowlineMiddleware`: a runtime inside an ASGI application."""

from __future__ import annotations

import os
import random
import re
from contextvars import Token
from typing import Any

from towline import pools
from towline.asgi.lifespan import App, Lifespan, Receive, Scope, Send
from towline.asgi.request import Request
from towline.executors.core.options import check_callable
from towline.executors.core.waiting import require_loop, wait_observer
from towline.guards.tasklocal import debug
from towline.guards.tasklocal.holds import isolated
from towline.guards.tasklocal.variables import debug_info
from towline.runtimes import Runtime, table_of

# An id goes into log lines as it is, so it gets no spaces, quotes or control characters.
_is_plain = re.compile(rb"[\w.:@=+/-]{1,128}").fullmatch
_dice = random.Random()  # our own, so that ids do not disturb a seeded program
os.register_at_fork(after_in_child=_dice.seed)


class TowlineMiddleware:
    """Starts and drains `runtime` with the server, and gives each request a state of its own.

    If a client leaves, the tasks that its request awaits are cancelled. `Overloaded` becomes a 503.

    Args:
        app: The ASGI application.
        runtime: By default the one that is open, or else a new one.
        cancel_on_disconnect: If false, a request's tasks run on after its client has left.

    Raises:
        TypeError: If `app` is not callable, or `runtime` is not a `Runtime`.

    Example:
        >>> from starlette.applications import Starlette
        >>> from towline.asgi import TowlineMiddleware
        >>> app = Starlette()
        >>> app.add_middleware(TowlineMiddleware, runtime=towline.Runtime())
    """

    def __init__(
        self, app: App, runtime: Runtime | None = None, cancel_on_disconnect: bool = True
    ) -> None:
        check_callable(app, "app")
        if not isinstance(runtime, Runtime | None):
            raise TypeError(f"runtime must be a towline.Runtime or None, not {runtime!r}")
        self.app = app
        self._lifespan = Lifespan(runtime)
        self._cancels = cancel_on_disconnect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan.run(self.app, scope, receive, send)
        if not self._lifespan.ready:
            await self._lifespan.open_late()
        loop, runtime, request = require_loop(), self._lifespan.runtime, None
        if scope["type"] == "http":
            request = Request(scope, receive, send, loop)
            send = request.send
            if self._cancels:
                receive = request.receive
        # The variables are set by hand, since guards would double the cost of an empty request.
        info = _describe(scope)
        tokens: list[Token[Any]] = [
            debug_info.set(info),
            wait_observer.set(request if self._cancels else None),
        ]
        if runtime:  # a server's requests do not inherit the lifespan's context, which names it
            tokens.append(pools.enclosing.set((table_of(runtime),)))
        try:
            await isolated(self.app(scope, receive, send))
        except Exception as error:
            if not (request and await request.settle(error)):
                debug.add_note(error, dict(info))
                raise
        finally:
            if request:
                request.close()
            try:
                for token in tokens:
                    token.var.reset(token)
            except ValueError:  # a dropped coroutine is being closed by some other task or thread
                pass


def _describe(scope: Scope) -> tuple[tuple[str, object], ...]:
    """A request's debug info. What an enclosing guard or middleware has said of it stands."""
    for name, value in scope.get("headers", ()):
        if name == b"x-request-id" and _is_plain(value):
            request = str(value, "ascii")
            break
    else:
        request = _dice.getrandbits(64).to_bytes(8).hex()
    info = ("request", request), ("method", scope.get("method", "GET")), ("path", scope.get("path"))
    outer = debug_info.get()
    return tuple(dict([*info, *outer]).items()) if outer else info
