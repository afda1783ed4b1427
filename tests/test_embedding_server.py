"""The example server with its real model, over HTTP, from start to SIGTERM."""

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
from support.sync import until

EXAMPLE = Path(__file__).parent.parent / "examples" / "embedding_server.py"
NEEDS = ["fastapi", "uvicorn", "torch", "tokenizers", "safetensors", "huggingface_hub"]
LONG = ["many words " * 200] * 8
pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, NEEDS)), reason="needs requirements/serve.txt"
)


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        deadline = time.monotonic() + 100  # the first run downloads the model
        while not (found := re.search(r"running on http://127.0.0.1:(\d+)", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        self.port = int(found[1])

    def ask(self, path, texts=None, request="-"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {"content-type": "application/json", "x-request-id": request}
        connection.request(
            "POST" if texts else "GET", path, texts and json.dumps({"texts": texts}), headers
        )
        return connection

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
        return psutil.Process(self.process.pid).children()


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
