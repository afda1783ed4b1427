"""Starting a server, and a load generator that is light enough to share its cores."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
from rows import Bench
from trials import check

BODY = json.dumps(
    {"texts": [f"Ferry {n} left the harbour at dawn, and was late." for n in range(8)]}
)
EMBED = (
    "POST /embed HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    f"content-length: {len(BODY)}\r\n\r\n{BODY}"
).encode()
HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"
ANSWERS = {EMBED: b'{"vectors":[[', HEALTH: b'{"ok":true}'}

Ask = Callable[[bytes], Awaitable[int]]


class Server:
    def __init__(self, pid: int, port: int) -> None:
        self._process, self._port = psutil.Process(pid), port

    @classmethod
    async def start(cls, bench: Bench, script: Path, *args: str) -> "Server":
        log = Path(bench.stack.enter_context(tempfile.TemporaryDirectory()), "log")
        with log.open("w") as out:
            process = subprocess.Popen([sys.executable, script, *args], stdout=out, stderr=out)
        bench.stack.enter_context(process)
        bench.stack.callback(process.terminate)
        while not (found := re.search(r"running on http://127.0.0.1:(\d+)", log.read_text())):
            if process.poll() is not None:
                raise RuntimeError(f"the server did not start:\n{log.read_text()}")
            await asyncio.sleep(0.05)
        return cls(process.pid, int(found[1]))

    def megabytes(self) -> float:
        family = [self._process, *self._process.children(recursive=True)]
        return sum(process.memory_info().rss for process in family) / 1e6

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Ask]:
        """Yields a function that sends a request and returns the status: 200, or 503."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)

        async def ask(request: bytes) -> int:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            length = head.partition(b"content-length: ")[2].partition(b"\r")[0]
            body, status = await reader.readexactly(int(length)), int(head[9:12])
            if status != 503:
                check((status, body[: len(ANSWERS[request])]), (200, ANSWERS[request]))
            return status

        try:
            yield ask
        finally:
            writer.close()

    async def load(self, request: bytes, clients: int, seconds: float, rate: float = 0) -> float:
        """Seconds for each request served. With `rate`, that many a second are offered in all."""
        start, served, offered = time.perf_counter(), 0, 0

        async def client() -> None:
            nonlocal served, offered
            async with self.connect() as ask:
                while time.perf_counter() < start + seconds:
                    if rate:
                        if offered >= rate * seconds:
                            return
                        offered += 1
                        await asyncio.sleep(start + offered / rate - time.perf_counter())
                    status = await ask(request)
                    served += status == 200

        await asyncio.gather(*(client() for _ in range(clients)))
        if offered < 0.95 * rate * seconds:
            raise RuntimeError(f"only {offered} of {rate * seconds:.0f} requests could be offered")
        return (time.perf_counter() - start) / served
