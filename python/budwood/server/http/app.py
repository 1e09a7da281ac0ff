"""The routes."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from budwood.errors import BudwoodError
from budwood.generation import BatchScheduler
from budwood.server.http.engine import Engine
from budwood.server.http.metrics import CONTENT_TYPE, Metrics
from budwood.server.http.transport import Gate, Reply, error_response, json_response, parse_body, read_body
from budwood.server.openai import tokenizing
from budwood.server.openai.errors import ApiError
from budwood.server.openai.fields import shown
from budwood.server.openai.protocol import Order, ServedModel
from budwood.server.openai.responses import Answer


def create_app(model: ServedModel, scheduler: BatchScheduler, api_key: str | None) -> FastAPI:
    """The ASGI application. Its lifespan runs the engine."""
    metrics = Metrics(scheduler)
    engine = Engine(scheduler, metrics)
    started = int(time.time())
    app = FastAPI(
        openapi_url=None,
        lifespan=lambda _: engine.running(),
        exception_handlers=dict.fromkeys((BudwoodError, HTTPException, Exception), _handle_error),
    )
    app.add_middleware(Gate, api_key=api_key, metrics=metrics)

    async def generate(request: Request, read: Callable[[Any], Order]) -> Response:
        body = await read_body(request)
        ticket = await engine.submit(lambda: read(parse_body(body)))
        return Reply(engine, ticket, Answer(model, ticket.order, secrets.token_hex(12), int(time.time())))

    async def use_tokenizer(request: Request, use: Callable[[ServedModel, Any], Any]) -> Response:
        body = await read_body(request)
        return await asyncio.to_thread(lambda: json_response(use(model, parse_body(body))))

    def describe(name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": started, "owned_by": "budwood"}
        return card | {
            "parent": model.name if model.adapter(name) else None,
            "max_model_len": model.max_length,
        }

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, model.read_chat)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, model.read_completion)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [describe(name) for name in model.names]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        return json_response(describe(name))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await use_tokenizer(request, tokenizing.tokenize)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await use_tokenizer(request, tokenizing.detokenize)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(tokenizing.describe_tokenizer(model))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE)

    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(error)
    message = f"there is no route {request.method} {shown(request.scope['path'])}"
    if error.status_code == 404:
        message += "; this server has /v1/chat/completions, /v1/completions and /v1/models"
    return error_response(ApiError(message, code="unknown_url", status=error.status_code), error.headers)
