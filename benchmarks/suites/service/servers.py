"""The servers that the example is compared with. Run as a script, with one's name."""

import asyncio
import sys
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Response
from pydantic_core import to_json

from towline.asgi import TowlineMiddleware


def on_to_thread() -> FastAPI:
    """The example's handlers and log lines, with the state set by hand."""
    sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))
    import embedding_server
    import minilm
    import torch

    minilm.load(minilm.download())
    embedding_server.log_with_request_ids()
    app = FastAPI()

    def work(texts: list[str]) -> list[list[float]]:
        with torch.inference_mode():
            return minilm.embed(texts)

    @app.post("/embed")
    async def embed(batch: embedding_server.Batch) -> Response:
        vectors = await asyncio.to_thread(work, batch.texts)
        return Response(to_json({"vectors": vectors}), media_type="application/json")

    return with_health(app)


def with_health(app: FastAPI) -> FastAPI:
    @app.get("/health")
    async def health() -> dict[str, bool]:
        return {"ok": True}

    return app


def empty(middleware: bool) -> FastAPI:
    app = with_health(FastAPI())
    if middleware:
        app.add_middleware(TowlineMiddleware)
    return app


if __name__ == "__main__":
    name = sys.argv[1]
    app = on_to_thread() if name == "to_thread" else empty(name == "middleware")
    uvicorn.run(app, host="127.0.0.1", port=0, loop="uvloop", access_log=False)
