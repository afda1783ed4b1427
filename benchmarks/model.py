"""What the workers of the serving rows run. The model is the example's MiniLM."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import minilm

WIDTH = 384


def load(threads: int | None = None) -> None:
    import torch

    if threads:
        torch.set_num_threads(threads)
    minilm.load(minilm.download())


def embed(texts: list[str]) -> Any:
    import torch

    with torch.inference_mode():
        return minilm.model(texts).numpy()


def embed_one(text: str) -> Any:
    return embed([text])[0]


def embed_and_wait(seconds: float) -> int:
    embed(["A ferry left the harbour."] * 8)
    time.sleep(seconds)
    return os.getpid()


def tokens(count: int) -> Iterator[str]:
    for number in range(count):
        yield f"t{number}"


def fill(queue: Any, counts: Any) -> None:
    while count := counts.get():
        for token in tokens(count):
            queue.put(token)
        queue.put(None)


def clock(count: int, pause: float) -> Iterator[float]:
    for _ in range(count):
        time.sleep(pause)
        yield time.perf_counter()
