"""Opening and draining a runtime with an ASGI server: by its lifespan, or at the first request."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import AsyncExitStack
from typing import Any

from towline import pools
from towline.executors.core import background
from towline.executors.core.waiting import Signal
from towline.guards.errors import TowlineError, describe, log
from towline.runtimes import Runtime, table_of

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]


class Lifespan:
    """Keeps an application's runtime. It drains only one that it opened itself."""

    def __init__(self, given: Runtime | None) -> None:
        self._given = given
        self.runtime = given
        self.ready = given is None  # whether requests may go ahead
        self._open_once = background.once(lambda: background.submit(self._open_for_good))
        self._failure: BaseException | None = None
        self._settled = Signal()

    async def run(self, app: App, scope: Scope, receive: Receive, send: Send) -> None:
        startup = await receive()
        async with AsyncExitStack() as stack:
            try:
                await self._open(stack)
            except Exception as error:
                text = f"towline's runtime cannot start: {describe(error)}"
                await send({"type": "lifespan.startup.failed", "message": text})
                raise
            await _run_application(app, scope, startup, receive, send, stack.aclose)

    async def _open(self, stack: AsyncExitStack) -> None:
        if self._given is None:
            if not pools.open_tables:
                self.runtime = await stack.enter_async_context(Runtime())
                stack.callback(setattr, self, "runtime", None)
        elif table_of(self._given) not in pools.open_tables:
            await stack.enter_async_context(self._given)
        self.ready = True

    async def open_late(self) -> None:
        """With no lifespan, the runtime stays open until the interpreter exits."""
        self._open_once()  # in the background, where no request's cancellation can stop it
        await self._settled.until(lambda: self.ready or self._failure is not None)
        if self._failure is not None:
            text = f"towline's runtime cannot start: {describe(self._failure)}"
            raise TowlineError(text) from self._failure

    def _open_for_good(self) -> None:
        assert self._given is not None
        try:
            if table_of(self._given) not in pools.open_tables:
                self._given.__enter__()
            self.ready = True
        except BaseException as error:
            self._failure = error
        self._settled.notify()


async def _run_application(
    app: App,
    scope: Scope,
    startup: Message,
    receive: Receive,
    send: Send,
    drain: Callable[[], Awaitable[None]],
) -> None:
    """Run the application's own lifespan, and say for it whatever it leaves unsaid."""
    heard: list[str] = []
    said: list[str] = []

    async def app_receive() -> Message:
        message = await receive() if heard else startup
        heard.append(message["type"])
        return message

    async def app_send(message: Message) -> None:
        if not message["type"].startswith("lifespan."):
            raise RuntimeError(f"{message['type']!r} is not a message of the lifespan")
        said.append(message["type"])
        if message["type"] != "lifespan.startup.complete":
            await drain()  # first, since the server may exit as soon as it hears
        await send(message)

    try:
        await app(scope, app_receive, app_send)
    except Exception:
        if said:
            raise
        # Raising is how an application declines the lifespan. Having read it, it may be a fault.
        report = log().warning if heard else log().debug
        report("the application has no lifespan of its own, or failed in it", exc_info=True)
    if not said:
        await app_send({"type": "lifespan.startup.complete"})
    if said == ["lifespan.startup.complete"]:
        if "lifespan.shutdown" not in heard:
            await receive()
        await app_send({"type": "lifespan.shutdown.complete"})
