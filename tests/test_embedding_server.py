"""The example server with its real models, over HTTP, from start to SIGTERM."""

import contextlib
import http.client
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support.leftovers import is_gone
from support.sync import until

EXAMPLE = Path(__file__).parent.parent / "examples" / "embedding_server.py"
NEEDS = ["fastapi", "uvicorn", "torch", "transformers", "huggingface_hub"]
LONG = ["many words " * 200] * 8
PROMPT = "The ferry left the harbour"
pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, NEEDS)), reason="needs requirements/serve.txt"
)


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        deadline = time.monotonic() + 200  # the first run downloads the models
        while not (found := re.search(r"running on http://127.0.0.1:(\d+)", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        self.port = int(found[1])

    def ask(self, path, body=None, request="-"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = {"content-type": "application/json", "x-request-id": request}
        body = {"texts": body} if isinstance(body, list) else body
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, data, headers)
        return connection

    def generate(self, **options):
        """The events as they come. Closing this hangs up."""
        with contextlib.closing(self.ask("/generate", {"prompt": PROMPT, **options})) as connection:
            response, kind = connection.getresponse(), "token"
            assert response.headers["content-type"].startswith("text/event-stream")
            with response:
                for line in response:
                    field, _, value = line.decode().rstrip("\n").partition(": ")
                    if field == "event":
                        kind = value
                    elif field == "data":
                        yield kind, json.loads(value)

    def answer(self, connection):
        response = connection.getresponse()
        body = response.read().decode()
        connection.close()
        return response.status, response.headers, body

    def embed(self, texts, request="-"):
        status, _, body = self.answer(self.ask("/embed", texts, request))
        assert status == 200, body
        return json.loads(body)["vectors"]

    def metric(self, name):
        body = self.answer(self.ask("/metrics"))[2]
        return float(re.search(rf"^towline_{name}.*\}} (\S+)$", body, re.MULTILINE)[1])

    def ended(self, outcome):
        return self.metric(f'tasks_total{{outcome="{outcome}"')

    def workers(self):
        templates = psutil.Process(self.process.pid).children()
        return [w for each in templates for w in each.children() if not is_gone(w.pid)]

    def unfinished(self):
        return self.metric("queued") + self.metric("running")


@pytest.fixture
def server(tmp_path):
    log = tmp_path / "server.log"
    command = [sys.executable, EXAMPLE, "--port=0", "--workers=1", "--max-queued=3"]
    with log.open("w") as out:
        process = subprocess.Popen(command, stdout=out, stderr=out, start_new_session=True)
    try:
        yield Server(process, log)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text()[-3000:])


@pytest.mark.timeout(240)
def test_every_accepted_request_is_answered(server):
    # The numbers are those of the transformers library's BertModel for the same sentence.
    cat, _ = server.embed(["A cat sat on the mat.", LONG[0]], "first")
    assert cat[:4] == pytest.approx([0.120813, -0.023536, -0.036690, 0.056463], abs=1e-4)

    # Load.
    with ThreadPoolExecutor(4) as clients:
        answers = list(clients.map(server.embed, [["A cat sat on the mat."]] * 40))
    assert all(vector == pytest.approx(cat, abs=1e-4) for (vector,) in answers)
    assert server.metric("run_seconds_count") == server.ended("done") == 41

    # Overload, held steady by stopping the worker.
    (worker,) = server.workers()
    worker.suspend()
    accepted = [server.ask("/embed", ["waiting"]) for _ in range(4)]
    until(lambda: server.metric("queued") + server.metric("running") == 4)
    status, headers, _ = server.answer(server.ask("/embed", ["too many"]))
    assert (status, headers["retry-after"]) == (503, "1")
    assert server.answer(server.ask("/health"))[0] == 200
    worker.resume()
    assert [server.answer(each)[0] for each in accepted] == [200] * 4

    # A client that hangs up.
    leaving = server.ask("/embed", LONG * 4)
    until(lambda: server.metric("running"))
    leaving.close()
    until(lambda: server.ended("cancelled") == 1)

    # A worker that is killed at work.
    accepted = [server.ask("/embed", LONG) for _ in range(3)]
    until(lambda: server.metric("queued") == 2)
    server.workers()[0].kill()
    assert [server.answer(each)[0] for each in accepted] == [200] * 3

    # SIGTERM, with requests under way.
    (worker,) = server.workers()
    worker.suspend()
    accepted = [server.ask("/embed", ["last"], "last") for _ in range(3)]
    until(lambda: server.metric("queued") + server.metric("running") == 3)
    server.process.terminate()
    until(lambda: "Shutting down" in server.log.read_text())
    worker.resume()
    assert [server.answer(each)[0] for each in accepted] == [200] * 3
    assert server.process.wait(30) in (0, -signal.SIGTERM)  # uvicorn raises the signal again
    assert not worker.is_running()

    log = server.log.read_text()
    assert "shutdown complete" in log and "Traceback" not in log
    assert re.search(r"\[first\] minilm: worker \d+ embedded 2 texts, inference mode True", log)
    assert log.count(f"[last] minilm: worker {worker.pid} ") == 3


@pytest.mark.timeout(400)
def test_streams_batches_timeouts_kills_and_a_replacement_lose_no_request(server):
    (cat,) = server.embed(["A cat sat on the mat."])
    text = list(server.generate(max_tokens=8))
    assert text[-1] == ("done", None)
    assert (
        "".join(token for _, token in text[:-1]) == " in the middle of the night, and"
    )  # as its pipeline gives

    # Load.
    with ThreadPoolExecutor(4) as clients:
        streams = clients.map(lambda _: list(server.generate(max_tokens=8)), range(2))
        answers = list(clients.map(server.embed, [["A cat sat on the mat."]] * 40))
    assert list(streams) == [text] * 2
    assert all(vector == pytest.approx(cat, abs=1e-4) for (vector,) in answers)
    until(lambda: server.metric("run_seconds_count") == server.ended("done") == 44)

    # Overload, held steady by stopping the worker. The requests that wait share a batch.
    (worker,) = server.workers()
    worker.suspend()
    accepted = [server.ask("/embed", ["waiting"])]
    until(server.unfinished)
    accepted += [server.ask("/embed", ["waiting"] * 3) for _ in range(3)]
    until(lambda: server.unfinished() == 4)
    for path, body in ("/embed", ["too many"]), ("/generate", {"prompt": PROMPT}):
        status, headers, _ = server.answer(server.ask(path, body))
        assert (status, headers["retry-after"]) == (503, "1")
    assert server.answer(server.ask("/health"))[0] == 200
    assert "'embed_each' is queued" in server.answer(server.ask("/dump"))[2]
    worker.resume()
    assert [server.answer(each)[0] for each in accepted] == [200] * 4
    assert "ran 3 requests together" in server.log.read_text()

    # Clients that hang up in mid-stream cost no worker.
    for count in 1, 2:
        with contextlib.closing(server.generate(max_tokens=500)) as events:
            assert next(events) == text[0]
        until(lambda count=count: server.ended("cancelled") == count)
    assert server.workers() == [worker]

    # Timeouts, and a client that hangs up while it waits. The others are answered.
    worker.suspend()
    accepted = [server.ask("/embed", ["patient"])]
    until(server.unfinished)
    assert server.answer(server.ask("/embed", {"texts": ["hasty"], "timeout": 0.05}))[0] == 504
    assert list(server.generate(timeout=0.05)) == [("error", "TimeoutError")]
    until(lambda: server.unfinished() == 1)
    leaving = server.ask("/embed", LONG)
    accepted.append(server.ask("/embed", ["patient"]))
    until(lambda: server.unfinished() == 3)
    leaving.close()
    until(lambda: server.unfinished() == 2)
    worker.resume()
    assert [server.answer(each)[0] for each in accepted] == [200] * 2

    # A worker that is killed: a stream ends with an error, and the other requests run again.
    events = server.generate(max_tokens=500)
    assert next(events) == text[0]
    accepted = [server.ask("/embed", LONG) for _ in range(3)]
    until(lambda: server.metric("queued") == 3)
    worker.kill()
    assert list(events)[-1] == ("error", "WorkerCrashed")
    until(lambda: server.metric("running") or not server.unfinished())
    until(server.workers)[0].kill()
    assert [server.answer(each)[0] for each in accepted] == [200] * 3

    # A replacement of the pool, under load.
    server.embed(["before"])
    (worker,), done = server.workers(), server.ended("done")
    with ThreadPoolExecutor(1) as admin:
        reloaded, served = admin.submit(lambda: server.answer(server.ask("/reload", {}))), 0
        while not reloaded.done():
            assert server.embed(["A cat sat on the mat."]) == [pytest.approx(cat, abs=1e-4)]
            assert list(server.generate(max_tokens=8)) == text
            served += 2
    assert reloaded.result()[0] == 200 and is_gone(worker.pid)
    until(lambda: server.ended("done") == done + served)

    assert "Traceback" not in server.log.read_text()
