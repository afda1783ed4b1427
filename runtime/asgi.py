"""`TowlineMiddleware`: a runtime inside an ASGI application."""

from __future__ import annotations

import os
import re

from towline import service
from towline.exchange import Exchange
from towline.executors.homes import patron
from towline.executors.options import check_callable
from towline.guards.scopes import DebugInfoGuard, isolate
from towline.guards.state import set_var
from towline.guards.stepping import stepped
from towline.lifespan import App, Host, Receive, Scope, Send
from towline.service import Runtime

__all__ = ["TowlineMiddleware"]

# An id goes into log lines as it is, so it gets no spaces, quotes or control characters.
_is_plain = re.compile(rb"[\w.:@=+/-]{1,128}").fullmatch


class TowlineMiddleware:
    """Starts and drains `runtime` with the server, and gives each request a state of its own.

    If a client leaves, the tasks that its request awaits are cancelled. `Overloaded` becomes a 503.
    """

    def __init__(
        self, app: App, runtime: Runtime | None = None, cancel_on_disconnect: bool = True
    ) -> None:
        check_callable(app, "app")
        if not isinstance(runtime, Runtime | None):
            raise TypeError(f"runtime must be a towline.Runtime or None, not {runtime!r}")
        self.app = app
        self._host = Host(runtime)
        self._cancels = cancel_on_disconnect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._host.lifespan(self.app, scope, receive, send)
        if not self._host.ready:
            await self._host.open_late()
        await stepped(self._serve(scope, receive, send))

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        runtime = self._host.runtime
        exchange = Exchange(scope, receive, send) if scope["type"] == "http" else None
        # A server's requests do not inherit the lifespan's context, which names the runtime.
        leave = set_var(service._enclosing, (runtime,)) if runtime else None
        forget = set_var(patron, exchange if self._cancels else None)
        if exchange:
            receive, send = exchange.receive if self._cancels else receive, exchange.send
        info = DebugInfoGuard(
            request=_request_id(scope), method=scope.get("method", "GET"), path=scope.get("path")
        )
        try:
            with isolate(), info:
                await self.app(scope, receive, send)
        except Exception as error:
            if not (exchange and await exchange.settle(error)):
                raise
        finally:
            if exchange:
                exchange.close()
            forget()
            if leave:
                leave()


def _request_id(scope: Scope) -> str:
    for name, value in scope.get("headers", ()):
        if name == b"x-request-id" and _is_plain(value):
            return str(value, "ascii")
    return os.urandom(8).hex()
