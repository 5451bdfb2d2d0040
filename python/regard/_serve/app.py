"""The routes, and the server that runs them."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable
from typing import Any

import prometheus_client
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from regard import _core
from regard._serve import encoding, protocol
from regard._serve.errors import ApiError, api_error, json_response
from regard._serve.gate import Gate, Places, cleanup_of
from regard._serve.generating import generate
from regard._serve.metrics import Metrics
from regard._serve.served import Served


async def _answer_error(_request: Request, error: Exception) -> Response:
    return api_error(error).response(error.headers if isinstance(error, HTTPException) else None)


def _card(served: Served) -> dict[str, Any]:
    return {"id": served.name, "object": "model", "created": served.created, "owned_by": "regard"}


def make_app(models: dict[str, Served], metrics: Metrics, places: Places) -> FastAPI:
    app = FastAPI(
        title="Regard",
        version=_core.version,
        docs_url=None,  # Those pages would load scripts from elsewhere.
        redoc_url=None,
        responses={"4XX": {"description": "An `error`, with its message, type, param and code."}},
    )
    for kind in (ApiError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _answer_error)

    def find(name: str) -> Served:
        if name not in models:
            message = f"the model {name[:200]!r} is not served here, expected one of {list(models)}"
            raise ApiError(404, message, "model", "model_not_found")
        return models[name]

    async def respond(
        body: protocol.ChatRequest | protocol.CompletionRequest, prompts: int, request: Request
    ) -> Response:
        served, cleanup = find(body.model), cleanup_of(request.scope)
        count, most = body.n * prompts, min(protocol.MOST_CHOICES, places.most)
        if count > most:
            raise ApiError(400, f"{count} choices are asked for, expected at most {most}", "n")
        places.take(count - 1, cleanup)
        return await generate(served, body, cleanup)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: protocol.ChatRequest, request: Request) -> Response:
        return await respond(body, 1, request)

    @app.post("/v1/completions")
    async def completions(body: protocol.CompletionRequest, request: Request) -> Response:
        return await respond(body, len(protocol.listed(body.prompt)), request)

    @app.post("/v1/embeddings")
    async def embeddings(body: protocol.EmbeddingRequest) -> Response:
        return json_response(await encoding.embed(find(body.model), body))

    @app.post("/v1/rerank")
    async def rerank(body: protocol.RerankRequest) -> Response:
        return json_response(await encoding.rerank(find(body.model), body))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(_card, models.values()))})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response(_card(find(name)))

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def get_metrics() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


def run(
    models: dict[str, Served],
    metrics: Metrics,
    listener: socket.socket,
    key: str | None,
    most_requests: int,
    announce: Callable[[], None],
) -> None:
    """Until SIGTERM or Ctrl-C, and then until the requests that it has are answered."""
    places = Places(most_requests)
    gate = Gate(make_app(models, metrics, places), key, places, metrics.count_response)
    config = uvicorn.Config(gate, lifespan="off", ws="none", access_log=False, log_level="error")
    server = uvicorn.Server(config)
    # Otherwise uvicorn raises the signal again at its end, and the exit status is that of a kill.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)

    async def serve() -> None:
        with contextlib.ExitStack() as workers:
            for worker in filter(None, (served.worker for served in models.values())):
                worker.start(workers)
            listener.listen()
            announce()
            await server.serve([listener])

    asyncio.run(serve())
