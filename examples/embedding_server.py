"""A sentence-embedding server: FastAPI on uvicorn and uvloop, with the model in worker processes.

curl localhost:8000/embed -H 'content-type: application/json' -d '{"texts": ["Hello"]}'
"""

import argparse
import logging
from typing import Annotated

import minilm
import prometheus_client
import uvicorn
from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

import towline
from towline.asgi import TowlineMiddleware
from towline.metrics import PrometheusCollector

# If its worker dies, a request runs again on another.
launch = towline.launch.options(on="model", retries=1)


class Batch(BaseModel):
    texts: Annotated[
        list[Annotated[str, Field(max_length=10_000)]], Field(min_length=1, max_length=64)
    ]


def make_app(runtime: towline.Runtime) -> FastAPI:
    app = FastAPI()
    app.add_middleware(TowlineMiddleware, runtime=runtime)
    registry = prometheus_client.CollectorRegistry()
    registry.register(PrometheusCollector(runtime))

    @app.post("/embed")
    async def embed(batch: Batch) -> Response:
        with towline.inference_mode():
            vectors = await launch(minilm.embed, batch.texts)
        return JSONResponse({"vectors": vectors})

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


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve sentence embeddings on the loopback.")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port")
    parser.add_argument("--workers", type=int, help="default: one for each core")
    parser.add_argument("--max-queued", type=int, default=32, help="past it, requests get a 503")
    args = parser.parse_args()

    folder = minilm.download()
    log_with_request_ids()
    pool = towline.ProcessPool(
        args.workers,
        max_queued=args.max_queued,
        initializer=minilm.load,
        initargs=(folder,),
        kill_after=10,  # a new worker takes seconds to load, so let a cancelled one finish a layer
    )
    app = make_app(towline.Runtime({"model": pool}))
    uvicorn.run(
        app, host="127.0.0.1", port=args.port, loop="uvloop", log_config=None, access_log=False
    )


if __name__ == "__main__":
    main()
