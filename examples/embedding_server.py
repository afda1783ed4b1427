"""A model server: FastAPI on uvicorn, with two models in forked worker processes.

curl localhost:8000/embed -H 'content-type: application/json' -d '{"texts": ["Hello"]}'
curl -N localhost:8000/generate -H 'content-type: application/json' -d '{"prompt": "Once"}'
"""

import argparse
import asyncio
import json
import logging
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated

import gpt2
import minilm
import prometheus_client
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from pydantic_core import to_json

import towline
from towline.asgi import TowlineMiddleware
from towline.metrics import PrometheusCollector

# If its worker dies, a request runs again on another.
embed_together = towline.batched(minilm.embed_each, on="model", retries=1)

Text = Annotated[str, Field(max_length=10_000)]
Seconds = Annotated[float, Field(gt=0, le=3600)]


class Batch(BaseModel):
    texts: Annotated[list[Text], Field(min_length=1, max_length=64)]
    timeout: Seconds | None = None


class Prompt(BaseModel):
    prompt: Annotated[Text, Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1, le=gpt2.MOST_TOKENS)] = 40
    timeout: Seconds | None = None


async def open_stream(asked: Prompt) -> AsyncIterator[AsyncIterator[str]]:
    """A dependency, so that a full pool gives a 503, and the response's end closes the stream."""
    on_model = towline.launch.options(on="model", retries=1, timeout=asked.timeout)
    async with on_model.iter(gpt2.generate, asked.prompt, asked.max_tokens) as tokens:
        yield tokens


async def as_events(tokens: AsyncIterator[str]) -> AsyncIterator[str]:
    """The text is sent as JSON, since a line break in it would end an event."""
    try:
        async for token in tokens:
            yield f"data: {json.dumps(token)}\n\n"
    except (TimeoutError, towline.TowlineError) as error:
        yield f"event: error\ndata: {json.dumps(type(error).__name__)}\n\n"
    else:
        yield "event: done\ndata: null\n\n"


def make_app(
    runtime: towline.Runtime, make_pool: Callable[[], towline.ProcessPool] | None = None
) -> FastAPI:
    app = FastAPI()
    app.add_middleware(TowlineMiddleware, runtime=runtime)
    registry = prometheus_client.CollectorRegistry()
    registry.register(PrometheusCollector(runtime))

    @app.post("/embed")
    async def embed(batch: Batch) -> Response:
        try:
            async with asyncio.timeout(batch.timeout):
                with towline.inference_mode():
                    embedded = await embed_together(batch.texts)
        except TimeoutError:
            raise HTTPException(504) from None
        # A batch's answers are all written at once, and `json` would hold the loop up for them.
        return Response(to_json({"vectors": embedded.logged()}), media_type="application/json")

    @app.post("/generate")
    async def generate(tokens: Annotated[AsyncIterator[str], Depends(open_stream)]) -> Response:
        return StreamingResponse(as_events(tokens), media_type="text/event-stream")

    if make_pool:

        @app.post("/reload")
        async def reload() -> dict[str, bool]:
            await runtime.replace("model", make_pool())
            return {"ok": True}

    @app.get("/dump")
    def dump() -> Response:
        return Response(runtime.dump(), media_type="text/plain")

    @app.get("/health")
    async def health() -> dict[str, bool]:
        return {"ok": True}

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


def log_with_request_ids() -> None:
    """Workers' log records are handled here under their task's context, so one filter is enough."""

    def add_request_id(record: logging.LogRecord) -> bool:
        record.request = towline.debug_info().get("request", "-")
        return True

    handler = logging.StreamHandler()
    handler.addFilter(add_request_id)
    layout = "%(asctime)s %(levelname)s [%(request)s] %(name)s: %(message)s"
    logging.basicConfig(level=logging.INFO, format=layout, handlers=[handler])


def load(embedder: str, writer: str) -> None:
    minilm.load(embedder)
    gpt2.load(writer)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Serve embeddings and generated text on the loopback."
    )
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port")
    parser.add_argument("--workers", type=int, help="default: one for each core")
    parser.add_argument("--max-queued", type=int, default=32, help="past it, requests get a 503")
    args = parser.parse_args()

    preload = partial(load, minilm.download(), minilm.download(gpt2.NAME))
    log_with_request_ids()
    make_pool = partial(
        towline.ProcessPool, args.workers, max_queued=args.max_queued, preload=preload
    )
    app = make_app(towline.Runtime({"model": make_pool()}), make_pool)
    uvicorn.run(
        app, host="127.0.0.1", port=args.port, loop="uvloop", log_config=None, access_log=False
    )


if __name__ == "__main__":
    main()
