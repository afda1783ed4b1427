"""`TowlineMiddleware`: a runtime inside an ASGI application."""

from __future__ import annotations

import os
import random
import re
from contextvars import Token
from typing import Any

from towline import runtimes
from towline.asgi.lifespan import App, Host, Receive, Scope, Send
from towline.asgi.request import Exchange
from towline.executors.core.options import check_callable
from towline.executors.loops import running
from towline.guards.tasklocal import debug
from towline.guards.tasklocal.holds import isolated
from towline.guards.tasklocal.variables import debug_info
from towline.runtimes import Runtime

# An id goes into log lines as it is, so it gets no spaces, quotes or control characters.
_is_plain = re.compile(rb"[\w.:@=+/-]{1,128}").fullmatch
_dice = random.Random()  # our own, so that ids do not disturb a seeded program
os.register_at_fork(after_in_child=_dice.seed)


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
        home, runtime, exchange = running.current(), self._host.runtime, None
        if scope["type"] == "http":
            exchange = Exchange(scope, receive, send, home)
            send = exchange.send
            if self._cancels:
                receive = exchange.receive
        # The variables are set by hand, since guards would double the cost of an empty request.
        info = _describe(scope)
        tokens: list[Token[Any]] = [
            debug_info.set(info),
            running.patron.set(exchange if self._cancels else None),
        ]
        if runtime:  # a server's requests do not inherit the lifespan's context, which names it
            tokens.append(runtimes._enclosing.set((runtime,)))
        try:
            await isolated(self.app(scope, receive, send), home)
        except Exception as error:
            if not (exchange and await exchange.settle(error)):
                debug.add_note(error, dict(info))
                raise
        finally:
            if exchange:
                exchange.close()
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
