"""The routes."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from budwood.errors import BudwoodError
from budwood.io.text import parse_json
from budwood.server import anthropic
from budwood.server.encoders import ServedEncoders
from budwood.server.errors import ApiError, shown
from budwood.server.http.encoding import EncoderQueue
from budwood.server.http.engine import AsyncEngine
from budwood.server.http.metrics import CONTENT_TYPE, Metrics
from budwood.server.http.middleware import AccessMiddleware
from budwood.server.http.settings import HttpSettings
from budwood.server.http.transport import error_response, json_response, read_body
from budwood.server.model import ServedModel
from budwood.server.openai import COMPLETION_ROUTES, ENCODER_ROUTES, info, responses
from budwood.server.openai.adapters import AdapterRoutes
from budwood.server.openai.embeddings import EncoderRequest
from budwood.server.writer import GeneratingRequest, Json

_POST_ROUTES = {
    "/tokenize": info.tokenize,
    "/detokenize": info.detokenize,
    f"{anthropic.PATH}/count_tokens": anthropic.count_tokens,
}
_STORED_RESPONSE = "/v1/responses/{response_id}"


def create_app(
    model: ServedModel | None, encoders: ServedEncoders, settings: HttpSettings
) -> tuple[ASGIApp, Callable[[], bool]]:
    """The ASGI application, whose lifespan runs the engine, and a test of whether it computes nothing.

    A body is JSON whatever its content type says, since curl's default is a form.
    """
    metrics = Metrics(model.loop.scheduler if model else None)
    engine, queue = AsyncEngine(model, metrics) if model else None, EncoderQueue(metrics)
    app = Starlette(
        lifespan=(lambda _: engine.running()) if engine else None,
        exception_handlers=dict.fromkeys((BudwoodError, HTTPException, Exception), _handle_error),
    )

    def language_model() -> ServedModel:
        if model is None:
            message = "this server has only encoders; its routes are /v1/embeddings and /v1/rerank"
            raise ApiError(message, "model", "model_not_found", status=404)
        return model

    async def generate(schema: type[GeneratingRequest], request: Request) -> Any:
        body, served = await read_body(request), language_model()
        assert engine
        return await engine.respond(lambda: schema.parse(parse_json(body, "the body")).prepare(served))

    async def encode(schema: type[EncoderRequest], request: Request) -> Any:
        body = await read_body(request)
        return queue.respond(lambda: schema.parse(parse_json(body, "the body")).prepare(encoders))

    async def post(answer: Callable[[ServedModel, Any], Json], request: Request) -> Response:
        body, served = await read_body(request), language_model()
        return await asyncio.to_thread(lambda: json_response(answer(served, parse_json(body, "the body"))))

    async def get(answer: Callable[..., Json], request: Request) -> Response:
        return json_response(answer(**request.path_params))

    async def forget(request: Request) -> Response:
        return json_response(responses.delete_response(language_model(), **request.path_params))

    async def scrape(request: Request) -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE)

    get_routes: dict[str, Callable[..., Json]] = {
        "/v1/models": partial(info.list_models, model, encoders),
        "/v1/models/{name:path}": partial(info.describe_model, model, encoders),
        _STORED_RESPONSE: lambda response_id: responses.get_response(language_model(), response_id),
        "/tokenizer_info": lambda: info.describe_tokenizer(language_model()),
        "/health": lambda: {"status": "ok"},
    }
    for path, schema in (COMPLETION_ROUTES | {anthropic.PATH: anthropic.MessagesRequest}).items():
        app.add_route(path, partial(generate, schema), ["POST"])
    for path, encoder_schema in ENCODER_ROUTES.items():
        app.add_route(path, partial(encode, encoder_schema), ["POST"])
    adapters = AdapterRoutes(settings.adapter_dir, encoders.targets)
    changes = {"/v1/load_lora_adapter": adapters.load, "/v1/unload_lora_adapter": adapters.unload}
    for path, answer in (_POST_ROUTES | changes).items():
        app.add_route(path, partial(post, answer), ["POST"])
    for path, answer in get_routes.items():
        app.add_route(path, partial(get, answer))
    app.add_route(_STORED_RESPONSE, forget, ["DELETE"])
    app.add_route("/metrics", scrape)
    guarded = _with_cors(AccessMiddleware(app, settings, metrics), settings)
    return guarded, lambda: queue.idle and (not model or model.loop.scheduler.idle)


def _with_cors(app: ASGIApp, settings: HttpSettings) -> ASGIApp:
    """It goes outermost: a preflight request carries no key, and a page must be able to read a refusal."""
    if not settings.cors_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=settings.cors_origins,
        allow_methods=("GET", "POST", "DELETE"),
        allow_headers=("*",),
        expose_headers=("retry-after",),
    )


async def _handle_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if not isinstance(error, HTTPException):
        return error_response(error, path)
    message = f"there is no route {request.method} {shown(path)}"
    if error.status_code == 404:
        message += "; this server has /v1/chat/completions, /v1/responses, /v1/messages and /v1/models"
    return error_response(
        ApiError(message, code="unknown_url", status=error.status_code), path, error.headers
    )
