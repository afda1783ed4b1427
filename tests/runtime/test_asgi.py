"""`TowlineMiddleware`, driven by a scripted server on every event loop."""

import asyncio
import contextlib
import math
import threading

import anyio
import pytest
from support import work
from support.sync import PATIENCE, async_until

import towline
from towline import Overloaded, Runtime, TaskCancelled, ThreadPool, launch
from towline.asgi import TowlineMiddleware
from towline.runtimes import table_of

START = {"type": "http.response.start", "status": 200, "headers": []}
END = {"type": "http.response.body", "body": b"ok"}
LEAVE = {"type": "http.disconnect"}


def part(body=b"", more=False):
    return {"type": "http.request", "body": body, "more_body": more}


class Peer:
    """The server's side of one connection."""

    def __init__(self, *messages, kind="http", headers=()):
        self.scope = {
            "type": kind,
            "method": "GET",
            "path": "/",
            "query_string": b"",
            "headers": list(headers),
        }
        self._in, self._out = anyio.create_memory_object_stream(math.inf)
        self.sent, self.reads, self.readers = [], 0, 0
        for message in messages:
            self.put(message)

    def put(self, message):
        self._in.send_nowait(message)

    async def receive(self):
        assert not self.readers
        self.readers += 1
        try:
            message = await self._out.receive()
        finally:
            self.readers -= 1
        self.reads += 1
        return message

    async def send(self, message):
        self.sent.append(message)

    async def visit(self, app, meanwhile=None):
        with anyio.fail_after(PATIENCE), self._in, self._out:
            if meanwhile is None:
                await app(self.scope, self.receive, self.send)
            else:
                async with anyio.create_task_group() as group:
                    group.start_soon(app, self.scope, self.receive, self.send)
                    await meanwhile()
        return self.sent


def fastapi_app(handler, outside, **options):
    app = pytest.importorskip("fastapi").FastAPI()
    app.get("/")(handler)
    if outside:
        return TowlineMiddleware(app, **options)
    app.add_middleware(TowlineMiddleware, **options)
    return app


def lifespan_peer():
    return Peer({"type": "lifespan.startup"}, kind="lifespan")


async def with_lifespan(scope, receive, send):
    for step in ("startup", "shutdown"):
        await receive()
        await launch.options(on="p")(int)
        await send({"type": f"lifespan.{step}.complete"})


async def declining(scope, receive, send):
    raise ValueError("only HTTP")


async def silent(scope, receive, send):
    pass


@pytest.mark.parametrize("inner", [with_lifespan, declining, silent])
def test_the_lifespan_starts_the_runtime_and_drains_it_before_it_answers(run, gate, inner):
    runtime, peer = Runtime({"p": ThreadPool(2)}), lifespan_peer()

    async def meanwhile():
        await async_until(lambda: peer.sent)
        task = launch.options(on="p")(gate.hold)
        peer.put({"type": "lifespan.shutdown"})
        await async_until(lambda: table_of(runtime).draining)
        assert len(peer.sent) == 1
        gate.open()
        await async_until(lambda: len(peer.sent) == 2)
        assert task.result(0) == "held"

    sent = run(lambda: peer.visit(TowlineMiddleware(inner, runtime), meanwhile))
    assert [m["type"] for m in sent] == ["lifespan.startup.complete", "lifespan.shutdown.complete"]


async def test_a_runtime_that_cannot_start_fails_the_startup():
    peer, pool = lifespan_peer(), ThreadPool(1, initializer=work.fail, initargs=(KeyError, "why"))
    with pytest.raises(towline.WorkerCrashed):
        await peer.visit(TowlineMiddleware(silent, Runtime({"p": pool})))
    assert peer.sent[0]["type"] == "lifespan.startup.failed" and "why" in peer.sent[0]["message"]


def test_with_no_lifespan_the_first_requests_open_the_runtime_and_exit_drains_it(script):
    done = script("""
        import asyncio, time, towline
        from towline.asgi import TowlineMiddleware

        async def inner(scope, receive, send):
            await towline.launch.options(on="p")(int)
            towline.launch.options(on="p")(lambda: (time.sleep(0.05), print("drained")))

        async def main():
            app = TowlineMiddleware(inner, towline.Runtime({"p": towline.ThreadPool(1)}))
            await asyncio.gather(*(app({"type": "http"}, None, None) for _ in range(2)))

        asyncio.run(main())
    """)
    assert (done.stdout, done.stderr) == ("drained\n" * 2, "")


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_overload_is_a_503_with_retry_after(run, pool_factory, gate, outside, grouped):
    go = launch.options(on=pool_factory("thread", 1, max_queued=0))
    go(gate.hold)

    async def handler():
        async with anyio.create_task_group() if grouped else contextlib.nullcontext():
            await go(int)

    start, body = run(lambda: Peer(part()).visit(fastapi_app(handler, outside)))
    assert start["status"] == 503 and (b"retry-after", b"1") in start["headers"]
    assert b"busy" in body["body"]


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("error", [TaskCancelled(), ExceptionGroup("", [Overloaded(), KeyError()])])
async def test_other_errors_stay_errors(outside, error):
    async def handler():
        raise error

    peer = Peer(part())
    with pytest.raises(type(error)):
        await peer.visit(fastapi_app(handler, outside))
    assert peer.sent[0]["status"] == 500


async def awaits(fn):
    await launch(fn, 0)


async def awaits_a_loop(fn):
    await towline.parallel_for(fn, [0])


async def awaits_a_stream(fn):
    async with towline.stream(fn, [0]) as results:
        await anext(results)


async def waits_on_a_thread(fn):
    await anyio.to_thread.run_sync(lambda: launch(fn, 0).result())


@pytest.mark.parametrize("wait", [awaits, awaits_a_loop, awaits_a_stream, waits_on_a_thread])
@pytest.mark.parametrize("outside", [False, True])
def test_a_client_that_leaves_cancels_what_its_request_waits_for(run, gate, wait, outside):
    peer = Peer(part())

    async def handler():
        await wait(lambda _: work.until_cancelled(gate))

    async def meanwhile():
        await gate.async_reached()
        peer.put(LEAVE)
        await gate.async_reached(2)

    sent = run(lambda: peer.visit(fastapi_app(handler, outside), meanwhile))
    assert gate.marks == ["started", "told"] and sent[0]["status"] == 499


async def ends_a_scope(fn):
    async with towline.scope():
        task = launch(fn, 0)
    task.result()


async def awaits_a_pipeline(fn):
    async with towline.stream(abs, [0]).map(fn) as results:
        await anext(results)


@pytest.mark.parametrize("wait", [ends_a_scope, awaits_a_pipeline])
def test_the_same_for_a_scopes_end_and_a_pipeline(run, gate, wait):
    test_a_client_that_leaves_cancels_what_its_request_waits_for(run, gate, wait, False)


@pytest.mark.parametrize("why", ["answered", "switched off", "someone else's"])
def test_a_disconnect_spares_other_work(run, gate, why):
    peer, results = Peer(part()), []

    async def main():
        shared = launch(gate.hold) if why == "someone else's" else None

        async def inner(scope, receive, send):
            async def read():
                while await receive() != LEAVE:
                    pass
                gate.open()

            if why == "answered":
                await send(START)
                await send(END)
            async with anyio.create_task_group() as group:
                group.start_soon(read)
                results.append(await (shared or launch(gate.hold)))

        peer.put(LEAVE)
        await peer.visit(TowlineMiddleware(inner, cancel_on_disconnect=why != "switched off"))

    run(main)
    assert results == ["held"]


def test_reading_ahead_is_bounded_and_keeps_the_body_whole_and_in_order(run, gate):
    parts = [part(bytes([i]) * 65536, i < 49) for i in range(50)]
    peer, got = Peer(*parts), []

    async def inner(scope, receive, send):
        await launch(gate.hold)
        assert peer.reads == 4
        got.extend([await receive() for _ in parts])

    async def meanwhile():
        await async_until(lambda: peer.reads >= 4)
        gate.open()

    run(lambda: peer.visit(TowlineMiddleware(inner), meanwhile))
    assert got == parts


def test_a_message_that_comes_while_the_listener_reads_reaches_the_application(run):
    peer, got = Peer(), []

    async def inner(scope, receive, send):
        await launch(towline.on_loop, async_until, lambda: peer.readers)
        peer.put(part(b"late"))
        got.append(await receive())

    run(lambda: peer.visit(TowlineMiddleware(inner)))
    assert got == [part(b"late")]


def test_a_websocket_gets_the_servers_own_functions_and_its_debug_info(run):
    peer = Peer(kind="websocket")

    async def inner(scope, receive, send):
        assert (receive, send) == (peer.receive, peer.send)
        await send(await launch(lambda: towline.debug_info()["path"]))

    assert run(lambda: peer.visit(TowlineMiddleware(inner))) == ["/"]


@pytest.mark.parametrize("given", [b"r-1", b"a\nb", b"a b", b"\xff", b"x" * 200, b"", b"a\n"])
async def test_only_a_plain_request_id_is_believed(given):
    async def inner(scope, receive, send):
        seen.append(await launch(lambda: towline.debug_info()["request"]))

    seen = []
    await Peer(headers=[(b"x-request-id", given)]).visit(TowlineMiddleware(inner))
    assert seen == ["r-1"] if given == b"r-1" else len(bytes.fromhex(seen[0])) == 8
    assert not towline.debug_info()


def test_each_request_keeps_its_own_thread_local_state(run):
    local, seen = threading.local(), {}
    towline.register_state("asgi", lambda: local.value, lambda v: setattr(local, "value", v))

    async def inner(scope, receive, send):
        local.value = name = towline.debug_info()["request"]
        seen[name] = None
        await async_until(lambda: len(seen) == 3)
        seen[name] = local.value

    async def main():
        async with anyio.create_task_group() as group:
            for name in (b"a", b"b", b"c"):
                group.start_soon(
                    Peer(headers=[(b"x-request-id", name)]).visit, TowlineMiddleware(inner)
                )

    try:
        run(main)
    finally:
        towline.guards.context.carriers.deactivate("asgi")
    assert seen == {"a": "a", "b": "b", "c": "c"} and local.value is None


@pytest.mark.parametrize("suspends", [False, True])
def test_a_requests_state_ends_with_it_however_it_ends(run, suspends):
    torch = pytest.importorskip("torch")

    async def inner(scope, receive, send):
        torch.set_grad_enabled(False)
        with towline.inference_mode():
            if suspends:
                await anyio.sleep(0)
                assert await launch(torch.is_inference_mode_enabled)
        assert not torch.is_grad_enabled()
        raise KeyError

    async def main():
        for _ in range(3):
            with pytest.raises(KeyError, match="path='/'"):
                await Peer().visit(TowlineMiddleware(inner))
            assert torch.is_grad_enabled()
            await anyio.sleep(0)
            assert torch.is_grad_enabled() and not towline.guards.tasklocal.variables.held.get()

    run(main)


async def test_streams_websockets_and_background_work_pass_through_a_real_server(gate):
    fastapi, uvicorn = pytest.importorskip("fastapi"), pytest.importorskip("uvicorn")
    connect = pytest.importorskip("websockets").connect
    app = fastapi.FastAPI()

    @app.get("/")
    async def streamed(background: fastapi.BackgroundTasks):
        async def parts():
            yield await launch(str, "first")
            yield await launch(gate.hold, "second")

        async def afterwards():
            await launch(gate.meet, 3, "background")
            gate.mark("finished")

        background.add_task(afterwards)
        return fastapi.responses.StreamingResponse(parts())

    @app.websocket("/")
    async def shout(socket: fastapi.WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(await launch(str.upper, text))

    server = uvicorn.Server(uvicorn.Config(TowlineMiddleware(app), port=0, log_config=None))
    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as group:
            group.start_soon(server.serve)
            await async_until(lambda: server.started)
            port = server.servers[0].sockets[0].getsockname()[1]
            async with connect(f"ws://127.0.0.1:{port}/", proxy=None) as socket:
                await socket.send("ahoy")
                assert await socket.recv() == "AHOY"
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n")
            await reader.readuntil(b"first")  # before the second part exists
            gate.open()
            await reader.readuntil(b"second\r\n0\r\n\r\n")
            await gate.async_reached(2)
            writer.close()
            await async_until(lambda: not server.server_state.connections)
            gate.mark("left")
            server.should_exit = True
    assert gate.marks == ["second", "background", "left", "finished"]
