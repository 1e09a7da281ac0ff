"""`budwood serve`."""

import gc
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

from typer import Option

from budwood.cli import options, serving_options


@dataclass(frozen=True)
class _Serving:
    """How requests are served."""

    max_running: serving_options.MaxRunning = 64
    max_queued: Annotated[int, Option(min=1, help="Most prompts that wait; one more gets status 429.")] = 1024
    reply_format: serving_options.ReplyFormat = None
    log_requests: Annotated[
        bool, Option("--log-requests", help="Print a line for each request, without its text.")
    ] = False
    adapter_dir: Annotated[
        Path | None, Option(help="Let clients load adapters from inside this folder, and unload any.")
    ] = None
    cors_origins: Annotated[
        list[str] | None,
        Option(
            "--cors-origin", "--cors-origins", help="Let pages from this origin, or *, call; may be repeated."
        ),
    ] = None


def command(
    model: options.Model,
    adapter: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PATH", help="A PEFT adapter, which requests choose as `model`; may be repeated."
        ),
    ] = None,
    encoder: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]MODEL", help="An embedding model or a reranker to serve too; may be repeated."
        ),
    ] = None,
    name: Annotated[str | None, Option(help="What requests call the model.  [default: --model]")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="BUDWOOD_API_KEY", help="Requests must present this as their bearer token.")
    ] = None,
    *,
    serving: _Serving,
    generation: options.Generation,
) -> None:
    """Serve a model and its adapters through OpenAI's and Anthropic's APIs. An encoder embeds or reranks.

    The options for choosing tokens and for an answer's form are defaults, which a request may override.

    Example: budwood serve --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter sql=adapters/sql
    """
    from budwood.encoding import Encoder
    from budwood.generation import LLM
    from budwood.models.pretrained import pooled_task
    from budwood.server.http.listener import bind, serve_on
    from budwood.server.http.settings import HttpSettings

    http = HttpSettings(api_key, serving.log_requests, serving.adapter_dir, serving.cors_origins or ())
    defaults = generation.config()
    settings = generation.settings(max_running=serving.max_running, max_queued=serving.max_queued)
    compute = {field.name: settings[field.name] for field in fields(options.Compute)}
    adapters = serving_options.named_adapters(adapter)
    encoder_paths = serving_options.named("encoder", encoder)
    with bind(host, port) as listener:
        served: LLM | Encoder
        if pooled_task(model):
            served = Encoder(model, adapters=adapters, max_length=generation.limits.max_length, **compute)
        else:
            served = LLM(model, adapters=adapters, reply_format=serving.reply_format, **settings)
        encoders = {own: Encoder(path, **compute) for own, path in encoder_paths.items()}
        gc.freeze()  # or each full collection would walk the libraries' objects while every stream waits
        serve_on(listener, served, name or model, http, defaults, encoders)
