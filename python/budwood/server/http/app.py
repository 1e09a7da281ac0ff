"""The routes."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from budwood.errors import BudwoodError
from budwood.io.text import parse_json
from budwood.server.errors import ApiError, shown
from budwood.server.http.engine import AsyncEngine
from budwood.server.http.metrics import CONTENT_TYPE, Metrics
from budwood.server.http.middleware import AccessMiddleware
from budwood.server.http.settings import HttpSettings
from budwood.server.http.transport import error_response, json_response, read_body
from budwood.server.model import ServedModel
from budwood.server.openai import COMPLETION_ROUTES, info
from budwood.server.openai.choices import ChoicesRequest
from budwood.server.writer import Json

_GET_ROUTES: dict[str, Callable[..., Json]] = {
    "/v1/models": info.list_models,
    "/v1/models/{name:path}": info.describe_model,
    "/tokenizer_info": info.describe_tokenizer,
    "/health": lambda _: {"status": "ok"},
}
_POST_ROUTES = {"/tokenize": info.tokenize, "/detokenize": info.detokenize}


def create_app(model: ServedModel, settings: HttpSettings) -> ASGIApp:
    """The ASGI application. Its lifespan runs the engine.

    A body is JSON whatever its content type says, since curl's default is a form.
    """
    metrics = Metrics(model.loop.scheduler)
    engine = AsyncEngine(model, metrics)
    app = FastAPI(
        openapi_url=None,
        lifespan=lambda _: engine.running(),
        exception_handlers=dict.fromkeys((BudwoodError, HTTPException, Exception), _handle_error),
    )

    async def generate(schema: type[ChoicesRequest], request: Request) -> Any:
        body = await read_body(request)
        return await engine.respond(lambda: schema.parse(parse_json(body, "the body")).prepare(model))

    async def post(answer: Callable[[ServedModel, Any], Json], request: Request) -> Response:
        body = await read_body(request)
        return await asyncio.to_thread(lambda: json_response(answer(model, parse_json(body, "the body"))))

    async def get(answer: Callable[..., Json], request: Request) -> Response:
        return json_response(answer(model, **request.path_params))

    async def scrape(request: Request) -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE)

    for path, schema in COMPLETION_ROUTES.items():
        app.add_route(path, partial(generate, schema), ["POST"])
    for path, answer in _POST_ROUTES.items():
        app.add_route(path, partial(post, answer), ["POST"])
    for path, answer in _GET_ROUTES.items():
        app.add_route(path, partial(get, answer))
    app.add_route("/metrics", scrape)
    return AccessMiddleware(app, settings, metrics)


async def _handle_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(error)
    message = f"there is no route {request.method} {shown(request.scope['path'])}"
    if error.status_code == 404:
        message += "; this server has /v1/chat/completions, /v1/completions and /v1/models"
    return error_response(ApiError(message, code="unknown_url", status=error.status_code), error.headers)
